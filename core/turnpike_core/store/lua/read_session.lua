#!lua flags=no-writes
-- A session as it is at one moment, with its live turn.

local s = args.session
local session = fields(key('session', s), { 'life', 'version', 'snapshot', 'expired_at' })
if session.life then
  session.record = record(s)
  session.waiting = call('LLEN', key('waiting', s))
  session.manifest = args.manifest and whole_hash(key('manifest', s)) or nil
  local live = live_turn(s)
  session.live = live and fields(key('turn', live.key), { 'turn_id', 'state', 'pool', 'handler_name', 'since' })
end
return reply(session)
