#!lua
-- Appends a batch of events under the lease: `args.raw` raw ones from ARGV[3], then agent frames.
-- Batches are numbered, so a repeated one is skipped, and a missing one shows that Redis was rolled back.
--use turns

local turn = load_turn(args.turn)
if not holds_lease(turn) then
  return reply({ answer = 'lease_lost' })
end
local stored = turn.batches
if args.batch <= stored then
  return reply({ answer = 'ok' })
end
if args.batch > stored + 1 then
  rotate_epochs(turn.session)
end
call('HSET', key('turn', turn.key), 'batches', args.batch)

local entries, bytes = { raw = {}, agent = {} }, 0
for i = 3, #ARGV do
  bytes = bytes + #ARGV[i]
  table.insert(i - 2 <= args.raw and entries.raw or entries.agent, { 'event', ARGV[i] })
end
increase(key('turn', turn.key), 'feed_bytes', bytes)
local about = fields(key('turn', turn.key), { 'turn_id', 'at_rest' })
for _, entry in ipairs(about.at_rest and entries.agent or {}) do
  if entry[2]:find('"function_execution_start"', 1, true) then
    call('HDEL', key('turn', turn.key), 'at_rest')
  end
end
keep_feeds(turn.session, now + turn.keep_feed + GRACE)
for _, feed in ipairs(FEEDS) do
  if #entries[feed] > 0 then
    append(turn.session, feed, entries[feed], about.turn_id)
  end
end
return reply({ answer = 'ok' })
