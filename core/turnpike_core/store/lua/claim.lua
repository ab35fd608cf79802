#!lua
-- Gives a queued turn to one handler, under a lease, if it is as the handler previewed it and its account and its pool
-- have room. A repeat with the same fencing token gets the same answer. A full Redis refuses the claim, since the turn
-- could not be saved. The input that the turn has waited for follows the JSON, with its answer.
--use turns

local turn = load_turn(args.turn)
local name = key('turn', args.turn)
local again = holds_lease(turn)
if (turn.state ~= 'queued' or turn.input_until) and not again then
  return reply({ answer = 'gone' })
end
local session = key('session', turn.session)

-- An offer bypasses the work queue, so it is taken only if the turns that were queued before it fit in too.
local function jumps_the_queue(offer)
  local ahead = -1 - call('ZCOUNT', key('held', turn.pool), '-inf', turn.since)
  for _, agent in ipairs(offer.agents) do
    ahead = ahead + call('ZCOUNT', key('queued', turn.pool, agent), '-inf', turn.since)
  end
  return ahead > offer.spare_slots
end

if again then
  call('ZADD', key('deadlines'), now + args.lease_ms, turn.key)
else
  local previewed = turn.since == args.since or not whole(call('HGET', name, 'since'))
  if not previewed or (args.offer and jumps_the_queue(args.offer)) then
    return reply({ answer = 'not_now' })
  end
  if not has_place(turn) then
    hold_for_account(turn)
    make_way(turn)
    return reply({ answer = 'gone' })
  end
  local others_first = call('EXISTS', key('held', turn.pool)) == 1 and call('HEXISTS', name, 'released') == 0
  if others_first or pool_limits(turn.pool).room <= 0 then
    hold(turn)
    release_held(turn.pool)
    return reply({ answer = 'gone' })
  end
  give_up_places(turn)
  take_place(turn)
  call('SADD', key('running', turn.pool), turn.key)
  set_state(turn, 'running', 'starting', now + args.lease_ms)
  call('HSET', name, 'token', args.token, 'handler', args.handler, 'handler_name', args.handler_name,
    'batches', 0, 'checkpoints', 0)
  call('HDEL', name, 'refusal')
  boundary('upgrading session ' .. turn.session, upgrade_for, turn)
  boundary('noting the handler of session ' .. turn.session, call,
    'HSET', session, 'handler', args.handler, 'handler_pool', turn.pool)
end

local has_transcript = has_history(turn.session) or call('EXISTS', key('transcript', turn.session)) == 1
return reply({
  answer = 'claimed',
  turn = fields(name, {
    'turn_id', 'session', 'prompted', 'turns_used', 'running_ms', 'held_ms', 'feed_bytes', 'warnings', 'traceparent',
    'baggage', 'success',
  }),
  session = fields(session, { 'life', 'version', 'scoped', 'subdir', 'format', 'borrowed_id', 'moved' }),
  record = record(turn.session),
  manifest = has_transcript and boundary('reading a manifest', whole_hash, key('manifest', turn.session)) or {},
  has_mail = (boundary('finding the messages of turn ' .. turn.key, messages_for, turn.session) or {})[1] ~= nil,
}, answered_input(turn))
