-- The start of every script: its arguments, the clock, and the name of every key.
-- ARGV[1] begins every key, ARGV[2] a JSON object, and the rest are bytes that no script looks into.
-- The arguments and the reply of each script are declared in Python, with `@script`.

local args = cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local call = redis.call

local DAY = 86400000
local YEAR = 365 * DAY
-- GRACE is added to the retention of a live turn's feeds.
local GRACE = 7 * DAY

-- `s` and `t` are session and turn keys: an agent's name and a digest, so callers' text never reaches a key.
--
--   session:<s>            hash    the record, `live` (the lock), `life` (its incarnation), `version` (its last
--                                  lease), snapshot, `point` (the restore point that it stands on)
--   waiting:<s>            list    turns behind the live one, and steering messages; see _messages.lua
--   owed:<s>               list    deferred closings, of turns that were stopped while they waited
--   turns:<s>              zset    its turns, by when they expire
--   manifest:<s>           hash    transcript file -> "size:crc:chunks", and in format 2 ":part"
--   transcript:<s>         hash    "file:n" -> compressed chunk, in format 1
--   history:<s>            list    the parts that are its settled turns' entries
--   skipped:<s>            list    turns that were stopped while they waited, and get entries after the live one
--   points:<s>             zset    the parts that are its restore points, by their turns' positions
--   pinned:<s>             set     blobs that are being uploaded for it
--   part:<id>              hash    see _parts.lua
--   bases:<origin>         zset    the packs that a repository's sessions share, by when they were last used
--   unheld                 set     parts to collect
--   feed:<s>               hash    each feed's epoch, each sink's cursors, and the blocks; see _blocks.lua
--   feed:<s>:<feed>        stream  events, with the id "<seq>-1"
--   turn:<t>               hash    state, request, the lease's fencing token, outcome
--   deadlines              zset    unsettled turns, by the end of their lease or queue time
--   queued:<pool>:<agent>  zset    queued turns, by when they were queued
--   held:<pool>            zset    those of them that the pool's limit holds back
--   running:<pool>         set
--   accounts               set     the names of the accounts that have turns queued or running
--   account:<a>:running    set     `a` is a digest of the account's name; see _accounts.lua
--   account:<a>:lanes      hash    "<pool>:<agent>" -> whether it is stalled
--   account:<a>:<line>:<pool>:<agent>   zset   a lane's `queued` or `held` turns, in their order
--   account_limits         hash    "=<name>" -> its limits
--   refused                set     queued turns whose last handler's login the model's API refused
--   inputs:<agent>         zset    turns with an open input, by when it was asked, in microseconds; see _inputs.lua
--   input_deadlines        zset    the same turns of all agents, by when their inputs expire
--   sessions:<agent>       zset    sessions, in the order of their creation
--   recent                 zset    sessions of all agents, by when they were last used; see index_sessions.lua
--   unmirrored:<agent>     set     sessions that a command or the web page has changed, until a relay has told the console
--   expiry                 zset    sessions, by when they expire
--   lifetimes              zset    turns, feeds, the ledger's days and notes of expired sessions, by when they go
--   undelivered            zset    sessions with events that a sink has not had, by since when
--   uncompressed           zset    format-2 sessions with settled events that are in no block, by since when
--   spares                 zset    "<s> <blob>": a session's spare archives, by when they are let go; see _archive.lua
--   ledger:<day>           hash    what was spent on a day, by account, pool, agent and model; see _ledger.lua
--   spent:<day>            hash    account -> its cost on that day
--   unentered              set     turns that an earlier release may settle without the ledger; see _spending.lua
--   drains                 hash    the handlers that were asked to drain; see _drains.lua
--   parcel:<name>          string  a spill: a question to the gate that is too large for NATS
--   adopting, writes       string  see adopt.lua, and database.py
--   trash, trash:blobs     sets    blob prefixes and single blobs to delete
--   pools, agents, paused  sets
--   handlers, leader, limits, config, stats, archive, frozen   hashes
local root = ARGV[1] .. ':'
local function key(kind, id, ...)
  if ... then
    return root .. kind .. ':' .. id .. ':' .. table.concat({ ... }, ':')
  end
  return id == nil and root .. kind or root .. kind .. ':' .. id
end

