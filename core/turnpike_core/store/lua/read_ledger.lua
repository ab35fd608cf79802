#!lua flags=no-writes
-- The ledger's rows for whole days from `args.first` towards `args.last`, until it has looked at MAX_ROWS of them.
--use ledger

local day, last = math.max(args.first, today - LEDGER_DAYS), math.min(args.last or today, today)
local prefix = args.account and '[' .. cjson.encode(args.account) .. ',' or ''
local rows, seen = {}, 0
while day <= last and seen < MAX_ROWS do
  local stored = boundary('reading the ledger', call, 'HGETALL', key('ledger', day)) or {}
  for i = 1, #stored, 2 do
    if stored[i]:sub(1, #prefix) == prefix then
      table.insert(rows, { day, stored[i], stored[i + 1] })
    end
  end
  day, seen = day + 1, seen + #stored / 2
end
return reply({ rows = rows, next_day = day <= last and day or nil })
