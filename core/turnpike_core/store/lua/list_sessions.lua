#!lua flags=no-writes
-- The records of an agent's sessions after a serial number, oldest first. Long ids end the page early.

local found = call('ZRANGE', key('sessions', args.agent), '(' .. args.after, '+inf', 'BYSCORE', 'LIMIT', 0, args.count,
  'WITHSCORES')
local rows, room = {}, 4 * 2 ^ 20
for i = 1, #found, 2 do
  local row = record(found[i])
  table.insert(rows, { tonumber(found[i + 1]), row })
  for _, value in pairs(row) do
    room = room - #value
  end
  if room < 0 then
    break
  end
end
return reply({ rows = rows, more = room < 0 or #rows == args.count })
