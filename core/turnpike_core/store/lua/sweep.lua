#!lua flags=allow-oom
-- One pass of the sweeper. It brings the limits of pools and accounts up to date, releases turns that now have room,
-- denies inputs that have expired, enters in the ledger what earlier releases have settled, removes stray members from
-- the indexes, and reports what is overdue. Settling and requeueing have their own scripts.
--use clock drains turns

local function update_limits()
  if call('HGET', key('limits'), '*') ~= args.limits then
    call('DEL', key('limits'))
    call('HSET', key('limits'), '*', args.limits)
  end
  for pool, limits in pairs(cjson.decode(args.limits)) do
    if call('HGET', key('limits'), pool) ~= cjson.encode(limits) then
      call('HSET', key('limits'), pool, cjson.encode(limits))
      call('SADD', key('pools'), pool)
    end
  end
end

local function update_account_limits()
  local name, digest = key('account_limits'), args.accounts ~= '{}' and redis.sha1hex(args.accounts)
  if redis.pcall('HGET', name, 'digest') ~= digest then
    call('DEL', name)
    for account, limits in pairs(cjson.decode(args.accounts)) do
      call('HSET', name, 'digest', digest, '=' .. account, cjson.encode(limits))
    end
  end
end

-- Forgets the handlers that are gone, and notes those that take turns, and the pools in which one has a slot to spare.
local serving, served_lanes, idle = {}, {}, {}
local function look_at_handlers()
  for handler, stored in pairs(whole_hash(key('handlers'))) do
    local json = presence(stored)
    local said = object(json)
    if not json then
      call('HDEL', key('handlers'), handler)
    elseif type(said.agents) == 'table' and said.agents[1] and not said.draining then
      local pool = tostring(said.pool)
      serving[handler] = said
      for _, agent in ipairs(said.agents) do
        served_lanes[lane_name({ pool = pool, agent = tostring(agent) })] = true
      end
      idle[pool] = idle[pool] or (tonumber(said.running) or 0) < (tonumber(said.slots) or 0)
    end
  end
end

-- A turn whose login was refused waits only for as long as its pool has a sound handler that has not tried it.
local function look_at_refused(t)
  local turn, stored = load_turn(t), fields(key('turn', t), { 'refusal', 'refused_by' })
  if turn.state ~= 'queued' or not stored.refusal then
    return call('SREM', key('refused'), t)
  end
  for handler, said in pairs(serving) do
    local serves = said.pool == turn.pool and table.concat(said.agents, ' '):find(turn.agent, 1, true)
    if serves and not said.problems[turn.agent] and not stored.refused_by:find(handler, 1, true) then
      return
    end
  end
  call('ZADD', key('deadlines'), now, t)
end

-- A turn that was removed or damaged behind the scripts' back would take up room in its pool for ever.
local function forget_strays(pool, state, command, index, sample)
  for _, t in ipairs(sample) do
    local turn = load_turn(t)
    if turn.state ~= state or turn.pool ~= pool then
      call(command, index, t)
      call('ZREM', key('held', pool), t)
    end
  end
end

-- The first release leaves a stray for each turn that it claims or settles, so sampling goes on while it finds any.
local function forget_account_strays(account, state, sampling, removal, index)
  repeat
    local before = moves_left
    for _, t in ipairs(call(sampling, index, 4)) do
      local turn = load_turn(t)
      if moves_left > 0 and (turn.state ~= state or account_for(turn) ~= account) then
        moves_left = moves_left - call(removal, index, t)
      end
    end
  until moves_left == before
end

local overdue = {}
local function report_overdue(turn, budget)
  local stored = fields(key('turn', turn.key), {
    'turn_id', 'handler_name', 'on_crash', 'at_rest', 'continuations', 'refusal',
  })
  -- The session's id is only logged, and may have megabytes.
  local is_short = (tonumber(redis.pcall('HSTRLEN', key('session', turn.session), 'session_id')) or 0) <= 1000
  table.insert(overdue, {
    key = turn.key, state = turn.state, phase = turn.phase, agent = turn.agent, pool = turn.pool, token = turn.token,
    stop = turn.stop ~= nil, waited_ms = now - turn.since, turn_id = stored.turn_id, on_crash = stored.on_crash,
    handler_name = stored.handler_name, continuations = whole(stored.continuations), refusal = stored.refusal,
    at_rest = stored.at_rest ~= nil, budget = budget,
    session_id = is_short and fields(key('session', turn.session), { 'session_id' }).session_id or nil,
  })
end

-- The sweeper settles these one by one, so there are few enough of them not to delay a lost handler's turns.
local MAX_OVER_BUDGET = 100

