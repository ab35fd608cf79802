-- A handler that is asked to drain has a note in `drains`, under its id, which no later process shares. The note is a
-- copy of its presence. Each heartbeat renews it, and it outlasts the last one, so that a late repeat is no error.

local DRAIN_NOTE_MS = 600000

local function note_drain(handler, json)
  call('HSET', key('drains'), handler, (now + DRAIN_NOTE_MS) .. ' ' .. json)
end

local function forget_old_drains()
  for handler, stored in pairs(whole_hash(key('drains'))) do
    if not presence(stored) then
      call('HDEL', key('drains'), handler)
    end
  end
end
