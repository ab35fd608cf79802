#!lua
-- Records that the agent is about to get the prompt, so the turn is never started again. The model and the cwd,
-- which the handler has found by now, stick to the session. A stopped turn is told so, and nothing changes.
--use turns

local turn = load_turn(args.turn)
if why_not_go_on(turn) then
  return reply({ answer = why_not_go_on(turn) })
end
local session = key('session', turn.session)
if turn.phase ~= 'running' then
  enter_phase(turn, 'running')
  if args.new_conversation then
    drop_transcript(turn.session)
    call('HDEL', session, 'usage')
  end
  if call('HEXISTS', session, 'version') == 0 then
    call('HSET', session, 'scoped', 1)
  end
  call('HSET', key('turn', turn.key), 'prompted', 1)
  call('HDEL', key('turn', turn.key), 'at_rest')
  call('HSET', session, 'version', args.token, 'model', args.model, 'cwd', args.cwd, 'subdir', args.subdir,
    'updated_at_ms', now)
end
return reply({ answer = 'ok' })
