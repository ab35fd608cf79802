-- A turn's changes of state: waiting -> queued <-> running -> settled.
-- A turn that is *parked* for an input is queued, but in no queue, so that nobody can claim it until it is answered.
-- Nor is a turn that its account holds back in a queue, so it takes nothing from the other accounts' turns.
--use accounts counters feeds history inputs messages spending

local BUCKETS = { 0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600 }

-- Further fields and values are set with the phase.
local function enter_phase(turn, phase, ...)
  if turn.phase then
    local ms, bucket = math.max(0, now - turn.since), '+Inf'
    for i = #BUCKETS, 1, -1 do
      bucket = ms <= BUCKETS[i] * 1000 and BUCKETS[i] or bucket
    end
    increase(key('turn', turn.key), turn.phase .. '_ms', ms)
    count(turn, 1, 'phase', turn.phase, bucket)
    count(turn, ms / 1000, 'phase', turn.phase, 'sum')
  end
  turn.phase, turn.since = phase, now
  call('HSET', key('turn', turn.key), 'phase', phase, 'since', now, ...)
end

local function set_state(turn, state, phase, deadline)
  turn.state = state
  enter_phase(turn, phase, 'state', state)
  if deadline then
    call('ZADD', key('deadlines'), deadline, turn.key)
  else
    call('ZREM', key('deadlines'), turn.key)
  end
end

local function keep_session(turn)
  local s = turn.session
  keep_feeds(s, now + turn.keep_feed + (turn.state == 'settled' and 0 or GRACE))
  for _, name in ipairs({ 'session', 'manifest', 'transcript' }) do
    call('PERSIST', key(name, s)) -- These go when the session expires.
  end
  call('ZREM', key('lifetimes'), member(key('session', s))) -- The hash may have been the note of an expired session.
  call('ZADD', key('expiry'), now + turn.keep_session, s)
  boundary('listing session ' .. s, call, 'ZADD', key('recent'), now, s)
end

local function pool_limits(pool)
  local stored, limits = object(call('HGET', key('limits'), pool)), {}
  for _, name in ipairs({ 'max_running', 'max_queued', 'queue_seconds' }) do
    limits[name] = tonumber(stored[name])
  end
  if call('SISMEMBER', key('paused'), pool) == 1 then
    limits.max_running = 0
  end
  limits.room = (limits.max_running or math.huge) - call('SCARD', key('running', pool))
  return limits
end

local function queue_deadline(turn, limits)
  return now + (limits.queue_seconds and math.ceil(limits.queue_seconds * 1000) or turn.queue_ms)
end

local function queued_in(pool)
  local queued = 0
  for _, agent in ipairs(call('SMEMBERS', key('agents'))) do
    queued = queued + call('ZCARD', key('queued', pool, agent))
  end
  return queued
end

-- Counts the turns that are queued and not held. Each has been promised a place under `max_running`.
local function unclaimed(pool)
  return queued_in(pool) - call('ZCARD', key('held', pool))
end

local function invoke(turn, last_handler)
  table.insert(effects.invocations, {
    turn = turn.key, agent = turn.agent, pool = turn.pool, handler = last_handler or nil,
    traceparent = call('HGET', key('turn', turn.key), 'traceparent') or nil,
  })
end

-- A held turn waits for room in its pool, not for a handler, so its queue time does not run.
local function hold(turn)
  call('ZADD', key('held', turn.pool), turn.since, turn.key)
  call('ZADD', key('deadlines'), '+inf', turn.key)
  call('HDEL', key('turn', turn.key), 'released')
end

-- Dispatches the held turns that now fit. With `passed_over`, a handler has a free slot and has not taken the unclaimed
-- turns. Perhaps no handler can run those, so they are not counted against the limit.
local function release_held(pool, passed_over)
  if call('EXISTS', key('held', pool)) == 0 then
    return
  end
  local limits = pool_limits(pool)
  local room = limits.room - (passed_over and 0 or unclaimed(pool))
  local oldest = room > 0 and call('ZPOPMIN', key('held', pool), math.min(room, 500)) or {}
  for i = 1, #oldest, 2 do
    local turn = load_turn(oldest[i])
    if turn.state == 'queued' then
      call('HSET', key('turn', turn.key), 'released', 1)
      call('ZADD', key('deadlines'), queue_deadline(turn, limits), turn.key)
      invoke(turn)
    end
  end
