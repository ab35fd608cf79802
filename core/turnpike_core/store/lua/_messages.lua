-- A steering message is a turn that waits first in line, so it becomes the next turn unless it *joins* the live one.
-- It then keeps only what recognises a retry, and stands for the turn that it has joined.

local JOINED = { 'session', 'agent', 'pool', 'fingerprint' }

-- Returns the messages for a session's live turn, and the first turn that waits behind them.
local function messages_for(s)
  local messages = {}
  for _, t in ipairs(call('LRANGE', key('waiting', s), 0, -1)) do
    local on_busy = fields(key('turn', t), { 'on_busy' }).on_busy
    if on_busy == 'steer' then
      table.insert(messages, t)
    elseif on_busy == 'enqueue' then
      return messages, t
    end
  end
  return messages
end

-- The message stays among the `deadlines`, since its callers wait until the turn has settled.
local function join(turn, t)
  if call('LREM', key('waiting', turn.session), 1, t) == 0 then
    return
  end
  local name, host = key('turn', t), key('turn', turn.key)
  local kept = fields(name, JOINED)
  call('UNLINK', name)
  call('HSET', name, 'state', 'settled', 'joined', turn.key)
  set_fields(name, kept)
  -- A handler of format 1 would settle the turn without its messages.
  call('HSET', host, 'messages', (call('HGET', host, 'messages') or '') .. t .. ' ', 'format', 2)
end

-- Has a running turn's handler read the turn's inbox.
local function nudge(turn)
  if turn.state == 'running' then
    call('HSET', key('turn', turn.key), 'mail', 1)
    effects.nudges[#effects.nudges + 1] = turn.handler
  end
end
