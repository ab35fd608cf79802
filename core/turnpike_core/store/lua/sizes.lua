#!lua flags=no-writes
-- The bytes of a session's ids and perhaps its feeds, before compression.
--use sizes

local s = args.session
local in_blocks = args.feeds and size_of_blocks(s) or 0
if in_blocks > 0 and must_wake(s) then
  return reply(must_wake(s))
end
return reply({ size = size_of_ids(s) + in_blocks + (args.feeds and size_of_streams(s) or 0) })