local function member(name)
  return name:sub(#root + 1)
end

-- Sets when the sweeper removes these keys. An expiry, which an earlier release may have set, would let Redis evict them.
local function keep_until(ms, ...)
  local entries = {}
  for i, name in ipairs({ ... }) do
    call('PERSIST', name)
    entries[2 * i - 1], entries[2 * i] = ms, member(name)
  end
  call('ZADD', key('lifetimes'), unpack(entries))
end

local function remove(...)
  for _, name in ipairs({ ... }) do
    call('UNLINK', name)
    call('ZREM', key('lifetimes'), member(name))
  end
end

-- An error boundary, so that one damaged item does not fail a script that serves many. The caller logs the faults.
local faults = {}
local function boundary(work, action, ...)
  local ok, result = pcall(action, ...)
  if not ok then
    table.insert(faults, { work, type(result) == 'table' and result.err or tostring(result) })
  end
  return ok and result or nil
end

-- Returns a stored value as a whole number that is safe to count with, or nil.
local function whole(text)
  return text and #text <= 14 and text:match('^%d+$') and tonumber(text) or nil
end

-- Returns a stored JSON object as a table. Anything else reads as an empty table.
local function object(json)
  local ok, value = pcall(cjson.decode, json or '{}')
  return ok and type(value) == 'table' and value or {}
end

-- A key of another type reads as a hash that is not there.
local function fields(name, wanted)
  local values, found = redis.pcall('HMGET', name, unpack(wanted)), {}
  if values.err then
    table.insert(faults, { 'reading ' .. name, values.err })
  end
  for i = 1, #values do
    if values[i] then -- Even a nil would take a slot, and make the table grow.
      found[wanted[i]] = values[i]
    end
  end
  return found
end

local function whole_hash(name)
  local values, found = call('HGETALL', name), {}
  for i = 1, #values, 2 do
    found[values[i]] = values[i + 1]
  end
  return found
end

-- Sets the fields that a table has, with one command.
local function set_fields(name, values)
  local flat = {}
  for field, value in pairs(values) do
    flat[#flat + 1] = field
    flat[#flat + 1] = value
  end
  if flat[1] then
    call('HSET', name, unpack(flat))
  end
end

-- Sets a field, or with nil removes it.
local function set_field(name, field, value)
  if value then
    call('HSET', name, field, value)
  else
    call('HDEL', name, field)
  end
end

-- Returns the well-formed members of an index, and removes the rest.
local function well_formed(is_good, removal, command, index, ...)
  local good = {}
  for _, found in ipairs(call(command, index, ...)) do
    if is_good(found) then
      table.insert(good, found)
    else
      call(removal, index, found)
    end
  end
  return good
end

local function is_key(text)
  return text:match('^%w+%-%x+$')
end

-- Whether this is the name of a blob that lies under no session's prefix.
local function is_loose_blob(name)
  return (name:match('^packs/%x+$') or name:match('^archives/%x+$')) ~= nil
end

local function is_blob_prefix(text)
  return text:match('^%w+%-%x+/%x+$') ~= nil
end

local function record(s)
  return fields(key('session', s), {
    'session_id', 'native_id', 'cwd', 'model', 'pool', 'status', 'turns', 'cost_usd', 'usage', 'parent_session_id',
    'account', 'updated_at_ms',
  })
end

-- The numbers that scripts count with, each with the value that stands in for one that is missing or damaged.
local TURN_NUMBERS = {
  since = now, queue_ms = DAY, keep_session = 30 * DAY, keep_turn = 7 * DAY, keep_feed = 7 * DAY, batches = 0,
  checkpoints = 0, keep_points = 100,
}
local STATES = { waiting = true, queued = true, running = true, settled = true }

-- A turn whose `state` is nil does not exist, or is damaged beyond use.
local function load_turn(t)
  local turn = fields(key('turn', t), {
    'state', 'session', 'agent', 'pool', 'token', 'handler', 'stop', 'phase', 'since', 'first', 'queue_ms',
    'keep_session', 'keep_turn', 'keep_feed', 'keep_points', 'batches', 'checkpoints', 'mail', 'joined', 'input_until',
  })
  turn.key, turn.first = t, whole(turn.first)
  turn.input_until = turn.state ~= 'settled' and whole(turn.input_until) or nil -- The first release closes no input.
  turn.state = STATES[turn.state or ''] and turn.session and turn.agent and turn.pool and turn.state or nil
  for field, default in pairs(TURN_NUMBERS) do
    turn[field] = whole(turn[field]) or default
  end
  return turn
end

-- Returns a turn, or for a steering message that has joined one, that turn.
local function load_joined(t)
  local turn = load_turn(t)
  return turn.joined and load_turn(turn.joined) or turn
end

-- Adds the time that an unsettled turn has spent in its present phase to that phase's total among `times`, and gives it
-- the state that callers see. A turn with an open input is stored as running or queued, which every release knows.
local function as_shown(turn, times)
  times.state = turn.input_until and 'needs_input' or times.state
  if turn.state ~= 'settled' then
    local phase = tostring(turn.phase) .. '_ms'
    times[phase] = (whole(times[phase]) or 0) + math.max(0, now - turn.since)
  end
  return times
end

-- Returns the turn that has a session's lock. A lock whose turn is gone locks nothing.
local function live_turn(s)
  local t = fields(key('session', s), { 'live' }).live
  local turn = t and load_turn(t)
  return turn and turn.session == s and (turn.state == 'queued' or turn.state == 'running') and turn or nil
end

-- During a freeze no blob is deleted and no session is archived, so that a backup can copy Redis and then the blobs.
local function is_frozen()
  return (whole(fields(key('frozen'), { 'until' })['until']) or 0) > now
end

-- Returns the reply of a script that needs what is in this session's archive, or nil if the session is not archived.
-- `Database.run` then wakes the session and runs the script again.
local function must_wake(s)
  return redis.pcall('HEXISTS', key('session', s), 'archive') == 1 and { must_wake = s } or nil
end

-- Whether `args.relay` is the leader whose lease was last taken from it, and has not led since. The engine has failed
-- the calls that it held, so their callers may have repeated them and gone on, and acting on one now could undo that.
local function is_deposed()
  return args.relay and redis.pcall('HGET', key('leader'), 'deposed') == args.relay
end

-- Returns a handler's last presence as JSON, or nil if that is more than a lease old.
local function presence(stored)
  local deadline, json = stored:match('^(%d+) (.*)$')
  return (whole(deadline) or 0) >= now and json or nil
end

-- The fencing check: the caller holds the lease only while its token is the turn's.
local function holds_lease(turn)
  return turn.state == 'running' and turn.token == args.token
end

-- Returns why a handler may not let its agent go on, or nil.
local function why_not_go_on(turn)
  return not holds_lease(turn) and 'lease_lost' or turn.stop and 'stopped' or nil
end

-- The script's caller announces these on NATS. If a message is lost, the relay's timers find the same in Redis.
local effects = { invocations = {}, stops = {}, nudges = {}, settled = {}, feeds = {} }

local function reply(value, ...)
  value.effects, value.faults = effects, faults[1] and faults or nil
  return { cjson.encode(value), ... }
end
