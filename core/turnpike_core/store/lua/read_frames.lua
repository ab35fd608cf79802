#!lua flags=no-writes
-- The frames of an agent feed from before `args.before` back to `args.first`, newest first, as many as make a page.
-- Streamed deltas are left out, since the complete message follows them.

local stream, frames, bytes = key('feed', args.session, 'agent'), {}, 0
local seq, last = args.before, math.max(args.first, args.before - args.count)
while seq > last and bytes <= args.max_bytes do
  seq = seq - 1
  local found = call('XRANGE', stream, seq .. '-1', seq .. '-1')[1]
  local frame = found and found[2][2]
  if frame and not frame:find('^{"type":"message_update"') then
    table.insert(frames, frame)
    bytes = bytes + #frame
  end
end
return reply({ reached = seq }, frames)
