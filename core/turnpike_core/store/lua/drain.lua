#!lua flags=allow-oom
-- Asks the handler whose id is `args.handler` to drain, and returns its presence. A repeat changes nothing.
-- If there is no such handler, it returns the last presence of a drained one with that id or name, if there is any.
--use drains

local json = presence(call('HGET', key('handlers'), args.handler) or '')
if json then
  note_drain(args.handler, json)
  table.insert(effects.nudges, args.handler)
  return reply({ handler = json })
end

local latest = ''
for id, stored in pairs(whole_hash(key('drains'))) do
  if stored > latest and (id == args.handler or object(presence(stored)).name == args.handler) then
    latest = stored -- A note begins with its deadline.
  end
end
return reply({ handler = presence(latest), has_left = true })
