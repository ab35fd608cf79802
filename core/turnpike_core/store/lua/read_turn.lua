#!lua flags=no-writes
-- A turn's state and times, and its closing once it has settled.

local name = key('turn', args.turn)
local turn = fields(name, {
  'turn_id', 'session', 'state', 'pool', 'handler_name', 'admitted_at', 'phase', 'since', 'first', 'next',
  'fingerprint', 'waiting_ms', 'queued_ms', 'starting_ms', 'running_ms',
})
if turn.state and turn.state ~= 'settled' then
  turn.session_id = call('HGET', key('session', turn.session), 'session_id')
  turn[turn.phase .. '_ms'] = (turn[turn.phase .. '_ms'] or 0) + math.max(0, now - turn.since)
end
return reply(turn, call('HGET', name, 'closing') or '')
