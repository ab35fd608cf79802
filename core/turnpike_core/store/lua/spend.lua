#!lua flags=allow-oom
-- Stores a reading of a running turn's meter under the lease. The money is spent, so a full Redis takes it too.
-- The reply has the budget of an account that has spent it, and the account's other turns are told too.
--use accounts spending

local turn = load_turn(args.turn)
if not holds_lease(turn) then
  return reply({ answer = 'lease_lost' })
end
store_reading(turn, args.reading)
local account = account_for(turn)
if account.spent then
  boundary('ending the turns of account ' .. account.id, nudge_handlers, account)
end
return reply({ answer = 'ok', budget = account.spent })
