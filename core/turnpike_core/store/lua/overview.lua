#!lua flags=no-writes
-- The whole deployment at one moment: pools, handlers, the leader, and up to `args.turns` running turns.
-- With `args.accounts`, also the listed accounts, and up to 100 others that have turns queued or running.
--use turns

local function age(name)
  local oldest = call('ZRANGE', name, 0, 0, 'WITHSCORES')[2]
  return oldest and math.max(0, now - oldest) or 0
end

local pools, turns, handlers = {}, {}, {}
local room = 4 * 2 ^ 20 -- This bounds the session ids in the reply, since a single id may have megabytes.
local function look_at(name)
  local limits = pool_limits(name)
  local pool = {
    name = name, queued = queued_in(name), oldest_queued_ms = 0, running = call('SCARD', key('running', name)),
    max_running = limits.max_running,
  }
  -- After a limit is lowered, a turn that no longer fits is marked as held only when a handler tries to claim it.
  pool.held = math.max(call('ZCARD', key('held', name)), pool.queued - math.max(0, limits.room))
  for _, agent in ipairs(call('SMEMBERS', key('agents'))) do
    pool.oldest_queued_ms = math.max(pool.oldest_queued_ms, age(key('queued', name, agent)))
  end
  table.insert(pools, pool)
  for _, t in ipairs(call('SRANDMEMBER', key('running', name), args.turns - #turns)) do
    local turn = fields(key('turn', t), { 'turn_id', 'agent', 'pool', 'handler_name', 'phase', 'since', 'session' })
    turn.session_id = room > 0 and turn.session and fields(key('session', turn.session), { 'session_id' }).session_id
    room = room - #(turn.session_id or '')
    turns[#turns + 1] = turn.session_id and turn or nil
  end
end

for _, name in ipairs(call('SMEMBERS', key('pools'))) do
  boundary('looking at pool ' .. name, look_at, name)
end
for _, stored in ipairs(call('HVALS', key('handlers'))) do
  handlers[#handlers + 1] = presence(stored)
end

local accounts, seen = {}, {}
local function look_at_account(name)
  if name == '*' or seen[name] then
    return
  end
  local account = load_account(name)
  local lanes, budget = lanes_of(account), account.budget or {}
  seen[name] = true
  table.insert(accounts, {
    name = name, listed = account.is_listed, running = call('SCARD', account_key(account, 'running')),
    queued = count_in(account, 'queued', lanes), held = count_in(account, 'held', lanes),
    max_running = account.max_running, budget_usd = budget.budget_usd, per = budget.per, spent_usd = budget.spent_usd,
  })
end

if args.accounts then
  for _, field in ipairs(boundary('finding the accounts', call, 'HKEYS', key('account_limits')) or {}) do
    if field:sub(1, 1) == '=' then
      boundary('looking at an account', look_at_account, field:sub(2))
    end
  end
  for _, name in ipairs(boundary('finding the accounts', call, 'SRANDMEMBER', key('accounts'), 100) or {}) do
    boundary('looking at an account', look_at_account, name)
  end
end

local leader = fields(key('leader'), { 'name', 'deadline' })
return reply({
  now_ms = now, pools = pools, accounts = accounts, turns = turns, handlers = handlers,
  relay = leader.name and (whole(leader.deadline) or 0) >= now and leader.name or nil,
  asked_to_drain = boundary('finding the drains', call, 'HKEYS', key('drains')),
  needing_input = boundary('counting the inputs', call, 'ZCARD', key('input_deadlines')),
  delivery_lag_ms = age(key('undelivered')),
})
