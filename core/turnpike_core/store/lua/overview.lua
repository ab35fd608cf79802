#!lua flags=no-writes
-- The whole deployment at one moment: pools, handlers, the leader, and up to `args.turns` running turns.
--use feeds turns

local function age(name)
  local oldest = call('ZRANGE', name, 0, 0, 'WITHSCORES')[2]
  return oldest and math.max(0, now - oldest) or 0
end

local pools, turns, handlers = {}, {}, {}
for _, name in ipairs(call('SMEMBERS', key('pools'))) do
  local pool = {
    name = name, queued = 0, oldest_queued_ms = 0, running = call('SCARD', key('running', name)),
    held = call('ZCARD', key('held', name)), max_running = pool_limits(name).max_running,
  }
  for _, agent in ipairs(call('SMEMBERS', key('agents'))) do
    pool.queued = pool.queued + call('ZCARD', key('queued', name, agent))
    pool.oldest_queued_ms = math.max(pool.oldest_queued_ms, age(key('queued', name, agent)))
  end
  table.insert(pools, pool)
  for _, t in ipairs(call('SRANDMEMBER', key('running', name), args.turns - #turns)) do
    local turn = fields(key('turn', t), { 'turn_id', 'agent', 'pool', 'handler_name', 'phase', 'since', 'session' })
    turn.session_id = turn.session and call('HGET', key('session', turn.session), 'session_id')
    turns[#turns + 1] = turn.session_id and turn or nil
  end
end
for _, presence in ipairs(call('HVALS', key('handlers'))) do
  local deadline, json = presence:match('^(%d+) (.*)$')
  handlers[#handlers + 1] = tonumber(deadline) >= now and json or nil
end
local leader = fields(key('leader'), { 'name', 'deadline' })
return reply({
  now_ms = now, pools = pools, turns = turns, handlers = handlers,
  relay = leader.name and tonumber(leader.deadline) >= now and leader.name or nil,
  delivery_lag_ms = age(key('undelivered')),
})
