#!lua flags=allow-oom
-- Uses up an input's answer under the lease, or withdraws an input that has none. A stopped turn is told so.
--use inputs

local turn = load_turn(args.turn)
if why_not_go_on(turn) then
  return reply({ answer = why_not_go_on(turn) })
end
if call('HGET', key('turn', turn.key), 'input') == args.input then
  close_input(turn)
end
return reply({ answer = 'ok' })
