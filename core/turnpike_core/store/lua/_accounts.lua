-- An account's limits, and the index of its live turns. Every account has that index, so a new limit finds its turns.
--
-- A *lane* is an account's turns for one pool and agent. A queued turn is in one of its lane's two lines: `queued` if
-- it is in its pool's queue, and so has been promised one of the account's places, or else `held`. A lane is *stalled*
-- while its pool is paused or has no handler for its agent. Its promises then do not count against the other lanes.
--use calendar spending

local loaded_accounts = {}

local function budget_of(name, limits)
  local budget_usd, first_day = tonumber(limits.budget_usd), FIRST_DAY_OF[limits.per or '']
  return budget_usd and first_day
    and { account = name, budget_usd = budget_usd, per = limits.per, spent_usd = spent_since(name, first_day(today)) }
end

-- `places` is how many of its turns may run, or nil for any number. An account that has `spent` its budget has none, so
-- its queued turns are held, and the sweeper then settles them.
local function load_account(name)
  if not loaded_accounts[name] then
    local entries = fields(key('account_limits'), { '=' .. name, '=*' })
    local limits = object(entries['=' .. name] or entries['=*'])
    local budget, max_running = budget_of(name, limits), tonumber(limits.max_running)
    local spent = budget and budget.spent_usd >= budget.budget_usd and budget or nil
    loaded_accounts[name] = {
      name = name, id = redis.sha1hex(name), is_listed = entries['=' .. name] ~= nil, max_running = max_running,
      budget = budget, spent = spent, places = spent and 0 or max_running,
    }
  end
  return loaded_accounts[name]
end

local function account_for(turn)
  turn.account = turn.account or load_account(account_of(turn))
  return turn.account
end

local function account_key(account, ...)
  return key('account', account.id, ...)
end

-- `lane` may be a turn, since that has a pool and an agent too.
local function line_key(account, line, lane)
  return account_key(account, line, lane.pool, lane.agent)
end

local function lane_name(lane)
  return lane.pool .. ':' .. lane.agent
end

local function lanes_of(account)
  local lanes = {}
  for name, stalled in pairs(whole_hash(account_key(account, 'lanes'))) do
    local pool, agent = name:match('^(.*):(.*)$')
    lanes[#lanes + 1] = pool and { pool = pool, agent = agent, stalled = stalled == '1' } or nil
  end
  return lanes
end

local function count_in(account, line, lanes)
  local total = 0
  for _, lane in ipairs(lanes) do
    total = total + call('ZCARD', line_key(account, line, lane))
  end
  return total
end

-- Returns the lanes that are not stalled, and then those that are.
local function split_lanes(account)
  local moving, stalled = {}, {}
  for _, lane in ipairs(lanes_of(account)) do
    table.insert(lane.stalled and stalled or moving, lane)
  end
  return moving, stalled
end

local function free_places(account)
  return account.places and account.places - call('SCARD', account_key(account, 'running')) or math.huge
end

local function can_promise_place(turn)
  local account = account_for(turn)
  if not account.places then
    return true
  end
  local is_stalled = call('HGET', account_key(account, 'lanes'), lane_name(turn)) == '1'
  return free_places(account) > count_in(account, 'queued', is_stalled and { turn } or split_lanes(account))
end

local function is_in_line(turn, line)
  return call('ZSCORE', line_key(account_for(turn), line, turn), turn.key) ~= false
end

-- Whether the account lets a queued turn start now. One that the first release has queued is in neither line.
local function has_place(turn)
  return not is_in_line(turn, 'held') and free_places(account_for(turn)) > 0
    and (is_in_line(turn, 'queued') or can_promise_place(turn))
end

-- Returns whose limit keeps a turn out of the work queue, if any does.
local function held_by(turn)
  if turn.state ~= 'queued' then
    return nil
  end
  return is_in_line(turn, 'held') and 'account' or call('ZSCORE', key('held', turn.pool), turn.key) and 'pool' or nil
end

-- Puts a turn in a line of its lane. It keeps its rank from the other line, and goes first if it has already begun.
local function join_line(turn, line)
  local account = account_for(turn)
  local other = line_key(account, line == 'held' and 'queued' or 'held', turn)
  local has_begun = call('HEXISTS', key('turn', turn.key), 'prompted') == 1
  local rank = call('ZSCORE', other, turn.key) or has_begun and 0 or turn.since
  call('ZREM', other, turn.key)
  call('SREM', account_key(account, 'running'), turn.key) -- The first release requeues a turn and leaves it there.
  call('ZADD', line_key(account, line, turn), 'NX', rank, turn.key)
  call('HSETNX', account_key(account, 'lanes'), lane_name(turn), 0)
  call('SADD', key('accounts'), account.name)
end

local function take_place(turn)
  call('SADD', account_key(account_for(turn), 'running'), turn.key)
  call('SADD', key('accounts'), turn.account.name)
end

local function forget_if_empty(account, lane)
  if lane and call('EXISTS', line_key(account, 'queued', lane), line_key(account, 'held', lane)) == 0 then
    call('HDEL', account_key(account, 'lanes'), lane_name(lane))
  end
  if call('EXISTS', account_key(account, 'lanes'), account_key(account, 'running')) == 0 then
    call('SREM', key('accounts'), account.name)
  end
end

local function leave_account(turn)
  local account = account_for(turn)
  call('ZREM', line_key(account, 'queued', turn), turn.key)
  call('ZREM', line_key(account, 'held', turn), turn.key)
  call('SREM', account_key(account, 'running'), turn.key)
  forget_if_empty(account, turn)
end

-- Has the handlers of an account's running turns send a heartbeat now, whose answer ends those turns.
local function nudge_handlers(account)
  local nudged = {}
  for _, t in ipairs(call('SMEMBERS', account_key(account, 'running'))) do
    local handler = fields(key('turn', t), { 'handler' }).handler
    if handler and not nudged[handler] then
      nudged[handler] = true
      table.insert(effects.nudges, handler)
    end
  end
end

-- Of these lanes' turns, returns the first that is held or the last that is queued. A stray member is removed instead,
-- and gives false. Nil means that there is none.
local function end_of_line(account, line, lanes)
  local index, sign, best = line == 'held' and 0 or -1, line == 'held' and 1 or -1, nil
  for _, lane in ipairs(lanes) do
    local found = call('ZRANGE', line_key(account, line, lane), index, index, 'WITHSCORES')
    if found[1] and (not best or sign * found[2] < best.rank) then
      best = { key = found[1], rank = sign * found[2], lane = lane }
    end
  end
  if not best then
    return nil
  end
  local turn = load_turn(best.key)
  local is_queued = turn.state == 'queued' and not turn.input_until
  if not (is_queued and lane_name(turn) == lane_name(best.lane) and account_for(turn) == account) then
    call('ZREM', line_key(account, line, best.lane), best.key)
  end
  return is_queued and turn
end