end

local function enter_pool(turn, last_handler)
  local limits = pool_limits(turn.pool)
  local is_full = limits.max_running and limits.room <= unclaimed(turn.pool)
  set_state(turn, 'queued', 'queued', queue_deadline(turn, limits))
  call('ZADD', key('queued', turn.pool, turn.agent), now, turn.key)
  join_line(turn, 'queued')
  if is_full then
    hold(turn)
    return
  end
  if limits.max_running then
    call('HSET', key('turn', turn.key), 'released', 1)
  end
  invoke(turn, last_handler)
end

local function leave_pool(turn)
  call('ZREM', key('queued', turn.pool, turn.agent), turn.key)
  call('ZREM', key('held', turn.pool), turn.key)
  call('SREM', key('running', turn.pool), turn.key)
end

local function hold_for_account(turn)
  leave_pool(turn)
  join_line(turn, 'held')
  call('ZADD', key('deadlines'), '+inf', turn.key)
  call('HDEL', key('turn', turn.key), 'released')
end

-- One script moves only so many turns between the accounts' lines. The sweeper moves the rest.
local moves_left = 500

local function move_turns(account, line, lanes, how_many, move)
  while how_many > 0 and moves_left > 0 do
    local turn = end_of_line(account, line, lanes)
    if turn == nil then
      return
    end
    moves_left = moves_left - 1
    if turn then
      move(turn)
    end
    if turn or line == 'queued' then -- A stray in that line had a place.
      how_many = how_many - 1
    end
  end
end

-- Brings the number of an account's turns in the pools' queues to that of its free places. A turn enters its pool as a
-- new one does, behind the other accounts' turns, however long it has been held.
local function balance(account)
  local moving, stalled = split_lanes(account)
  local free = free_places(account)
  local room = free - count_in(account, 'queued', moving)
  move_turns(account, 'held', moving, room, enter_pool)
  move_turns(account, 'queued', moving, -room, hold_for_account)
  for _, lane in ipairs(stalled) do
    local queued = count_in(account, 'queued', { lane })
    move_turns(account, 'held', { lane }, free - queued, enter_pool)
    -- What a stalled lane has been promised stays, since it asks the autoscaler for the pool's first handler.
    move_turns(account, 'queued', { lane }, queued - (account.places or queued), hold_for_account)
  end
end

-- Passes on the places that a turn has given up, in its pool and in its account.
local function make_way(turn)
  release_held(turn.pool)
  if account_for(turn).places then
    boundary('releasing the turns that account ' .. turn.account.id .. ' holds', balance, turn.account)
  end
end

local function queue(turn, last_handler)
  if can_promise_place(turn) then
    return enter_pool(turn, last_handler)
  end
  set_state(turn, 'queued', 'queued', '+inf')
  hold_for_account(turn)
  release_held(turn.pool)
end

local function park(turn)
  local s, expires = turn.session, turn.input_until
  end_hold(turn)
  set_state(turn, 'queued', 'needs_input', '+inf')
  keep_feeds(s, expires + turn.keep_feed + GRACE)
  keep_until(expires + turn.keep_turn + YEAR, key('turn', turn.key))
  make_way(turn)
end

local function answer_input(turn, how, answer)
  resolve_input(turn, how, answer)
  if turn.state == 'queued' then
    queue(turn, fields(key('session', turn.session), { 'handler' }).handler)
  end
  nudge(turn)
end

-- A workspace that names no repository keeps the session's, which may not have been cloned successfully yet.
local function with_earlier_repo(session, workspace)
  local asked, earlier = object(workspace), object(call('HGET', session, 'workspace'))
  if asked.repo == cjson.null then
    asked.repo, asked.ref = earlier.repo, earlier.ref
  end
  asked.keep = asked.keep or earlier.keep
  return cjson.encode(asked)
