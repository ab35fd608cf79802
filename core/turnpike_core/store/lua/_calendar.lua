-- The periods of budgets. A day is a number of days since 1970, in UTC.

local FIRST_DAY_OF = {}

function FIRST_DAY_OF.day(day)
  return day
end

function FIRST_DAY_OF.week(day)
  return day - (day + 3) % 7 -- Day 0 was a Thursday.
end

-- Years begin in March here, so that a leap day is the last of its year. The calendar repeats after 146,097 days.
function FIRST_DAY_OF.month(day)
  local floor, in_era = math.floor, (day + 719468) % 146097
  local year = floor((in_era - floor(in_era / 1460) + floor(in_era / 36524) - floor(in_era / 146096)) / 365)
  local in_year = in_era - (365 * year + floor(year / 4) - floor(year / 100))
  local month = floor((5 * in_year + 2) / 153)
  return day - (in_year - floor((153 * month + 2) / 5))
end
