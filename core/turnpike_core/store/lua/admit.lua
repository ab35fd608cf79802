#!lua
-- Admits a turn: it takes its session's lock, or waits behind the turn that has it, perhaps as a message for that one.
-- Any refusal changes nothing, and a repeated turn id changes nothing. ARGV[3] is the request, ARGV[4] the outcome of
-- a stopped turn, and ARGV[5] the prompt as the list of turns keeps it.
--use turns

local MAX_MESSAGES = 1000

if is_deposed() then
  return reply({ deposed = true })
end

local name, s = key('turn', args.turn), args.session

local known = fields(name, { 'fingerprint', 'session' })
if known.fingerprint then
  if known.fingerprint ~= args.fingerprint then
    return reply({ answer = 'conflict' })
  end
  return reply({ answer = 'joined', session_id = call('HGET', key('session', known.session), 'session_id') or nil })
end

local session, live = fields(key('session', s), { 'life', 'pool', 'expired_at', 'account' }), live_turn(s)
if args.only_if_live and not live then
  return reply({ answer = 'idle' })
end
if session.expired_at and not args.new_conversation then
  return reply({ answer = 'expired', at_ms = whole(session.expired_at) or now })
end
if args.pool and not args.pool_is_configured and call('SISMEMBER', key('pools'), args.pool) == 0 then
  return reply({ answer = 'unknown_pool', pools = call('SMEMBERS', key('pools')) })
end

-- A session that was imported, or stored before there were accounts, gets one from the next turn that finds it idle.
local account = session.account or (not live and args.account) or ''
if args.account and args.account ~= account then
  return reply({ answer = 'other_account', account = account })
end
if load_account(account).spent then
  return reply({ answer = 'over_budget', budget = load_account(account).spent })
end

local pool = args.pool or session.pool or 'default'
if live then
  if args.on_busy == 'reject' then
    return reply({ answer = 'busy' })
  end
  if args.on_busy ~= 'interrupt' and call('LLEN', key('waiting', s)) >= args.max_waiting then
    return reply({ answer = 'session_full' })
  end
  if args.on_busy == 'steer' and (whole(call('HGET', key('turn', live.key), 'steered')) or 0) >= MAX_MESSAGES then
    return reply({ answer = 'turn_full', limit = MAX_MESSAGES })
  end
else
  local limit = pool_limits(pool).max_queued or args.max_queued
  if queued_in(pool) >= limit then
    return reply({ answer = 'pool_full', pool = pool, limit = limit })
  end
  local lanes = {}
  for _, lane in ipairs(lanes_of(load_account(account))) do
    lanes[#lanes + 1] = lane.pool == pool and lane or nil
  end
  if count_in(load_account(account), 'held', lanes) >= limit then
    return reply({ answer = 'account_full', account = account, pool = pool, limit = limit })
  end
end

if must_wake(s) then
  return reply(must_wake(s))
end
call('XLEN', key('feed', s, 'agent')) -- A feed of the wrong type fails the call here, before anything is written.
if not session.life then
  add_session(s, args.agent, args.session_id)
end
call('HSET', key('session', s), 'account', account, 'last_prompt', args.excerpt)
if not (live and args.on_busy == 'steer') then
  set_field(key('session', s), 'last_permission', args.permission)
end
local format = account == '' and args.format or math.max(args.format, 2) -- A handler of format 1 knows no accounts.
call('HSET', name, 'session', s, 'agent', args.agent, 'pool', pool, 'admitted_at', now, 'spec', ARGV[3],
  'fingerprint', args.fingerprint, 'format', format, 'on_busy', args.on_busy, 'prompt', ARGV[5])
set_fields(name, args.fields)
local turn = load_turn(args.turn)
keep_until(now + turn.keep_turn + YEAR, name)
boundary('writing the ledger', call, 'SADD', key('unentered'), turn.key)

if not live then
  take_lock(turn)
  return reply({ answer = 'admitted' })
end

set_state(turn, 'waiting', 'waiting', '+inf')
if args.on_busy == 'enqueue' then
  call('RPUSH', key('waiting', s), turn.key)
elseif args.on_busy == 'steer' then
  local _, behind = messages_for(s)
  if behind then
    call('LINSERT', key('waiting', s), 'BEFORE', behind, turn.key)
  else
    call('RPUSH', key('waiting', s), turn.key)
  end
  increase(key('turn', live.key), 'steered', 1)
  nudge(live)
else
  local ahead = call('LINDEX', key('waiting', s), 0)
  if ahead and call('HGET', key('turn', ahead), 'on_busy') == 'interrupt' then
    stop(load_turn(ahead), args.stopped, ARGV[4]) -- That turn was to be the next live one, so it is interrupted too.
  end
  call('LPUSH', key('waiting', s), turn.key)
  stop(live, args.stopped, ARGV[4])
end
return reply({ answer = 'admitted' })
