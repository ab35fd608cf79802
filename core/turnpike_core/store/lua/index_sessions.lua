#!lua flags=allow-oom
-- Makes `recent` agree with `expiry` for the next members of one of the two. The first release keeps only `expiry`.

local found = call('ZSCAN', key(args.index), args.cursor, 'COUNT', 500)
for i = 1, #found[2], 2 do
  local s = found[2][i]
  if not call('ZSCORE', key('expiry'), s) then
    call('ZREM', key('recent'), s)
  elseif not call('ZSCORE', key('recent'), s) then
    call('ZADD', key('recent'), whole(fields(key('session', s), { 'updated_at_ms' }).updated_at_ms) or 0, s)
  end
end
return reply({ cursor = found[1] })