end

-- The turn becomes its session's live one, and its fields that stick to the session take effect.
local function take_lock(turn)
  local session, first = key('session', turn.session), feed_length(turn.session, 'agent')
  local asked = fields(key('turn', turn.key), { 'set_model', 'set_pool', 'set_workspace', 'set_parent_session_id' })
  asked.set_workspace = asked.set_workspace and with_earlier_repo(session, asked.set_workspace)
  local about = fields(key('turn', turn.key), { 'format', 'traceparent', 'baggage' })
  if not has_history(turn.session) or (whole(about.format) or 1) >= 2 then
    call('HSET', key('turn', turn.key), 'found', cjson.encode(before_lock(turn.session)))
  end
  for field, value in pairs(asked) do
    call('HSET', session, field:sub(5), value)
  end
  call('HSET', session, 'live', turn.key, 'status', 'working', 'updated_at_ms', now,
    'traceparent', about.traceparent or '', 'baggage', about.baggage or '')
  local last = fields(session, { 'pool', 'handler', 'handler_pool' })
  turn.pool = last.pool or turn.pool
  call('HSET', key('turn', turn.key), 'pool', turn.pool, 'first', first)
  call('SADD', key('pools'), turn.pool)
  queue(turn, last.handler_pool == turn.pool and last.handler)
  keep_session(turn)
end

local function give_up_places(turn)
  leave_pool(turn)
  leave_account(turn)
end

local function count_work(turn, spent)
  local session = key('session', turn.session)
  increase(session, 'turns', spent.num_turns)
  increase(key('turn', turn.key), 'turns_used', spent.num_turns)
  if spent.usage then
    call('HSET', session, 'usage', spent.usage)
  end
end

-- Ends one handler's part of the turn. What it spent is in the totals already, as far as its readings have come.
local function end_attempt(turn, spent)
  count_work(turn, spent)
  call('HSETNX', key('turn', turn.key), 'cost_usd', 0) -- A turn without this is taken for one of the first release.
  boundary('closing the meter of turn ' .. turn.key, close_meter, turn)
end

local function append_closing(turn, closing, turn_id, first)
  local entries = { { 'turn_end', closing, 'first', first or feed_length(turn.session, 'agent') }, { 'agent_end', '' } }
  return append(turn.session, 'agent', entries, turn_id) + 2
end

local function promote(s)
  while true do
    local waiting = call('LPOP', key('waiting', s))
    if not waiting then
      return
    end
    local turn = load_turn(waiting)
    if turn.state == 'waiting' then
      return take_lock(turn)
    end
  end
end

-- Only a handler can refuse some of a request's `files`, and a refusal is to leave the session as it was.
local function unstick(turn)
  local found = before_lock(turn.session, turn)
  for _, field in ipairs(next(found) and { 'model', 'workspace', 'pool', 'parent_session_id' } or {}) do
    set_field(key('session', turn.session), field, found[field])
  end
end

-- Starts the retention of a settled turn, or of a message that had joined it, and wakes its callers.
local function retain(turn, t)
  local index = key('turns', turn.session)
  call('ZREM', key('deadlines'), t)
  keep_until(now + turn.keep_turn, key('turn', t))
  table.insert(effects.settled, t)
  boundary('listing the turns of session ' .. turn.session, function()
    call('ZREMRANGEBYSCORE', index, 0, now)
    call('ZADD', index, now + turn.keep_turn, t)
    keep_until(call('ZRANGE', index, -1, -1, 'WITHSCORES')[2], index)
  end)
end

