-- Appending to feeds. A feed's length is its next `seq`, so it cannot have a gap.

local FEEDS = { 'raw', 'agent' }
local FEW_EVENTS = 100

-- Counts the events at the start of a feed that have moved from its stream into blocks.
local function compressed_length(s, feed)
  return whole(redis.pcall('HMGET', key('feed', s), feed .. '_compressed')[1]) or 0
end

local function feed_length(s, feed)
  return compressed_length(s, feed) + call('XLEN', key('feed', s, feed))
end

local function new_epoch(s, feed)
  local hex = redis.sha1hex(table.concat({ args.attempt_id, s, feed }, ':'))
  local epoch = table.concat({ hex:sub(1, 8), hex:sub(9, 12), '4' .. hex:sub(14, 16), '8' .. hex:sub(18, 20),
    hex:sub(21, 32) }, '-')
  call('HSET', key('feed', s), feed, epoch)
  return epoch
end

local function begin_feed(s, feed)
  local stream, cursors = key('feed', s, feed), key('feed', s)
  for _, field in ipairs(call('HKEYS', cursors)) do
    if field:sub(-#feed - 1) == ':' .. feed then
      call('HDEL', cursors, field)
    end
  end
  -- A stream whose blocks were lost with the epoch would refuse the numbers that it has had already.
  if compressed_length(s, feed) == 0 and not call('XRANGE', stream, '0-1', '0-1')[1] then
    call('UNLINK', stream)
  end
  return new_epoch(s, feed), feed_length(s, feed)
end

local function keep_feeds(s, ms)
  keep_until(ms, key('feed', s), key('feed', s, 'raw'), key('feed', s, 'agent'))
end

-- Each entry is a list of fields and values. Its stamp comes last, since earlier releases read the others by position.
-- The caller sees to `keep_feeds`.
local function append(s, feed, entries, turn_id)
  local stream = key('feed', s, feed)
  local epoch, first = call('HGET', key('feed', s), feed), feed_length(s, feed)
  if first == 0 or not epoch then
    epoch, first = begin_feed(s, feed)
  end
  local stamp = turn_id and { 'turn', turn_id, 'at', tostring(now) } or {}
  for i, entry in ipairs(entries) do
    for _, item in ipairs(stamp) do
      entry[#entry + 1] = item
    end
    call('XADD', stream, (first + i - 1) .. '-1', unpack(entry))
  end
  call('ZADD', key('undelivered'), 'NX', now, s)
  table.insert(effects.feeds, {
    session = s, feed = feed, epoch = epoch, first = first, count = #entries, stamp = turn_id and { turn_id, now } or nil,
    may_be_child = redis.pcall('HEXISTS', key('session', s), 'parent_session_id') ~= 0,
  })
  return first
end

-- Has the sweeper compress the session's settled events. Only format 2 has blocks.
-- While the events are few, each turn puts that off again, so that turns in quick succession share a block.
local function compress_later(s)
  if (tonumber(redis.pcall('XLEN', key('feed', s, 'agent'))) or 0) < FEW_EVENTS then
    return call('ZADD', key('uncompressed'), now, s)
  end
  call('ZADD', key('uncompressed'), 'LT', now, s)
end

-- A feed that Redis has rolled back needs a new epoch, or consumers would take its next events for repeats.
local function rotate_epochs(s)
  for _, feed in ipairs(FEEDS) do
    if call('HEXISTS', key('feed', s), feed) == 1 then
      new_epoch(s, feed)
    end
  end
end
