#!lua flags=allow-oom
-- Ends a turn, for its handler or for the sweeper: stores the outcome (ARGV[3]), updates the record, appends the
-- closing frames, frees the lock and promotes the next waiting turn. A turn settles once; a repeat is told "ok".
--use turns

local turn = load_turn(args.turn)
if turn.state == 'settled' and call('HGET', key('turn', turn.key), 'settled_by') == args.attempt_id then
  return reply({ answer = 'ok' })
end
local is_held_over_budget = args.over_budget and held_by(turn) == 'account' and account_for(turn).spent
if not (is_held_over_budget or may_end(turn)) then
  return reply({ answer = 'lease_lost' })
end
if not args.overdue then
  -- A success would tell the caller of a message that the agent has had it.
  if args.summary.label == 'success' and call('HEXISTS', key('turn', turn.key), 'dropped_message') == 1 then
    return reply({ answer = 'stopped' })
  end
  if args.checkpoints > turn.checkpoints then
    return reply({ answer = 'rolled_back' })
  end
  if args.batches > turn.batches then
    rotate_epochs(turn.session)
  end
  boundary('storing the spending of turn ' .. turn.key, store_reading, turn, args.reading)
elseif turn.state == 'running' then
  count(turn, 1, 'lost')
end
call('HSET', key('turn', turn.key), 'settled_by', args.attempt_id)
settle(turn, args.summary, ARGV[3])
return reply({ answer = 'ok' })
