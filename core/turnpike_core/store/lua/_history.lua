-- A session's history: an entry for each settled turn, and the restore points that the latest of them left.
-- A turn's *position* is its place in `history:<s>`, counted from 1. It is the same in every fork that inherits the turn.
--use feeds parts transcripts

-- What a restore point records of the session's hash, besides the conversation and the snapshot.
local STATE = {
  'model', 'cwd', 'subdir', 'workspace', 'pool', 'usage', 'status', 'last_turn', 'last_closing', 'rewound', 'moved',
}

-- What a turn changes of its session by taking the lock. It notes what it `found` if the session is in format 1, for its
-- first point, or if the turn needs format 2, and so may have `files` that are refused.
local LOCK_CHANGES = { 'model', 'workspace', 'pool', 'parent_session_id', 'status', 'updated_at_ms' }

local LONG_CLOSING = 32768

-- What the list of turns shows of a turn's hash, besides its prompt and its closing.
local ABOUT = {
  'turn_id', 'state', 'handler_name', 'admitted_at', 'waiting_ms', 'queued_ms', 'starting_ms', 'running_ms', 'cost_usd',
  'needs_input_ms', 'tokens', 'prompt_bytes', 'first', 'next',
}

-- The id of an entry or of a point is "<kind>:<turn key>:<random>".
local function is_of_turn(id, t)
  return id:match('^%a+:([^:]+):') == t
end

-- Returns a session's `LOCK_CHANGES` from before its live turn, or none if the first release gave that turn the lock.
local function before_lock(s, live)
  return live and object(call('HGET', key('turn', live.key), 'found')) or fields(key('session', s), LOCK_CHANGES)
end

-- Returns a settled turn of this session, or nil. Only a turn that has had the lock has `first`.
local function retained_turn(s, t)
  local turn = fields(key('turn', t), { 'session', 'state', 'first', 'since', 'bygone', 'joined' })
  turn.key, turn.since = t, whole(turn.since) or 0
  return turn.session == s and turn.state == 'settled' and not (turn.bygone or turn.joined) and turn or nil
end

-- Returns the turn that left a session in format 1 as it is, if that is retained. An earlier one may outlast it.
local function last_retained_turn(s, live)
  local updated_at = whole(before_lock(s, live).updated_at_ms) or 0
  for _, t in ipairs(boundary('listing the turns of session ' .. s, call, 'ZRANGE', key('turns', s), 0, 99, 'REV') or {}) do
    local turn = retained_turn(s, t)
    if turn and turn.first and turn.since >= updated_at then
      return t
    end
  end
end

-- Format 1 does not note the last turn. Its closing has the same facts, but may be too large to read for them.
local function note_of_last_turn(t)
  local turn = fields(key('turn', t), { 'turn_id', 'since' })
  local closing = call('HSTRLEN', key('turn', t), 'closing') <= LONG_CLOSING and call('HGET', key('turn', t), 'closing')
  return cjson.encode({ turn_id = turn.turn_id, at_ms = whole(turn.since) }), closing or nil
end

local function settled_earlier(a, b)
  if a.since ~= b.since then
    return a.since < b.since
  end
  return (whole(a.first) or -1) < (whole(b.first) or -1)
end

