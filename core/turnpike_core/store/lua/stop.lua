#!lua flags=allow-oom
-- Stops one turn, or a session's live turn and all that wait behind it. ARGV[3] is the outcome of a stopped turn.
-- A steering message stands for its turn.
-- A repeat gives the first answer, and cannot hit a turn that was admitted in between.
--use turns

local session = key('session', args.session)
local last = fields(session, { 'stopped_by', 'stopped_count' })
if last.stopped_by == args.attempt_id then
  return reply({ stopped = whole(last.stopped_count) or 1 })
end

local live, is_message, chosen = live_turn(args.session), {}, {}
for _, t in ipairs(live and messages_for(args.session) or {}) do
  is_message[t] = true
end
if args.turn then
  local turn = is_message[args.turn] and live or load_joined(args.turn)
  if turn.session ~= args.session then
    return reply({ stopped = 0, unknown = true })
  end
  chosen = turn.state == 'settled' and {} or { turn.key }
else
  for _, t in ipairs(call('LRANGE', key('waiting', args.session), 0, -1)) do
    chosen[#chosen + 1] = not is_message[t] and t or nil -- These stop first, so that none of them is promoted.
  end
  chosen[#chosen + 1] = live and live.key
end
for _, t in ipairs(chosen) do
  stop(load_turn(t), args.stopped, ARGV[3])
end
if #chosen > 0 then
  call('HSET', session, 'stopped_by', args.attempt_id, 'stopped_count', #chosen)
end
return reply({ stopped = #chosen })
