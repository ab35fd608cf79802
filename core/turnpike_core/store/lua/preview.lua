#!lua flags=no-writes
-- What a handler must understand before it claims a queued turn. The request follows the JSON.

local turn = load_turn(args.turn)
if turn.state ~= 'queued' or turn.input_until then
  return reply({ answer = 'gone' })
end
if must_wake(turn.session) then -- Only a relay of the first release admits a turn without waking its session.
  return reply(must_wake(turn.session))
end
local stored = fields(key('turn', turn.key), { 'format', 'release', 'spec', 'refusal', 'refused_by' })
local session = fields(key('session', turn.session), { 'format', 'cwd', 'workspace', 'snapshot' })
return reply({
  answer = 'queued', since = turn.since, format = math.max(whole(stored.format) or 1, whole(session.format) or 1),
  release = stored.release, cwd = session.cwd, workspace = session.workspace, snapshot = session.snapshot,
  refused_by = stored.refusal and stored.refused_by, size = #(stored.spec or ''),
}, stored.spec or '')
