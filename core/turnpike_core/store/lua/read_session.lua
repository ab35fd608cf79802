#!lua flags=no-writes
-- A session as it is at one moment, with its live turn. With `args.turns`, also its last turn and those that wait.
--use accounts history

local s = args.session
local session = fields(key('session', s), { 'life', 'version', 'snapshot', 'expired_at', 'borrowed_id', 'last_turn' })
if not session.life then
  return reply(session)
end
session.archived = must_wake(s) ~= nil
if args.manifest and session.archived then
  return reply(must_wake(s))
end
session.record = record(s)
session.waiting = call('LLEN', key('waiting', s))
session.manifest = args.manifest and whole_hash(key('manifest', s)) or nil
local live = live_turn(s)
session.live = live and fields(key('turn', live.key), { 'turn_id', 'state', 'pool', 'handler_name', 'since' })
if live then
  session.live.held_by = held_by(live)
end
if live and live.input_until then
  session.live.state, session.live.since = 'needs_input', call('HGET', key('turn', live.key), 'input_since') or live.since
end
if not args.turns then
  return reply(session)
end

session.waiting_turns = {}
for i, t in ipairs(call('LRANGE', key('waiting', s), 0, args.turns - 1)) do
  session.waiting_turns[i] = fields(key('turn', t), { 'turn_id', 'admitted_at' })
end
local closing = call('HGET', key('session', s), 'last_closing')
local last = not has_history(s) and last_retained_turn(s, live)
if last then
  session.last_turn, closing = note_of_last_turn(last)
end
return reply(session, closing or '')
