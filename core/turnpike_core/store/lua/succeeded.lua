#!lua flags=allow-oom
-- Records that a turn's agent has succeeded, with the outcome ARGV[3], and that only the turn's check is left. The turn
-- is then at rest: if it loses its handler, the next one gets this outcome, and prompts no agent.
-- Only the first call for a turn counts its outcome. Each handler of the check makes one.
--use turns

local turn, name = load_turn(args.turn), key('turn', args.turn)
if not holds_lease(turn) then
  return reply({ answer = 'lease_lost' })
end
if args.checkpoints > turn.checkpoints then
  return reply({ answer = 'rolled_back' })
end

boundary('storing the spending of turn ' .. turn.key, store_reading, turn, args.reading)
if call('HSETNX', name, 'success', ARGV[3]) == 1 then
  count_work(turn, args.summary)
end
if turn.phase ~= 'running' then
  enter_phase(turn, 'running')
end
close_input(turn)
call('HSET', name, 'resumable', 1, 'at_rest', 1)
return reply({ answer = 'ok' })
