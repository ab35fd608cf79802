#!lua flags=allow-oom
-- Replaces the oldest entries of a session's streams with their block, ARGV[3], if they are still the entries that
-- were read. Otherwise, as in a repeat, nothing changes. A full Redis takes the block, since it makes room.
-- A session whose streams are then empty leaves the set of uncompressed ones.
--use feeds blocks

local s = args.session
local name = key('feed', s)

-- After a rollback of Redis, other events may have the same numbers in the same epoch, but not the same time.
local function is_as_read(feed, span)
  if compressed_length(s, feed) ~= span.first then
    return false
  elseif span.next == span.first then
    return true
  end
  local stamp = read_entry(s, feed, span.next - 1).stamp
  return call('HGET', name, feed) == span.epoch and feed_length(s, feed) >= span.next
    and (stamp and stamp[2] or 0) == span.last_at
end

local raw, agent = args.spans.raw, args.spans.agent
if not (is_as_read('raw', raw) and is_as_read('agent', agent)) then
  return reply({ more = false })
end
local stored = fields(name, { 'blocks', 'plain_bytes' })
local n = (whole(stored.blocks) or 0) + 1
call('HSET', name, 'blocks', n, 'block' .. n, ARGV[3], 'ends' .. n, table.concat({ raw.next, agent.next, args.size }, ' '),
  'raw_compressed', raw.next, 'agent_compressed', agent.next, 'plain_bytes', (whole(stored.plain_bytes) or 0) + args.size)
local more = false
for feed, span in pairs(args.spans) do
  call('XTRIM', key('feed', s, feed), 'MINID', span.next .. '-0')
  more = more or call('XLEN', key('feed', s, feed)) > 0
end
if not more then
  call('ZREM', key('uncompressed'), s)
end
return reply({ more = more })
