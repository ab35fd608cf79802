#!lua flags=allow-oom
-- A handler's heartbeat: extends each lease that it still holds, and says which are lost, are to stop, have spent
-- their account's budget or have mail. A lease past its deadline is still good, until the sweeper has revoked it.
--use accounts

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
return reply({ answers = answers })
