#!lua flags=allow-oom
-- A handler's heartbeat: extends each lease that it still holds, and says which are lost, are to stop, have spent
-- their account's budget or have mail. A lease past its deadline is still good, until the sweeper has revoked it.
-- It also says whether the handler is asked to drain.
--use accounts drains

local answers = {}
for token, t in pairs(args.leases) do
  local turn = load_turn(t)
  if turn.state == 'running' and turn.token == token then
    call('ZADD', key('deadlines'), now + args.lease_ms, t)
    answers[token] = turn.stop and 'stop' or account_for(turn).spent or turn.mail and 'mail' or 'ok'
  else
    answers[token] = 'lost'
  end
end
call('HSET', key('handlers'), args.handler, (now + args.lease_ms) .. ' ' .. args.presence)
call('SADD', key('pools'), args.pool)
local must_drain = fields(key('drains'), { args.handler })[args.handler] ~= nil
if must_drain then
  note_drain(args.handler, args.presence)
end
return reply({ answers = answers, must_drain = must_drain })
