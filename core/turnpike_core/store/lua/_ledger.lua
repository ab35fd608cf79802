-- The ledger: what was spent on each UTC day, by account, pool, agent and model. Nothing that becomes of a session
-- changes it. A day is a number of days since 1970. Money is in billionths of a dollar, so that corrections add up.
-- A row of `ledger:<day>` is named by the JSON list [account, pool, agent, model], and holds its *amounts*: the cost,
-- how many of the tokens have an estimated cost, and the tokens of each of KINDS. No account is the empty string.
--use counters

local KINDS = { 'input_tokens', 'output_tokens', 'cache_read_tokens', 'cache_write_tokens', 'reasoning_tokens' }
local AMOUNTS = 2 + #KINDS
local DOLLAR = 1e9
local LEDGER_DAYS, BUDGET_DAYS = 400, 31
-- Names come from outside. A day with this many rows enters new models as OTHER, and with twice as many, new accounts.
local MAX_ROWS, OTHER = 2000, '(other)'

local today = math.floor(now / DAY)

local function digits(number)
  return ('%.0f'):format(number)
end

-- Returns the dollars that an account has spent from the start of `day`, which is at most BUDGET_DAYS back, until now.
local function spent_since(account, day)
  local total = 0
  for each = math.max(day, today - BUDGET_DAYS), today do
    total = total + (tonumber(redis.pcall('HGET', key('spent', each), account)) or 0)
  end
  return total / DOLLAR
end

local function row_for(day, account, turn, model)
  local name = key('ledger', day)
  for step, names in ipairs({ { account, model }, { account, OTHER } }) do
    local row = cjson.encode({ names[1], turn.pool, turn.agent, names[2] })
    if call('HEXISTS', name, row) == 1 or call('HLEN', name) < step * MAX_ROWS then
      return row
    end
  end
  return cjson.encode({ OTHER, turn.pool, turn.agent, OTHER })
end

-- Adds amounts, which a correction makes negative, to a row and to its account's total.
local function enter(day, row, account, amounts)
  local name, sums, is_empty = key('ledger', day), {}, true
  local stored = (call('HGET', name, row) or ''):gmatch('%d+')
  for i = 1, AMOUNTS do
    sums[i] = digits(math.max(0, (tonumber(stored() or 0)) + amounts[i]))
    is_empty = is_empty and sums[i] == '0'
  end
  set_field(name, row, not is_empty and table.concat(sums, ' ') or nil)
  keep_until((day + 1 + LEDGER_DAYS) * DAY, name)
  if amounts[1] ~= 0 then
    increase(key('spent', day), account, digits(amounts[1]))
    keep_until((day + 1 + BUDGET_DAYS) * DAY, key('spent', day))
  end
end
