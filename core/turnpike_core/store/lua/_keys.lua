-- The start of every script: its arguments, the clock, and the name of every key.
-- ARGV[1] is the deployment's prefix, ARGV[2] a JSON object, and the rest are bytes that no script looks into.

local args = cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local call = redis.call

local DAY = 86400000
local YEAR = 365 * DAY

-- `s` and `t` are session and turn keys: an agent's name and a digest, so callers' text never reaches a key.
--
--   session:<s>            hash    the record, `live` (the lock), version, snapshot
--   waiting:<s>            list    turns behind the live one
--   owed:<s>               list    closings of turns that were stopped while they waited
--   turns:<s>              zset    its turns, by when they expire
--   manifest:<s>           hash    transcript file -> "size:crc:chunks"
--   transcript:<s>         hash    "file:n" -> compressed chunk
--   feed:<s>               hash    each feed's epoch, and each sink's cursors
--   feed:<s>:<feed>        stream  events, with the id "<seq>-1"
--   turn:<t>               hash    state, request, lease, outcome
--   deadlines              zset    unsettled turns, by the end of their lease or queue time
--   queued:<pool>:<agent>  zset    queued turns, by age
--   held:<pool>            zset    those of them that the pool's limit holds back
--   running:<pool>         set
--   sessions:<agent>       zset    sessions, in the order of their creation
--   expiry                 zset    sessions, by when they expire
--   undelivered            zset    sessions with events that a sink has not had, by since when
--   parcel:<name>          string  a gate request that is too large for NATS
--   trash                  set     blob prefixes to delete
--   pools, agents, paused  sets
--   handlers, leader, limits, config, stats   hashes
local function key(...)
  return ARGV[1] .. ':' .. table.concat({ ... }, ':')
end

-- Writes to a key that all sessions share. Like every key it expires, so an abandoned deployment goes away.
local shared_keys = {}
local function write_shared(command, name, ...)
  call(command, name, ...)
  shared_keys[name] = true
end

local function fields(name, wanted)
  local values, found = call('HMGET', name, unpack(wanted)), {}
  for i, field in ipairs(wanted) do
    found[field] = values[i] or nil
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

local function record(s)
  return fields(key('session', s), {
    'session_id', 'native_id', 'cwd', 'model', 'pool', 'status', 'turns', 'cost_usd', 'usage', 'parent_session_id',
    'updated_at_ms',
  })
end

local function load_turn(t)
  local turn = fields(key('turn', t), {
    'state', 'session', 'agent', 'pool', 'token', 'handler', 'stop', 'phase', 'since', 'admitted_at', 'first',
    'queue_ms', 'keep_session', 'keep_turn', 'keep_feed', 'batches', 'checkpoints',
  })
  turn.key = t
  return turn
end

local function holds_lease(turn)
  return turn.state == 'running' and turn.token == args.token
end

-- What the script's caller announces on NATS. If that is lost, the relay's timers find the same in Redis.
local effects = { invocations = {}, stops = {}, settled = {}, feeds = {} }

local function reply(value, ...)
  for name in pairs(shared_keys) do
    call('PEXPIRE', name, YEAR)
  end
  value.effects = effects
  return { cjson.encode(value), ... }
end
