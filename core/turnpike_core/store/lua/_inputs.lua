-- A turn asks a person about one call at a time, so its hash has room for one input:
--
--   input, input_call, input_shape, input_since   its id, the call, what a fitting answer covers, and when it was asked
--   input_until                                   when it expires; present only while it is open
--   input_answer                                  its answer, until the agent has used that
--   at_rest                                       no call has begun that the last checkpoint lacks the effects of
--   held_ms                                       how long its inputs have been open while it had a handler
--   resolved:<id>                                 how each input ended, which outlasts the turn's settling
--use feeds

local WITHDRAWN = '{"decision":"deny","by":"turn"}'

-- `json` is an object with the frame's further fields. It may hold text that Lua's JSON would refuse.
local function append_input_frame(turn, start, json)
  local turn_id = call('HGET', key('turn', turn.key), 'turn_id')
  keep_feeds(turn.session, now + turn.keep_feed + GRACE)
  append(turn.session, 'agent', { { 'event', start .. json:sub(2) } }, turn_id)
end

local function unlist_input(t)
  call('ZREM', key('input_deadlines'), t)
  call('ZREM', key('inputs', t:match('^[^-]*')), t)
end

-- For a running turn whose input closes, or that leaves its handler with the input open.
local function end_hold(turn)
  local name = key('turn', turn.key)
  local stored = fields(name, { 'input_since', 'held_ms' })
  call('HSET', name, 'held_ms', (whole(stored.held_ms) or 0) + math.max(0, now - (whole(stored.input_since) or now)))
end

-- `how` is "allow" or "deny" and then the id of the attempt that answered, or else "timeout" or "withdrawn".
local function resolve_input(turn, how, answer)
  local name = key('turn', turn.key)
  local id = call('HGET', name, 'input') or ''
  if turn.state == 'running' then
    end_hold(turn)
  end
  call('HSET', name, 'resolved:' .. id, how, 'input_answer', answer)
  call('HDEL', name, 'input_until')
  turn.input_until = nil
  unlist_input(turn.key)
  local start = '{"type":"input_resolved","input_id":' .. cjson.encode(id) .. ','
  boundary('resolving an input in the feed of session ' .. turn.session, append_input_frame, turn, start, answer)
end

-- Withdraws the turn's input if that is open, and erases the call and its answer.
local function close_input(turn)
  if turn.input_until then
    boundary('withdrawing the input of turn ' .. turn.key, resolve_input, turn, 'withdrawn', WITHDRAWN)
  end
  call('HDEL', key('turn', turn.key), 'input', 'input_call', 'input_shape', 'input_since', 'input_answer', 'at_rest')
end

-- Returns the input with its answer as JSON, or nothing unless there is an answer that the agent has yet to use.
local function answered_input(turn)
  local stored = fields(key('turn', turn.key), { 'input_answer' })
  local asked = stored.input_answer and call('HGET', key('turn', turn.key), 'input_call')
  return asked and '{"input":' .. asked .. ',"answer":' .. stored.input_answer .. '}' or ''
end
