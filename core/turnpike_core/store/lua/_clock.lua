-- Deadlines are times by Redis's clock, which may step. In `args.clock` a relay gives the range in which it expects
-- that clock to be, going by its last reading and by its own monotonic clock.

-- Returns the milliseconds by which the clock has stepped since that reading, or 0.
local function clock_step()
  local expected = args.clock
  if not expected or (now >= expected.earliest - expected.slack and now <= expected.latest + expected.slack) then
    return 0
  end
  return now - expected.latest
end
