#!lua flags=no-writes
-- A page of each feed in `args.feeds`: from the given `seq`, or from the sink's cursor if that is further.
-- Pages end early once they are large. Their bytes follow the JSON, feed by feed: first blocks, then entries.
-- With `args.room`, pages that could take more than that, with the frames that their closings repeat, are not read, and
-- the reply has only the size of the whole feeds.
--use feeds blocks sizes

local s = args.session
local size = args.room and size_of_ids(s) + size_of_streams(s)
local function too_large()
  return reply({ size = size + size_of_blocks(s), too_large = true, pages = {} }, {})
end
if size and size > args.room then
  return too_large()
end

local pages, attached, bytes = {}, {}, 0
for feed, from in pairs(args.feeds) do
  local cursor = args.sink and whole(call('HGET', key('feed', s), args.sink .. ':' .. feed)) or 0
  local page = {
    feed = feed, epoch = call('HGET', key('feed', s), feed) or '', length = feed_length(s, feed),
    first = math.max(from, cursor), blocks = {}, entries = {},
  }
  local seq, compressed = page.first, compressed_length(s, feed)
  while seq < math.min(page.length, page.first + args.count) do
    local head, data
    if seq < compressed then
      if size then
        return too_large()
      end
      if not page.blocks[1] and must_wake(s) then
        return reply(must_wake(s))
      end
      head, data = read_block(s, feed, seq)
      table.insert(page.blocks, head)
    else
      head, data = read_entry(s, feed, seq)
      -- A closing repeats frames from its turn's first on, and only the first of its two entries says which that is.
      local reaches_back_to = tonumber(head.kind) or head.kind == 'agent_end' and seq == page.first and 0 or seq
      if size and reaches_back_to < compressed then
        return too_large()
      end
      table.insert(page.entries, head)
    end
    table.insert(attached, data)
    seq, bytes = head.next or seq + 1, bytes + (head.size or #data)
    if bytes > args.max_bytes and type(head.kind) ~= 'number' then
      break
    end
  end
  table.insert(pages, page)
end
local session = fields(key('session', s), { 'session_id', 'parent_session_id', 'traceparent', 'baggage', 'expired_at' })
session.pages, session.expired_at, session.size = pages, whole(session.expired_at), size
return reply(session, attached)
