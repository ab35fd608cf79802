#!lua flags=no-writes
-- The bytes of a session's ids and perhaps its feeds, before compression. Nothing large is read.

local LONG_FEED, UNMEASURED = 2000, 2 ^ 30

-- A key that is missing or damaged counts for nothing: the read that follows says what is wrong with it.
local function measure(...)
  return tonumber(redis.pcall(...)) or 0
end

local function ids(s)
  return measure('HSTRLEN', key('session', s), 'session_id') + measure('HSTRLEN', key('session', s), 'parent_session_id')
end

local in_blocks = args.feeds and whole(fields(key('feed', args.session), { 'plain_bytes' }).plain_bytes) or 0
if args.wake and in_blocks > 0 and must_wake(args.session) then
  return reply(must_wake(args.session))
end
local size = ids(args.session) + in_blocks
for _, feed in ipairs(args.feeds and { 'raw', 'agent' } or {}) do
  local stream = key('feed', args.session, feed)
  -- Measuring takes time in proportion to the feed, and a long feed is read many times. Some services refuse MEMORY.
  local length = measure('XLEN', stream)
  local bytes = length <= LONG_FEED and tonumber(redis.pcall('MEMORY', 'USAGE', stream, 'SAMPLES', 0))
  size = size + (length == 0 and 0 or bytes or UNMEASURED)
end
return reply({ size = size })
