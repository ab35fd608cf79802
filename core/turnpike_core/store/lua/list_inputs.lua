#!lua flags=no-writes
-- A page of an agent's open inputs, or of one session's, oldest first, after the position `args.after`.
-- A page ends early once it is large. Each input's call follows the JSON.

local SHOWN = { 'state', 'session', 'turn_id', 'input_since', 'input_until', 'input_call' }

local index = key('inputs', args.agent)
local found = {}
if args.session then
  local live = live_turn(args.session)
  local position = live and call('ZSCORE', index, live.key)
  found = position and tonumber(position) > tonumber(args.after) and { live.key, position } or {}
else
  found = call('ZRANGE', index, '(' .. args.after, '+inf', 'BYSCORE', 'LIMIT', 0, args.count + 1, 'WITHSCORES')
end

local rows, attached, bytes, last = {}, {}, 0, nil
for i = 1, #found, 2 do
  local row = fields(key('turn', found[i]), SHOWN)
  row.session_id = row.session and fields(key('session', row.session), { 'session_id' }).session_id
  bytes = bytes + #(row.input_call or '') + #(row.session_id or '')
  if last and (i > 2 * args.count or bytes > args.max_bytes) then
    return reply({ rows = rows, next_after = string.format('%.0f', last) }, attached)
  end
  last = tonumber(found[i + 1])
  if row.state ~= 'settled' then
    table.insert(attached, row.input_call or '')
    row.input_call = nil
    table.insert(rows, row)
  end
end
return reply({ rows = rows }, attached)