local function end_turns_of(account)
  nudge_handlers(account)
  for _, lane in ipairs(lanes_of(account)) do
    local line = line_key(account, 'held', lane)
    for _, t in ipairs(call('ZRANGE', line, 0, '+inf', 'BYSCORE', 'LIMIT', 0, MAX_OVER_BUDGET - #overdue)) do
      local turn = load_turn(t)
      if turn.state ~= 'queued' then
        call('ZREM', line, t)
      elseif account_for(turn) ~= account then
        call('ZREM', line, t)
        queue(turn)
      else
        report_overdue(turn, account.spent)
      end
    end
  end
end

local function look_at_account(account)
  forget_account_strays(account, 'running', 'SRANDMEMBER', 'SREM', account_key(account, 'running'))
  for _, lane in ipairs(lanes_of(account)) do
    forget_account_strays(account, 'queued', 'ZRANDMEMBER', 'ZREM', line_key(account, 'queued', lane))
    local stalled = account.places ~= nil
      and (not served_lanes[lane_name(lane)] or pool_limits(lane.pool).max_running == 0)
    if stalled ~= lane.stalled then
      call('HSET', account_key(account, 'lanes'), lane_name(lane), stalled and 1 or 0)
    end
    forget_if_empty(account, lane)
  end
  balance(account)
  if account.spent then
    end_turns_of(account)
  end
  forget_if_empty(account)
end

local queues = {}
local function look_at_pool(pool, has_idle_handler)
  local running, waited = key('running', pool), false
  forget_strays(pool, 'running', 'SREM', running, call('SRANDMEMBER', running, 4))
  for _, agent in ipairs(call('SMEMBERS', key('agents'))) do
    local queued = key('queued', pool, agent)
    forget_strays(pool, 'queued', 'ZREM', queued, call('ZRANDMEMBER', queued, 4))
    if call('ZCOUNT', queued, 0, now - args.patience_ms) > 0 then
      table.insert(queues, { pool = pool, agent = agent })
      waited = true
    end
  end
  release_held(pool, has_idle_handler and waited)
end

local function look_at_turn(t)
  local turn = load_turn(t)
  if turn.state ~= 'queued' and turn.state ~= 'running' then
    call('ZREM', key('deadlines'), t)
  elseif turn.state == 'queued' and pool_limits(turn.pool).room <= 0 and not is_in_line(turn, 'held') then
    hold(turn)
  else
    report_overdue(turn)
  end
end

local function look_at_input(t)
  local turn = load_turn(t)
  unlist_input(t)
  if turn.input_until and (turn.state == 'queued' or turn.state == 'running') then
    answer_input(turn, 'timeout', '{"decision":"deny","by":"timeout"}')
  end
end

boundary('updating the limits', update_limits)
boundary('updating the limits of accounts', update_account_limits)
boundary('looking at the handlers', look_at_handlers)
boundary('forgetting old drains', forget_old_drains)
for _, name in ipairs(boundary('finding the accounts', call, 'SRANDMEMBER', key('accounts'), 100) or {}) do
  local account = load_account(name)
  boundary('sweeping account ' .. account.id, look_at_account, account)
end
for _, pool in ipairs(call('SMEMBERS', key('pools'))) do
  boundary('sweeping pool ' .. pool, look_at_pool, pool, idle[pool])
end
-- After a step of the clock, nothing is overdue until the leadership's script has moved the deadlines.
if clock_step() == 0 then
  for _, t in ipairs(boundary('finding refused turns', call, 'SRANDMEMBER', key('refused'), 100) or {}) do
    boundary('sweeping turn ' .. t, look_at_refused, t)
  end
  for _, t in ipairs(call('ZRANGE', key('deadlines'), 0, now, 'BYSCORE', 'LIMIT', 0, 500)) do
    boundary('sweeping turn ' .. t, look_at_turn, t)
  end
  local due = boundary('finding expired inputs', call, 'ZRANGE', key('input_deadlines'), 0, now, 'BYSCORE', 'LIMIT', 0, 500)
  for _, t in ipairs(due or {}) do
    boundary('sweeping the input of turn ' .. t, look_at_input, t)
  end
end

for _, t in ipairs(boundary('finding turns for the ledger', call, 'SRANDMEMBER', key('unentered'), 100) or {}) do
  if not call('ZSCORE', key('deadlines'), t) then
    boundary('writing the ledger', enter_if_settled, t)
  end
end

local function has_feeds(s)
  return call('EXISTS', key('feed', s)) == 1
end

boundary('looking at the undelivered feeds', well_formed, has_feeds, 'ZREM', 'ZRANGE', key('undelivered'), 0, 3)
local expired = boundary('finding expired sessions', well_formed, is_key, 'ZREM',
  'ZRANGE', key('expiry'), 0, now, 'BYSCORE', 'LIMIT', 0, 100)
return reply({ overdue = overdue, queues = queues, expired = expired or {}, unfinished = moves_left == 0 })
