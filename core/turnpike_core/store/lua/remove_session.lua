#!lua flags=allow-oom
-- Removes a session that has no live turn, and lets go of its parts and blobs. Deleting leaves nothing. Expiring
-- happens only when it is due, leaves a note that says so, and lets the turns run out their own retention.
--use archive history spending

if is_deposed() then
  return reply({ deposed = true })
end

local s = args.session
local name = key('session', s)
local session = fields(name, { 'session_id', 'life', 'parent_session_id' })
local live = live_turn(s)
if args.expire then
  local due = tonumber(call('ZSCORE', key('expiry'), s))
  if not due or due > now then
    return reply({ answer = 'absent' })
  end
  if live then
    call('ZADD', key('expiry'), now + DAY, s) -- The turn's settling sets the true time.
  end
end
if live then
  return reply({ answer = 'busy' })
end

-- The ledger needs the session's account. The sweeper has had time for any but the latest turns.
boundary('writing the ledger', function()
  for _, t in ipairs(call('ZRANGE', key('turns', s), -20, -1)) do
    enter_if_settled(t)
  end
end)

local existed = call('EXISTS', name) == 1
if has_history(s) then
  boundary('dropping the history of session ' .. s, drop_history, s)
  boundary('dropping the archive of session ' .. s, drop_archive, s)
elseif session.life and is_blob_prefix(s .. '/' .. session.life) then
  call('SADD', key('trash'), s .. '/' .. session.life)
end
remove(name, key('manifest', s), key('transcript', s), key('feed', s), key('feed', s, 'raw'), key('feed', s, 'agent'),
  key('waiting', s), key('owed', s), key('history', s), key('skipped', s), key('points', s), key('pinned', s))
local index = key('sessions', args.agent)
local serial = call('ZSCORE', index, s)
if serial then
  -- A placeholder keeps the highest serial taken. A new session that reused it would be missed by a caller who pages.
  call('ZADD', index, 'GT', serial, 'removed')
  call('ZREM', index, s)
end
call('ZREM', key('expiry'), s)
boundary('unlisting session ' .. s, call, 'ZREM', key('recent'), s)
call('ZREM', key('undelivered'), s)
call('ZREM', key('uncompressed'), s)
if args.expire then
  call('HSET', name, 'expired_at', now)
  keep_until(now + YEAR, name)
else
  for _, t in ipairs(boundary('listing the turns of session ' .. s, call, 'ZRANGE', key('turns', s), 0, -1) or {}) do
    if fields(key('turn', t), { 'session' }).session == s then
      remove(key('turn', t))
    end
  end
  remove(key('turns', s))
end
session.answer = existed and 'removed' or 'absent'
return reply(session)
