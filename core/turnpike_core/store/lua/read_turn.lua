#!lua flags=no-writes
-- A turn's state and times, and its closing once it has settled.
-- If its closing, or until then its session's id, is longer than `args.max_bytes`, the reply has only that length.
--use accounts

local loaded = load_joined(args.turn)
local name = key('turn', loaded.key)
if not loaded.state then
  return reply({})
end
if call('HEXISTS', name, 'slim') == 1 then
  return reply(must_wake(loaded.session) or {}) -- Otherwise the rest has expired with the session.
end
local size = loaded.state == 'settled' and call('HSTRLEN', name, 'closing')
  or tonumber(redis.pcall('HSTRLEN', key('session', loaded.session), 'session_id')) or 0
if size > (args.max_bytes or size) then
  return reply({ needs_bytes = size })
end
local turn = fields(name, {
  'turn_id', 'session', 'state', 'pool', 'handler_name', 'admitted_at', 'first', 'next', 'waiting_ms', 'queued_ms',
  'starting_ms', 'running_ms', 'needs_input_ms', 'cost_usd',
})
turn.fingerprint = call('HGET', key('turn', args.turn), 'fingerprint') or nil
if turn.state ~= 'settled' then
  turn.session_id = fields(key('session', turn.session), { 'session_id' }).session_id
  turn.held_by = held_by(loaded)
end
return reply(as_shown(loaded, turn), call('HGET', name, 'closing') or '')
