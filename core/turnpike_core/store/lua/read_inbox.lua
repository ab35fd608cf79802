#!lua flags=allow-oom
-- For the turn's handler: the first steering message that is not among `args.sent`, and the input's answer, if any.
-- The message's request and the answer follow the JSON.
--use messages

local turn = load_turn(args.turn)
if why_not_go_on(turn) then
  return reply({}, { '', '' })
end
call('HDEL', key('turn', turn.key), 'mail')
local input = fields(key('turn', turn.key), { 'input', 'input_answer' })
local answer = input.input_answer or ''

local sent = {}
for _, t in ipairs(args.sent) do
  sent[t] = true
end
for _, t in ipairs((messages_for(turn.session))) do
  if not sent[t] then
    local message = fields(key('turn', t), { 'spec', 'at_end', 'admitted_at', 'turn_id' })
    return reply({
      message = t, turn_id = message.turn_id, at_end = message.at_end, admitted_at = message.admitted_at,
      input_id = input.input,
    }, { message.spec or '', answer })
  end
end
return reply({ input_id = input.input }, { '', answer })
