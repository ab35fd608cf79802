#!lua flags=no-writes
-- A page of each feed in `args.feeds`: from the given `seq`, or from the sink's cursor if that is further.
-- Pages end early once they are large. The events follow the JSON, feed by feed.

local s = args.session
local pages, events, bytes = {}, {}, 0
for feed, from in pairs(args.feeds) do
  local stream = key('feed', s, feed)
  local cursor = args.sink and whole(call('HGET', key('feed', s), args.sink .. ':' .. feed)) or 0
  local page = {
    feed = feed, epoch = call('HGET', key('feed', s), feed) or '', length = call('XLEN', stream),
    first = math.max(from, cursor), kinds = {},
  }
  local last = math.min(page.length, page.first + args.count) - 1
  for seq = page.first, last do
    local found = call('XRANGE', stream, seq .. '-1', seq .. '-1')[1]
    local entry = found and found[2] or { 'event', '' }
    table.insert(page.kinds, entry[1] == 'turn_end' and (whole(entry[4]) or seq) or entry[1])
    table.insert(events, entry[2])
    bytes = bytes + #entry[2]
    if bytes > args.max_bytes and entry[1] ~= 'turn_end' then
      break
    end
  end
  table.insert(pages, page)
end
local session = fields(key('session', s), { 'session_id', 'parent_session_id', 'traceparent', 'baggage', 'expired_at' })
session.pages, session.expired_at = pages, whole(session.expired_at)
return reply(session, events)
