#!lua flags=no-writes
-- A page of a session's turns after the position `args.after`: the settled ones, the live one, and those behind it.
-- A page ends early once it is large. Each turn's prompt and closing follow the JSON.
--use history

local s = args.session
local refusal = why_no_session(s)
if refusal then
  return reply(refusal)
end

local live, in_hashes, skipped, restorable, entries = live_turn(s), {}, {}, {}, 0
if has_history(s) then
  entries, skipped = call('LLEN', key('history', s)), call('LRANGE', key('skipped', s), 0, -1)
  local points = call('ZRANGE', key('points', s), args.after + 1, args.after + args.count, 'BYSCORE', 'WITHSCORES')
  for i = 2, #points, 2 do
    restorable[tonumber(points[i])] = true
  end
else
  in_hashes, skipped = retained_turns(s)
  local last = not live and last_retained_turn(s)
  for position, t in ipairs(in_hashes) do
    restorable[position] = t == last
  end
end
in_hashes[#in_hashes + 1] = live and live.key
local begun = entries + #in_hashes
for _, list in ipairs({ skipped, call('LRANGE', key('waiting', s), 0, -1) }) do
  for _, t in ipairs(list) do
    table.insert(in_hashes, t)
  end
end

local function is_rewound(position, ranges)
  for first, last in ranges:gmatch('(%d+)-(%d+)') do
    if tonumber(first) <= position and position <= tonumber(last) then
      return true
    end
  end
  return false
end

local function read(position)
  if position <= entries then
    local id = call('LINDEX', key('history', s), position - 1)
    local entry = fields(key('part', id), { 'about', 'prompt', 'closing' })
    return object(entry.about), entry
  end
  local t = in_hashes[position - entries]
  local row = as_shown(load_turn(t), fields(key('turn', t), ABOUT))
  local stored = fields(key('turn', t), { 'prompt', 'closing', 'on_busy' })
  row.is_message = row.state == 'waiting' and stored.on_busy == 'steer'
  return row, stored
end

local session, total = fields(key('session', s), { 'rewound' }), entries + #in_hashes
local rows, attached, bytes = {}, {}, 0
for position = args.after + 1, math.min(total, args.after + args.count) do
  local row, stored = read(position)
  bytes = bytes + (whole(row.prompt_bytes) or 0) + #(stored.closing or '')
  if rows[1] and bytes > args.max_bytes then
    break
  end
  row.restorable, row.rewound = restorable[position] or false, is_rewound(position, session.rewound or '')
  table.insert(rows, row)
  table.insert(attached, stored.prompt or '')
  table.insert(attached, stored.closing or '')
end
return reply({ answer = 'ok', rows = rows, total = total, begun = begun }, attached)
