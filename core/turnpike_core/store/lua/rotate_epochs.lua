#!lua flags=allow-oom
-- Gives new epochs to sessions whose feeds were rolled back.
--use feeds

for _, s in ipairs(args.sessions) do
  boundary('rotating the epochs of session ' .. s, rotate_epochs, s)
end
return reply({})
