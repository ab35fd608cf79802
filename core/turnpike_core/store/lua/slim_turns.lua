#!lua flags=allow-oom
-- Cuts an archived session's settled turns down to what recognises a retry. Reading one then wakes the session.

local KEPT = { 'state', 'session', 'agent', 'pool', 'fingerprint', 'joined' }

local s = args.move.session
local session = fields(key('session', s), { 'archive', 'woken_bytes' })
if session.archive ~= args.move.blob or session.woken_bytes then
  return reply({})
end

local expiry = tonumber(call('ZSCORE', key('expiry'), s)) or 0
for _, t in ipairs(args.turns) do
  local name = key('turn', t)
  local turn, due = fields(name, KEPT), tonumber(call('ZSCORE', key('lifetimes'), member(name)))
  -- A turn that will outlive its session must stay whole, since the archive goes with the session.
  if turn.session == s and turn.state == 'settled' and due and due <= expiry then
    call('UNLINK', name)
    call('HSET', name, 'slim', 1)
    for field, value in pairs(turn) do
      call('HSET', name, field, value)
    end
  end
end
return reply({})
