-- Measuring a session without reading anything large.

local LONG_FEED, UNMEASURED = 2000, 2 ^ 30

-- A key that is missing or damaged counts for nothing: the read that follows says what is wrong with it.
local function measure(...)
  return tonumber(redis.pcall(...)) or 0
end

local function size_of_ids(s)
  return measure('HSTRLEN', key('session', s), 'session_id') + measure('HSTRLEN', key('session', s), 'parent_session_id')
end

local function size_of_streams(s)
  local size = 0
  for _, feed in ipairs({ 'raw', 'agent' }) do
    local stream = key('feed', s, feed)
    -- Measuring takes time in proportion to the feed, and a long feed is read many times. Some services refuse MEMORY.
    local length = measure('XLEN', stream)
    local bytes = length <= LONG_FEED and tonumber(redis.pcall('MEMORY', 'USAGE', stream, 'SAMPLES', 0))
    size = size + (length == 0 and 0 or bytes or UNMEASURED)
  end
  return size
end

local function size_of_blocks(s)
  return whole(fields(key('feed', s), { 'plain_bytes' }).plain_bytes) or 0
end
