#!lua flags=allow-oom
-- The sweeper's look round. It brings the pools' limits up to date and releases turns that now have room, and
-- reports what is overdue. Settling and requeueing are left to their own scripts.
--use feeds turns

if call('HGET', key('limits'), '*') ~= args.limits then
  call('DEL', key('limits'))
  write_shared('HSET', key('limits'), '*', args.limits)
  for pool, limits in pairs(cjson.decode(args.limits)) do
    call('HSET', key('limits'), pool, cjson.encode(limits))
    write_shared('SADD', key('pools'), pool)
  end
end

local queues = {}
for _, pool in ipairs(call('SMEMBERS', key('pools'))) do
  release_held(pool)
  for _, agent in ipairs(call('SMEMBERS', key('agents'))) do
    if call('ZCOUNT', key('queued', pool, agent), 0, now - args.patience_ms) > 0 then
      table.insert(queues, { pool = pool, agent = agent })
    end
  end
end

local overdue = {}
for _, t in ipairs(call('ZRANGE', key('deadlines'), 0, now, 'BYSCORE', 'LIMIT', 0, 500)) do
  local turn = load_turn(t)
  if not turn.state then
    call('ZREM', key('deadlines'), t)
  elseif turn.state == 'queued' and pool_limits(turn.pool).room <= 0 then
    hold(turn)
  else
    local found = fields(key('turn', t), {
      'turn_id', 'state', 'phase', 'agent', 'pool', 'token', 'handler_name', 'on_crash', 'continuations', 'stop',
    })
    found.key, found.waited_ms = t, now - turn.since
    found.session_id = call('HGET', key('session', turn.session), 'session_id') or ''
    table.insert(overdue, found)
  end
end

for handler, presence in pairs(whole_hash(key('handlers'))) do
  if tonumber(presence:match('^%d+')) < now then
    call('HDEL', key('handlers'), handler)
  end
end

return reply({
  overdue = overdue,
  queues = queues,
  expired = call('ZRANGE', key('expiry'), 0, now, 'BYSCORE', 'LIMIT', 0, 100),
  trash = call('SRANDMEMBER', key('trash'), 20),
})
