#!lua flags=no-writes
-- The sessions that match, the most recently used first, among the next `args.look_at` behind `args.after`.
-- With `args.session`, only that one. Nothing here wakes an archived session.

local FIELDS = { 'session_id', 'status', 'account', 'pool', 'last_prompt' }
local ID_BYTES = 1000 -- A search looks no further into an id, which may have megabytes.
local index, wanted, rows = key('recent'), args.wanted, {}

local function state_of(s, session)
  local live = session.status == 'working' and live_turn(s)
  return live and (live.input_until and 'needs_input' or live.state) or session.status
end

-- A parent that is younger than its fork is another session with the same id.
local function parent_of(s, origin)
  local parent, order = origin:match('^%S*'), key('sessions', s:match('^%w+'))
  local is_older = (tonumber(call('ZSCORE', order, parent)) or math.huge) < (tonumber(call('ZSCORE', order, s)) or 0)
  return { session_id = is_older and fields(key('session', parent), { 'session_id' }).session_id or nil }
end

local function has_text(session)
  local text = (session.session_id:sub(1, ID_BYTES) .. '\n' .. (session.last_prompt or '')):lower()
  for _, spelling in ipairs(args.spellings) do
    if text:find(spelling:lower(), 1, true) then
      return true
    end
  end
  return not args.spellings[1]
end

local function matches(s, session)
  return session.session_id and (not wanted.account or wanted.account == (session.account or ''))
    and (not wanted.pool or wanted.pool == session.pool) and has_text(session)
    and (not wanted.state or wanted.state == session.status or wanted.state == state_of(s, session))
end

local function look_at(s)
  local session = fields(key('session', s), FIELDS)
  if matches(s, session) then
    local more = fields(key('session', s), { 'origin', 'archive', 'last_permission' })
    table.insert(rows, {
      key = s, record = record(s), state = state_of(s, session), last_prompt = session.last_prompt,
      archived = more.archive ~= nil, forked_from = more.origin and parent_of(s, more.origin),
      last_permission = more.last_permission,
    })
  end
end

if args.session then
  look_at(args.session)
  return reply({ rows = rows })
end

-- A session that has been used since it ended a page has moved, so the list goes on from where it was.
local rank = 0
if args.after then
  local has_stayed = tonumber(call('ZSCORE', index, args.after.key)) == args.after.at_ms
  rank = has_stayed and call('ZREVRANK', index, args.after.key) + 1
    or call('ZCOUNT', index, '(' .. args.after.at_ms, '+inf')
end
local found, last = call('ZRANGE', index, rank, rank + args.look_at - 1, 'REV'), nil
for _, s in ipairs(found) do
  if not wanted.agent or s:sub(1, #wanted.agent + 1) == wanted.agent .. '-' then
    boundary('listing a session', look_at, s)
  end
  rank, last = rank + 1, s
  if #rows == args.count then
    break
  end
end
local total = call('ZCARD', index)
local next = last and rank < total and { key = last, at_ms = tonumber(call('ZSCORE', index, last)) } or nil
return reply({ rows = rows, total = total, next = next })
