#!lua
-- Makes a session from one of another's restore points. It copies ids and takes holds, and copies no stored bytes.
-- A refusal changes nothing, and a repeat gets the first answer, whatever has become of the parent since.
--use turns

if is_deposed() then
  return reply({ deposed = true })
end

local s, parent, origin = args.session, args.parent, args.parent .. ' ' .. (args.turn or '')
local name, index = key('session', s), key('sessions', args.agent)

if call('EXISTS', name) == 1 then
  local known = fields(name, { 'origin', 'origin_files' })
  -- A parent that is younger than the fork is another session with the same id.
  local is_older = (tonumber(call('ZSCORE', index, parent)) or 0) < (tonumber(call('ZSCORE', index, s)) or 0)
  local is_repeat = known.origin == origin and is_older
  return reply({ answer = is_repeat and 'ok' or 'taken', files = known.origin_files == '1' })
end

local point, refusal = point_to_restore(parent, args.turn)
if not point then
  return reply(refusal)
end

add_session(s, args.agent, args.session_id)
call('HSET', name, 'format', 2, 'scoped', 1, 'origin', origin, 'origin_files', point.has_files and 1 or 0)
set_fields(name, fields(key('session', parent), { 'account', 'last_permission' }))
restore_point(s, point)
if point.position > 0 then
  call('COPY', key('history', parent), key('history', s), 'REPLACE')
  call('LTRIM', key('history', s), 0, point.position - 1)
  hold_part(call('LINDEX', key('history', s), -1))
end
call('COPY', key('points', parent), key('points', s), 'REPLACE')
call('ZREMRANGEBYSCORE', key('points', s), point.position + 1, '+inf')
hold_held_parts(call('ZRANGE', key('points', s), 0, -1))
keep_session({ session = s, state = 'settled', keep_session = args.keep_session, keep_feed = args.keep_feed })
return reply({ answer = 'ok', files = point.has_files })
