#!lua flags=no-writes
-- The sessions that match, the most recently used first, among the next `args.look_at` behind `args.after`.
-- With `args.session`, only that one. Nothing here wakes an archived session.

local FIELDS = { 'session_id', 'status', 'account', 'pool', 'last_prompt' }
local ID_BYTES = 1000 -- A search looks no further into an id, which may have megabytes.
local index, hashes, wanted, rows = key('recent'), key('session', ''), args.wanted, {}

local function state_of(s, status)
  local live = status == 'working' and live_turn(s)
  return live and (live.input_until and 'needs_input' or live.state) or status or nil
end

-- A parent that is younger than its fork is another session with the same id.
local function parent_of(s, origin)
  local parent, order = origin:match('^%S*'), key('sessions', s:match('^%w+'))
  local is_older = (tonumber(call('ZSCORE', order, parent)) or math.huge) < (tonumber(call('ZSCORE', order, s)) or 0)
  return { session_id = is_older and fields(key('session', parent), { 'session_id' }).session_id or nil }
end

local function has_text(id, prompt)
  local text = args.spellings[1] and (id:sub(1, ID_BYTES) .. '\n' .. prompt):lower()
  for _, spelling in ipairs(args.spellings) do
    if text:find(spelling, 1, true) then
      return true
    end
  end
  return not text
end

local function add_row(s, status, prompt)
  local more = fields(key('session', s), { 'origin', 'last_permission' })
  table.insert(rows, {
    key = s, record = record(s), state = state_of(s, status), last_prompt = prompt or nil,
    last_permission = more.last_permission, forked_from = more.origin and parent_of(s, more.origin),
  })
end

-- A search runs this for every session, so it makes no table and no text that it can do without.
local function look_at(s)
  local id, status, account, pool, prompt = unpack(call('HMGET', hashes .. s, unpack(FIELDS)))
  if id and (not wanted.account or wanted.account == (account or '')) and (not wanted.pool or wanted.pool == pool)
    and has_text(id, prompt or '')
    and (not wanted.state or wanted.state == status or wanted.state == state_of(s, status)) then
    add_row(s, status, prompt)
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
