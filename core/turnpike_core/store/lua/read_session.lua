#!lua flags=no-writes
-- A session as it is at one moment, with its live turn.

local s = args.session
local session = fields(key('session', s), { 'life', 'version', 'snapshot', 'live', 'expired_at' })
if session.life then
  session.record = record(s)
  session.waiting = call('LLEN', key('waiting', s))
  session.manifest = args.manifest and whole_hash(key('manifest', s)) or nil
  session.live = session.live and fields(key('turn', session.live), {
    'turn_id', 'state', 'pool', 'handler_name', 'since',
  })
end
return reply(session)
