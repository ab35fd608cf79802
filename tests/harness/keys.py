"""Whether something will remove each key in Redis."""

# One script sees all keys at one moment, while the services go on writing.
_FORGOTTEN = """
local SHARED = ' deadlines queued held running refused sessions expiry lifetimes undelivered trash pools agents paused '
  .. 'handlers drains leader limits config stats adopting writes uncompressed spares archive frozen unheld '
  .. 'inputs input_deadlines unentered accounts account account_limits recent unmirrored '
local OF_A_SESSION = ' session manifest transcript waiting owed history skipped points pinned '
local found = {}
for _, name in ipairs(redis.call('KEYS', ARGV[1])) do
  local root, rest = name:match('^([^:]*:%b{}:)(.*)')
  if not root then root, rest = name:match('^([^:]*:?)(.*)') end
  local kind, id = rest:match('^([^:]*):?(.*)')
  local function has(index, member) return redis.pcall('ZSCORE', root .. index, member) end
  local is_kept = redis.call('PTTL', name) ~= -1 or SHARED:find(' ' .. kind .. ' ', 1, true) or has('lifetimes', rest)
    or (OF_A_SESSION:find(' ' .. kind .. ' ', 1, true) and has('expiry', id))
    or kind == 'part' or kind == 'bases' or redis.call('EXISTS', root .. 'adopting') == 1
  found[#found + 1] = not is_kept and name or nil
end
return found
"""


def keys_never_removed(client, within="*"):
    """The keys of sessions and turns that have neither an expiry nor a place in an index that the sweeper reads."""
    return sorted(client.eval(_FORGOTTEN, 0, within))


def keys_with_expiry(client, within="*"):
    """The keys that a `volatile-*` policy may evict."""
    return sorted(key for key in client.scan_iter(within, count=1000) if client.pttl(key) > 0)
