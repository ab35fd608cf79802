#!lua flags=allow-oom
-- Answers an open input with ARGV[3], and has its turn go on. The first answer stands, and a repeat is told the same.
--use turns

local turn, name = load_turn(args.turn), key('turn', args.turn)
if turn.state and call('HEXISTS', name, 'slim') == 1 and must_wake(turn.session) then
  return reply(must_wake(turn.session))
end
local note = 'resolved:' .. args.input
local stored = fields(name, { 'input', 'input_shape', 'turn_id' })
if turn.state and turn.input_until and stored.input == args.input then
  if turn.input_until <= now then
    return reply({ answer = 'timeout' }) -- The sweeper is about to deny it.
  elseif args.decision == 'allow' and stored.input_shape ~= args.shape then
    return reply({ answer = 'wrong_answer', is_question = stored.input_shape ~= '' })
  else
    answer_input(turn, args.decision .. ' ' .. args.attempt_id, ARGV[3])
  end
end

local unnoted = stored.input == args.input and 'withdrawn' or 'unknown'
local how, attempt = (fields(name, { note })[note] or unnoted):match('^(%a*) ?(.*)$')
return reply({ answer = how, accepted = attempt == args.attempt_id, turn_id = stored.turn_id })
