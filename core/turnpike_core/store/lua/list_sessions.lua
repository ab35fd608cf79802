#!lua flags=no-writes
-- The records of an agent's sessions after a serial number, oldest first.

local found = call('ZRANGE', key('sessions', args.agent), '(' .. args.after, '+inf', 'BYSCORE', 'LIMIT', 0, args.count,
  'WITHSCORES')
local rows = {}
for i = 1, #found, 2 do
  table.insert(rows, { tonumber(found[i + 1]), record(found[i]) })
end
return reply({ rows = rows })
