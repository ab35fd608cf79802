#!lua
-- Opens an input under the lease, in place of any that the turn had. ARGV[3] is the call. A repeat changes nothing.
-- The turn is at rest if the handler found it so after batch `args.at_rest_after`, and no events have come since.
--use inputs

local turn = load_turn(args.turn)
local name = key('turn', args.turn)
if why_not_go_on(turn) then
  return reply({ answer = why_not_go_on(turn) })
end
if call('HGET', name, 'input') == args.input then
  return reply({ answer = 'ok' })
end

local expires = now + args.timeout_ms
close_input(turn)
append_input_frame(turn, '{"type":"input_requested",', ARGV[3])
call('HSET', name, 'input', args.input, 'input_call', ARGV[3], 'input_shape', args.shape, 'input_since', now,
  'input_until', expires)
set_field(name, 'at_rest', args.at_rest_after == turn.batches and 1)
call('ZADD', key('input_deadlines'), expires, turn.key)
call('ZADD', key('inputs', turn.agent), string.format('%s%06d', clock[1], clock[2]), turn.key)
return reply({ answer = 'ok' })
