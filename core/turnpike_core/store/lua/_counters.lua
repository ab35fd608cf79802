-- Adding to stored totals, and to the metrics' counters.

-- A total that is not a number starts again. Otherwise no turn that adds to it could ever settle.
local function increase(name, field, amount)
  local result = redis.pcall('HINCRBYFLOAT', name, field, amount)
  if type(result) == 'table' and result.err then
    table.insert(faults, { 'adding to ' .. name, result.err })
    redis.pcall('HSET', name, field, amount)
  end
end

local function count(turn, amount, ...)
  local field = table.concat({ turn.agent, turn.pool, ... }, '|')
  increase(key('stats'), field, amount)
end
