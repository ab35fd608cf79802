#!lua flags=allow-oom
-- Keeps the relay's leadership, or takes it from a leader that is yielding or overdue. The engine connection of an
-- overdue leader is handed on, so that its successor can evict it.

local name = key('leader')
local leader = fields(name, { 'relay', 'name', 'deadline', 'yielding', 'connection' })
if leader.relay and leader.relay ~= args.relay then
  local free = leader.yielding or (args.may_depose and tonumber(leader.deadline) <= now)
  if args.yielding or not free then
    return reply({ leading = false, leader = leader.name })
  end
  if leader.yielding then
    call('HDEL', name, 'connection', 'yielding') -- it stays connected, to answer the calls that it holds
  end
end
write_shared('HSET', name, 'relay', args.relay, 'name', args.name, 'deadline', now + args.lease_ms)
if args.yielding then
  call('HSET', name, 'yielding', 1)
end
if args.connection then
  call('HSET', name, 'connection', args.connection)
end
return reply({ leading = true, leader = args.name, connection = call('HGET', name, 'connection') or nil })
