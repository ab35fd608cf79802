#!lua flags=allow-oom
-- Takes a running turn from its handler and queues it again, with the lock still held: for a handler that hands it
-- over, or for the sweeper. A prompted turn goes back only if its prompt is in the stored transcript, and a stopped
-- turn never does. Nor does a turn that MAX_FALSE_STARTS handlers have given up or lost before its prompt.
-- A turn with an open input is parked until that is answered.
-- `args.carried` is what the turn's next handler needs to know of this one's part.
--use turns

local MAX_FALSE_STARTS = 20

local turn = load_turn(args.turn)
local name = key('turn', args.turn)
if call('HGET', name, 'requeued_by') == args.attempt_id then
  return reply({ answer = 'ok' })
end
if not may_end(turn) then
  return reply({ answer = 'lease_lost' })
end
if turn.stop then
  return reply({ answer = 'stopped' })
end
if call('HEXISTS', name, 'prompted') > call('HEXISTS', name, 'resumable') then
  return reply({ answer = 'not_resumable' })
end

if turn.phase ~= 'running' then
  if (whole(call('HGET', name, 'false_starts')) or 0) >= MAX_FALSE_STARTS then
    return reply({ answer = 'not_resumable' })
  end
  increase(name, 'false_starts', 1)
elseif args.overdue then
  increase(name, 'continuations', 1)
end

if args.overdue then
  count(turn, 1, 'lost')
  boundary('closing the meter of turn ' .. turn.key, close_meter, turn)
else
  boundary('storing the spending of turn ' .. turn.key, store_reading, turn, args.reading)
  end_attempt(turn, args.summary)
  for field, value in pairs(args.carried) do
    call('HSET', name, field, value)
  end
  if args.carried.refusal then
    call('SADD', key('refused'), turn.key)
  end
end
give_up_places(turn)
boundary('ending the pins of session ' .. turn.session, unpin_all, turn.session)
call('HDEL', name, 'token', 'handler', 'handler_name')
call('HSET', name, 'requeued_by', args.attempt_id, 'released', 1)
if turn.input_until then
  park(turn)
else
  queue(turn)
end
return reply({ answer = 'ok' })