-- Every turn ends here. `summary` is what the record needs of `outcome`, which is stored as it is.
local function settle(turn, summary, outcome)
  local s, name = turn.session, key('turn', turn.key)
  local session, was_live = key('session', s), turn.state ~= 'waiting'
  set_state(turn, 'settled', 'settled')
  count(turn, 1, 'turns', summary.label)
  if was_live then
    boundary('upgrading session ' .. s, upgrade_for, turn)
    if summary.label == 'files_refused' then
      boundary('restoring the fields of session ' .. s, unstick, turn)
    end
    close_input(turn)
    end_attempt(turn, summary)
    give_up_places(turn)
    call('HSET', session, 'status', summary.status, 'updated_at_ms', now)
    call('HDEL', session, 'live')
  end
  boundary('writing the ledger', enter_the_rest, turn)

  local about = fields(name, { 'turn_id', 'task', 'turns_used' })
  about.record, about.at_ms = record(s), now
  local closing = cjson.encode(about):sub(1, -2) .. ',"outcome":' .. outcome .. '}'
  call('HSET', name, 'closing', closing)
  call('HDEL', name, 'spec', 'task', 'set_workspace', 'found', 'success')
  retain(turn, turn.key)
  for t in (call('HGET', name, 'messages') or ''):gmatch('%w+%-%x+') do
    retain(turn, t)
    boundary('writing the ledger', call, 'SREM', key('unentered'), t)
  end

  local deferred_closings = key('owed', s)
  if not was_live then
    -- The closing is deferred until the live turn has settled. Among that turn's frames, it would seem to end them.
    call('LREM', key('waiting', s), 1, turn.key)
    call('RPUSH', deferred_closings, closing)
    if has_history(s) then
      call('RPUSH', key('skipped', s), turn.key)
      keep_until(now + turn.keep_turn + YEAR, name) -- Its entry is yet to be made.
    end
    return
  end
  local is_listed = has_history(s)
  boundary('closing a turn in the feed of session ' .. s, function()
    call('HSET', name, 'next', append_closing(turn, closing, about.turn_id, turn.first))
    for _, deferred in ipairs(call('LRANGE', deferred_closings, 0, -1)) do
      append_closing(turn, deferred, object(deferred).turn_id)
    end
    if is_listed then
      compress_later(s)
    end
  end)
  call('DEL', deferred_closings)
  if is_listed and not must_wake(s) then
    boundary('adding to the history of session ' .. s, add_to_history, turn, summary)
  end
  keep_session(turn)
  make_way(turn)
  boundary('promoting a waiting turn of session ' .. s, promote, s)
end

-- A running turn is flagged, and its handler settles it. Any other turn settles here.
-- The messages for a live turn end with it. In format 1 they end on their own, as its handler may not know of joining.
local function stop(turn, summary, outcome)
  if turn.state == 'running' or turn.state == 'queued' then
    close_input(turn)
    for _, t in ipairs((messages_for(turn.session))) do
      if turn.state == 'queued' or has_history(turn.session) then
        join(turn, t)
        call('HSET', key('turn', turn.key), 'dropped_message', 1)
      else
        settle(load_turn(t), summary, outcome)
      end
    end
  end
  if turn.state == 'running' then
    call('HSET', key('turn', turn.key), 'stop', 1)
    table.insert(effects.stops, { turn = turn.key, handler = turn.handler })
  elseif turn.state then
    settle(turn, summary, outcome)
  end
end

-- A handler may settle or requeue a turn while it holds the lease, and the sweeper may once the turn is overdue.
local function may_end(turn)
  if args.overdue then
    local deadline = tonumber(call('ZSCORE', key('deadlines'), turn.key))
    return turn.state == args.overdue and turn.token == args.token and deadline ~= nil and deadline <= now
  end
  return holds_lease(turn)
end

local function add_to_list(s, agent)
  local index = key('sessions', agent)
  call('ZADD', index, 'NX', (call('ZRANGE', index, -1, -1, 'WITHSCORES')[2] or 0) + 1, s)
  call('SADD', key('agents'), agent)
end

local function add_session(s, agent, session_id)
  -- An expired session with this id has left its turns to run out their retention. They are not the new one's history.
  for _, turns in ipairs({ retained_turns(s) }) do
    for _, t in ipairs(turns) do
      call('HSET', key('turn', t), 'bygone', 1)
    end
  end
  call('DEL', key('session', s))
  call('HSET', key('session', s), 'session_id', session_id, 'life', args.attempt_id, 'format', 1, 'pool', 'default',
    'turns', 0, 'cost_usd', 0)
  add_to_list(s, agent)
end