-- Returns the turns that a session in format 1 still has, in the order of its history: one that was stopped while it
-- waited follows the one that it waited behind. The second list has those that come after the live turn.
local function retained_turns(s)
  local found, turns, skipped = {}, {}, {}
  for _, t in ipairs(boundary('listing the turns of session ' .. s, call, 'ZRANGE', key('turns', s), 0, -1) or {}) do
    found[#found + 1] = retained_turn(s, t)
  end
  table.sort(found, settled_earlier)
  for _, turn in ipairs(found) do
    table.insert(turn.first and turns or skipped, turn.key)
    while turn.first and skipped[1] do
      table.insert(turns, table.remove(skipped, 1))
    end
  end
  return turns, skipped
end

-- The session holds only its last entry, which holds the one before, so a fork needs a single hold for them all.
local function add_entry(s, t)
  local name, before = key('turn', t), call('LINDEX', key('history', s), -1) or nil
  local stored = fields(name, { 'prompt', 'closing' })
  local id = new_part(new_id('entry:' .. t), { before }, 'about', cjson.encode(fields(name, ABOUT)),
    'prompt', stored.prompt or '', 'closing', stored.closing or '')
  release_part(before)
  call('HDEL', name, 'prompt')
  return call('RPUSH', key('history', s), id)
end

local function stand_on(s, point)
  hold_part(point)
  release_part(call('HGET', key('session', s), 'point'))
  call('HSET', key('session', s), 'point', point)
end

-- Records the session as it is now, but for any `LOCK_CHANGES` in `earlier`. `t` is the turn that left it so, if listed.
local function add_point(s, position, t, earlier)
  local name = key('session', s)
  local session = fields(name, { 'native_id', 'borrowed_id', 'lender', 'snapshot', 'point', 'start_unknown' })
  local manifest, uses = whole_hash(key('manifest', s)), {}
  local before = session.point and fields(key('part', session.point), { 'snapshot' }).snapshot or ''
  for _, entry in pairs(manifest) do
    uses[#uses + 1] = part_of(entry)
  end
  for _, snapshot in ipairs({ session.snapshot or '', before }) do
    for _, blob in ipairs(blobs_of(snapshot)) do
      table.insert(uses, 'blob:' .. blob)
    end
  end
  local state = fields(name, STATE)
  for _, field in ipairs(earlier and next(earlier) and LOCK_CHANGES or {}) do
    state[field] = earlier[field]
  end
  state.status = state.status == 'error' and 'error' or 'done'
  state.native_id, state.owner = session.native_id or session.borrowed_id, session.lender or s
  local id = new_part(new_id('point:' .. (t or 'none')), uses, 'position', position, 'state', cjson.encode(state),
    'manifest', cjson.encode(manifest), 'snapshot', session.snapshot or '')
  set_field(key('part', id), 'before', not session.start_unknown and before or nil)
  call('HDEL', name, 'start_unknown')
  stand_on(s, id)
  if t then
    call('ZADD', key('points', s), position, id)
  else
    release_part(id)
  end
end

local function keep_last_points(s, count)
  for _, id in ipairs(call('ZRANGE', key('points', s), 0, -count - 1)) do
    call('ZREM', key('points', s), id)
    release_part(id)
  end
end

-- Returns the id of the point that turn `t` left, or without `t` the one that the session stands on. If there is none,
-- the second value says why.
local function find_point(s, t)
  if not t then
    local point = fields(key('session', s), { 'point' }).point
    return point, not point and 'no_turn_yet' or nil
  end
  local turn = load_joined(t)
  t = turn.key
  for _, id in ipairs(call('ZRANGE', key('points', s), 0, -1, 'REV')) do
    if is_of_turn(id, t) then
      return id
    end
  end
  if turn.session == s and turn.state then
    return nil, turn.state == 'settled' and 'not_kept' or 'not_settled'
  end
  for _, id in ipairs(call('LRANGE', key('history', s), 0, -1)) do
    if is_of_turn(id, t) then
      return nil, 'not_kept'
    end
  end
  return nil, 'unknown_turn'
end

-- Of a session in format 1 only the present state is kept. Returns why that is not what is asked for, if it is not.
local function why_not_present(s, t)
  local live = live_turn(s)
  if t and t ~= last_retained_turn(s, live) then
    return select(2, find_point(s, t))
  end
  return live and 'being_overwritten' or nil
end

-- Returns a point, or nil if it is damaged.
local function load_point(id)
  local stored = fields(key('part', id), { 'position', 'state', 'manifest', 'snapshot' })
  local point = { id = id, position = whole(stored.position), state = object(stored.state) }
  point.manifest, point.snapshot = object(stored.manifest), stored.snapshot ~= '' and stored.snapshot or nil
  point.has_files = (point.state.cwd or '') == ''
  return point.position and point.state.owner and stored.manifest and stored.snapshot and point or nil
end

-- Returns the reply for a session that is not there, or is archived, or else nil.
local function why_no_session(s)
  local session = fields(key('session', s), { 'life', 'expired_at' })
  return not session.life and { answer = 'unknown_session', expired_at = whole(session.expired_at) } or must_wake(s)
end

-- Gives the session the conversation, the files and the sticky fields of a point. A conversation whose native ids are
-- another session's is only borrowed: the next handler gives it ids of its own.
local function restore_point(s, point)
  local session, state = key('session', s), point.state
  drop_transcript(s)
  for name, entry in pairs(point.manifest) do
    hold_part(part_of(entry))
    call('HSET', key('manifest', s), name, entry)
  end
  set_snapshot(s, point.snapshot)
  for _, field in ipairs(STATE) do
    set_field(session, field, state[field])
  end
  if state.native_id and state.owner ~= s then
    call('HSET', session, 'borrowed_id', state.native_id, 'lender', state.owner, 'moved', 1)
  else
    set_field(session, 'native_id', state.native_id)
  end
  call('HSET', session, 'version', args.attempt_id, 'updated_at_ms', now)
  stand_on(s, point.id)
end

local function drop_history(s)
  drop_transcript(s)
  set_snapshot(s, nil)
  unpin_all(s)
  keep_last_points(s, 0)
  release_part(fields(key('session', s), { 'point' }).point)
  release_part(call('LINDEX', key('history', s), -1))
end

-- The hash of chunks becomes a part as it is, so this copies no bytes.
local function adopt_transcript(s)
  if call('EXISTS', key('transcript', s)) == 0 then
    return call('UNLINK', key('manifest', s))
  end
  local id, manifest = new_id('chunks'), whole_hash(key('manifest', s))
  call('HLEN', key('transcript', s)) -- A key of another type fails here, before it is moved.
  call('RENAME', key('transcript', s), key('part', id))
  call('PERSIST', key('part', id))
  new_part(id, {})
  for name, entry in pairs(manifest) do
    call('HSET', key('manifest', s), name, entry .. ':' .. id)
    hold_part(part_of(entry .. ':' .. id))
  end
  release_part(id)
end

-- The packs stay under the session's prefix, which goes, with any stray upload, when the last of them does.
local function adopt_packs(s, session)
  local prefix = s .. '/' .. session.life
  local id = new_part('prefix:' .. prefix, {})
  for _, name in ipairs(blobs_of(session.snapshot)) do
    if name:sub(1, #prefix + 1) == prefix .. '/' and not count_holder('blob:' .. name, 1) then
      new_part('blob:' .. name, { id })
    end
  end
  release_part(id)
end

-- Moves a session from format 1 to format 2. Its present state becomes its first point, unless `live` is half done.
local function upgrade(s, live)
  local name = key('session', s)
  local session = fields(name, { 'life', 'version', 'snapshot' })
  call('HSET', name, 'format', 2)
  call('PERSIST', name)
  call('PERSIST', key('manifest', s))
  boundary('upgrading the transcript of session ' .. s, adopt_transcript, s)
  if session.version and session.life then
    adopt_packs(s, session)
    call('HSET', name, 'start_unknown', 1)
  end
  compress_later(s)
  local last, position = last_retained_turn(s, live), nil
  if last then
    local note, closing = note_of_last_turn(last)
    call('HSET', name, 'last_turn', note)
    set_field(name, 'last_closing', closing)
  end
  local turns, skipped = retained_turns(s)
  for _, t in ipairs(turns) do
    local added = add_entry(s, t)
    position = t == last and added or position
  end
  for _, t in ipairs(skipped) do
    if live then
      call('RPUSH', key('skipped', s), t)
    else
      add_entry(s, t)
    end
  end
  local is_mid_turn = live and call('HEXISTS', key('turn', live.key), 'prompted') == 1
  if not is_mid_turn and (session.version or last) then
    add_point(s, position or call('LLEN', key('history', s)), last, before_lock(s, live))
  end
end

-- Returns the point for a fork or a rewind, or else nil and the reply that refuses it.
local function point_to_restore(s, t)
  local refusal = why_no_session(s)
  if refusal then
    return nil, refusal
  end
  if not has_history(s) then
    local why_not = why_not_present(s, t)
    if why_not then
      return nil, { answer = why_not }
    end
    upgrade(s)
  end
  local id, why_not = find_point(s, t)
  return id and load_point(id), { answer = why_not or 'damaged' }
end

local function older_handler_is_present()
  local handlers = redis.pcall('HVALS', key('handlers'))
  for _, stored in ipairs(handlers.err and {} or handlers) do
    if stored:find('"format":1[,}]') and presence(stored) then
      return true
    end
  end
  return false
end

-- A session stays in format 1 for as long as an older relay admits its turns or an older handler could run them.
local function upgrade_for(turn)
  if has_history(turn.session) then
    return
  end
  local asked = fields(key('turn', turn.key), { 'format', 'max_format' })
  if (whole(asked.format) or 1) >= 2 or ((whole(asked.max_format) or 1) >= 2 and not older_handler_is_present()) then
    upgrade(turn.session, turn)
  end
end

-- Lists a live turn that has settled, and after it those that were stopped while they waited behind it.
local function add_to_history(turn, summary)
  local s = turn.session
  local last_turn = {
    turn_id = call('HGET', key('turn', turn.key), 'turn_id') or nil, at_ms = now, stop_reason = summary.stop_reason,
    error_code = summary.error_code, error = summary.error,
  }
  call('HSET', key('session', s), 'last_turn', cjson.encode(last_turn))
  call('HDEL', key('session', s), 'last_closing')
  add_point(s, add_entry(s, turn.key), turn.key)
  keep_last_points(s, turn.keep_points)
  for _, t in ipairs(call('LRANGE', key('skipped', s), 0, -1)) do
    local skipped = load_turn(t)
    add_entry(s, t)
    keep_until(skipped.since + skipped.keep_turn, key('turn', t))
  end
  call('DEL', key('skipped', s))
  unpin_all(s)
end
