-- What a turn spends, on its way into the turn's totals, its session's and the ledger.
-- A handler sends *readings* of its meter: all that its attempt has spent so far. The turn's `meter` has what is stored
-- of that, and only the difference is added. So a repeat adds nothing, and the next reading mends a rollback.
--use ledger

local function account_of(turn)
  return fields(key('session', turn.session), { 'account' }).account or ''
end

local function no_amounts()
  local amounts = {}
  for i = 1, AMOUNTS do
    amounts[i] = 0
  end
  return amounts
end

local function add_tokens(name, field, more, less)
  local total = object(call('HGET', name, field))
  for kind, tokens in pairs(more) do
    total[kind] = (tonumber(total[kind]) or 0) + tokens
  end
  for kind, tokens in pairs(less) do
    total[kind] = math.max(0, (tonumber(total[kind]) or 0) - tokens)
  end
  set_field(name, field, next(total) and cjson.encode(total))
end

-- Brings the ledger to a model's `wanted` amounts. `shares` has the attempt's share of the model's row on each day,
-- oldest first. What is new belongs to today, and a correction is taken from the latest days that have it.
local function enter_model(turn, model, shares, wanted)
  local account, changes = account_of(turn), {}
  local function change(share, i, amount)
    changes[share] = changes[share] or no_amounts()
    changes[share][i], share.amounts[i] = amount, share.amounts[i] + amount
  end
  for i = 1, AMOUNTS do
    local missing = wanted[i]
    for _, share in ipairs(shares) do
      missing = missing - share.amounts[i]
    end
    if missing > 0 then
      if not shares[1] or shares[#shares].day < today then
        table.insert(shares, { day = today, row = row_for(today, account, turn, model), amounts = no_amounts() })
      end
      change(shares[#shares], i, missing)
    end
    for n = missing < 0 and #shares or 0, 1, -1 do
      local taken = math.min(-missing, shares[n].amounts[i])
      change(shares[n], i, -taken)
      missing = missing + taken
    end
  end
  for share, amounts in pairs(changes) do
    enter(share.day, share.row, account, amounts)
  end
end

-- Ends an attempt's meter. The metrics get its totals only now, since a counter must not fall with a correction.
local function close_meter(turn)
  local meter = object(call('HGET', key('turn', turn.key), 'meter'))
  call('HDEL', key('turn', turn.key), 'meter')
  count(turn, ('%.9f'):format((meter.cost or 0) / DOLLAR), 'cost')
  for kind, tokens in pairs(meter.tokens or {}) do
    count(turn, tokens, 'tokens', kind)
  end
end

-- Stores a reading for the holder of the lease. One that a later reading has overtaken is ignored.
local function store_reading(turn, reading)
  local name = key('turn', turn.key)
  local meter = object(call('HGET', name, 'meter'))
  if meter.token ~= turn.token then
    if meter.token then -- A sweeper of an earlier release took the turn from its last handler.
      close_meter(turn)
    end
    meter = { token = turn.token, number = 0, cost = 0, tokens = {}, models = {} }
  end
  if reading.number <= meter.number then
    return
  end

  local cost = 0
  for model, amounts in pairs(reading.models) do
    meter.models[model], cost = meter.models[model] or {}, cost + amounts[1]
  end
  if cost ~= meter.cost then
    local dollars = ('%.9f'):format((cost - meter.cost) / DOLLAR)
    increase(key('session', turn.session), 'cost_usd', dollars)
    increase(name, 'cost_usd', dollars)
    increase(name, 'entered_usd', dollars)
  end
  add_tokens(name, 'tokens', reading.tokens, meter.tokens)
  add_tokens(name, 'entered_tokens', reading.tokens, meter.tokens)
  for model, shares in pairs(meter.models) do
    boundary('writing the ledger', enter_model, turn, model, shares, reading.models[model] or no_amounts())
  end
  meter.number, meter.cost, meter.tokens = reading.number, cost, reading.tokens
  call('HSET', name, 'meter', cjson.encode(meter))
end

-- A handler of an earlier release writes no ledger. This enters what such handlers spent on a settled turn, once, under
-- the session's model. The first release keeps no totals for a turn, so its outcome is read if `read_closing`.
local function enter_the_rest(turn, read_closing)
  local name = key('turn', turn.key)
  local stored = fields(name, { 'cost_usd', 'entered_usd', 'tokens', 'entered_tokens' })
  call('SREM', key('unentered'), turn.key)
  call('HDEL', name, 'entered_usd', 'entered_tokens')
  local cost = (tonumber(stored.cost_usd) or 0) - (tonumber(stored.entered_usd) or 0)
  local tokens, entered = object(stored.tokens), object(stored.entered_tokens)
  if read_closing and stored.tokens == stored.entered_tokens and cost == 0 then
    local outcome = object(call('HGET', name, 'closing')).outcome or {}
    tokens = type(outcome.tokens) == 'table' and outcome.tokens or type(outcome.usage) == 'table' and outcome.usage or {}
    cost, entered = tonumber(outcome.cost_usd) or 0, {}
  end

  local amounts, total = { math.max(0, math.floor(cost * DOLLAR + 0.5)), 0 }, 0
  for i, kind in ipairs(KINDS) do
    amounts[2 + i] = math.max(0, (tonumber(tokens[kind]) or 0) - (tonumber(entered[kind]) or 0))
    total = total + amounts[2 + i]
  end
  if amounts[1] + total > 0 then
    amounts[2] = math.max(1, total) -- Nothing says where those handlers had the cost from.
    local day, account = math.floor(turn.since / DAY), account_of(turn)
    local model = fields(key('session', turn.session), { 'model' }).model or ''
    enter(day, row_for(day, account, turn, #model <= 100 and model or OTHER), account, amounts)
  end
end

-- `unentered` has each turn from its admission until `enter_the_rest`. This is for one that any release may have settled.
local function enter_if_settled(t)
  local turn = load_turn(t)
  if not turn.state or turn.joined then
    call('SREM', key('unentered'), t)
  elseif turn.state == 'settled' and call('SISMEMBER', key('unentered'), t) == 1 then
    close_meter(turn)
    enter_the_rest(turn, true)
  end
end
