#!lua flags=allow-oom
-- Stores a reading of a running turn's meter under the lease. The money is spent, so a full Redis takes it too.
--use spending

local turn = load_turn(args.turn)
if not holds_lease(turn) then
  return reply({ answer = 'lease_lost' })
end
store_reading(turn, args.reading)
return reply({ answer = 'ok' })
