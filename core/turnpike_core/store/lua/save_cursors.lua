#!lua flags=allow-oom
-- Moves the cursors of `args.sinks` forward, never back and never across an epoch. A session that every sink has
-- caught up with leaves the set of undelivered ones.
--use feeds

local wanted = { unpack(FEEDS) }
for _, feed in ipairs(FEEDS) do
  for _, sink in ipairs(args.sinks) do
    table.insert(wanted, sink .. ':' .. feed)
  end
end

local function save(s, cursors)
  local stored, moved, behind = fields(key('feed', s), wanted), {}, false
  local lengths = { raw = feed_length(s, 'raw'), agent = feed_length(s, 'agent') }
  for _, cursor in ipairs(cursors) do
    local field = cursor.sink .. ':' .. cursor.feed
    if stored[cursor.feed] == cursor.epoch and cursor.next > (moved[field] or whole(stored[field]) or 0) then
      moved[field] = math.min(cursor.next, lengths[cursor.feed])
    end
  end
  set_fields(key('feed', s), moved)
  for feed, length in pairs(lengths) do
    for _, sink in ipairs(args.sinks) do
      local field = sink .. ':' .. feed
      behind = behind or (moved[field] or whole(stored[field]) or 0) < length
    end
  end
  if not behind then
    call('ZREM', key('undelivered'), s)
  elseif #cursors > 0 then
    call('ZADD', key('undelivered'), 'XX', now, s)
  end
end

for s, cursors in pairs(args.sessions) do
  boundary('saving the cursors of session ' .. s, save, s, cursors)
end
return reply({})
