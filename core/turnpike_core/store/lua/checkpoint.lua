#!lua
-- Stores the transcript's growth and the workspace's snapshot together, under the lease, so that they agree.
-- The steering messages that the transcript now has, `args.delivered`, join the turn in the same step, and the
-- input `args.denied`, whose denial is in the prompt, is done with once the transcript has that.
-- Checkpoints are numbered: a repeated one is skipped, and after a missing one only a whole transcript will do.
--use turns

local turn = load_turn(args.turn)
if not holds_lease(turn) then
  return reply({ answer = 'lease_lost' })
end
local stored = turn.checkpoints
if args.number <= stored then
  return reply({ answer = 'ok' })
end
if args.number > stored + 1 and not args.replace then
  return reply({ answer = 'rolled_back' })
end

write_transcript(turn.session)
if args.snapshot then
  set_snapshot(turn.session, args.snapshot)
end
call('HSET', key('turn', turn.key), 'checkpoints', args.number)
for _, t in ipairs(args.delivered) do
  join(turn, t)
end
if args.has_prompt then
  call('HSET', key('turn', turn.key), 'resumable', 1)
  call('HDEL', key('session', turn.session), 'moved')
  if args.denied and call('HGET', key('turn', turn.key), 'input') == args.denied then
    close_input(turn)
  end
end
return reply({ answer = 'ok' })
