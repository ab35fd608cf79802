#!lua
-- Gives a queued turn to one handler, under a lease, if its pool has room. Repeated with the same token, it gives
-- the same answer. A full Redis refuses it, since the turn could not be saved.
--use feeds turns

local turn = load_turn(args.turn)
local name = key('turn', args.turn)
local again = holds_lease(turn)
if turn.state ~= 'queued' and not again then
  return reply({ answer = 'gone' })
end
local session = key('session', turn.session)

if again then
  call('ZADD', key('deadlines'), now + args.lease_ms, turn.key)
else
  local format = math.max(call('HGET', name, 'format'), call('HGET', session, 'format'))
  if format > args.format then
    return reply({ answer = 'too_new' })
  end
  local others_first = call('EXISTS', key('held', turn.pool)) == 1 and call('HEXISTS', name, 'released') == 0
  if others_first or pool_limits(turn.pool).room <= 0 then
    hold(turn)
    release_held(turn.pool)
    return reply({ answer = 'gone' })
  end
  leave_pool(turn)
  write_shared('SADD', key('running', turn.pool), turn.key)
  set_state(turn, 'running', 'starting', now + args.lease_ms)
  call('HSET', name, 'token', args.token, 'handler', args.handler, 'handler_name', args.handler_name,
    'batches', 0, 'checkpoints', 0)
  call('HSET', session, 'handler', args.handler, 'handler_pool', turn.pool, 'format', format)
end

return reply({
  answer = 'claimed',
  turn = fields(name, { 'turn_id', 'session', 'prompted', 'turns_used', 'running_ms', 'traceparent', 'baggage' }),
  session = fields(session, { 'life', 'version', 'scoped', 'snapshot', 'workspace', 'subdir' }),
  record = record(turn.session),
  manifest = call('EXISTS', key('transcript', turn.session)) == 1 and whole_hash(key('manifest', turn.session)) or {},
}, call('HGET', name, 'spec'))
