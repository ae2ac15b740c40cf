-- The journal's atomic operations.
--
-- KEYS: the fixed keys that are named below, then the entry of each search that the operation touches.
-- ARGV: operation, format version, capacity in bytes, TTL in ms, then the operation's own arguments.
-- Reply: {stored format version, whether the operation ran, pool, ids...}. The ids are searches that the caller must
-- `remove` from the pool to bring it within its capacity. A write waits until there are none, so that a full Redis
-- can recover, and no call blocks Redis for long.
--
-- An entry is one hash, named by the digest of its search id, with the fields
--   r                       the served record that arrived first
--   i                       its item ids, each between two \255 (a byte that UTF-8 never has)
--   m                       "<page offset>:<content checksum>:<member of the user index>" (format 2)
--   p<page offset>          the served record of another page (format 2)
--   j                       the item ids of all those pages, and j0 those of a first page among them (format 2)
--   o<type>\255<item>\255   an outcome; its value is the amount (format 2), or empty
--   s<impressions>          one message of impressions, with an empty value
-- An entry is in the pool `waiting` until its attribution window has ended, then in `mature`. Each pool has an index
-- by time, an index by sampling hash, and the size of each entry. A full pool drops its highest sampling hashes.
-- Key and field names are those of format 1: `mature` is finalized, `draw` the sampling hash, `share` the sample rate.

local STATE, USER_INDEX, LIFT, FORGOTTEN_USERS = KEYS[1], KEYS[8], KEYS[9], KEYS[10]
local POOLS = {
  waiting = { by_time = KEYS[2], by_hash = KEYS[3], sizes = KEYS[4] },
  mature = { by_time = KEYS[5], by_hash = KEYS[6], sizes = KEYS[7] },
}
local FIRST_ENTRY_KEY, FIRST_ARGUMENT = 11, 5
local operation, format_version, capacity, ttl = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]

local FINALIZED_FRACTION = 0.75
local MAX_REMOVALS = 250
local EARLY_OUTCOME_SECONDS = 3600
-- What Redis allocates besides the bytes themselves, rounded up.
local ENTRY_OVERHEAD, FIELD_OVERHEAD, INDEX_MEMBER_OVERHEAD = 640, 48, 128
local RECENT_COUNT_LIMIT, RECENT_HALF_LIFE, EVICTION_LIMIT_SECONDS = 20000, 3600, 86400
local RECENT_COUNTERS = { 'stored', 'stale', 'reused', 'joined', 'unknown_item', 'unmatched', 'invalid' }

local call = redis.call
local increments = {}

local function get_number(name, default) return tonumber(call('HGET', STATE, name)) or default end
local function increment(name, amount) increments[name] = (increments[name] or 0) + amount end
local function get_pool_bytes(pool) return get_number(pool, 0) + (increments[pool] or 0) end
local function get_id(entry) return entry:sub(-24) end
local function get_sampling_hash(id) return tonumber(id:sub(1, 8), 16) / 2 ^ 32 end

if get_number('format', format_version) > format_version then return { get_number('format'), 0 } end
local sample_rate = get_number('share', 1)
local server_time = tonumber(call('TIME')[1])
if server_time < get_number('evicted_at', 0) + EVICTION_LIMIT_SECONDS then
  capacity = math.min(capacity, get_number('eviction_limit', capacity))
end

-- Redis's allocator has four size classes in each doubling.
local function get_allocated_size(size)
  local _, exponent = math.frexp(size)
  local unit = math.max(16, 2 ^ (exponent - 3))
  return math.ceil(size / unit) * unit
end

local function get_pool_capacity(pool)
  local available = math.max(capacity - get_number('totals', 0), capacity / 2)
  local finalized_capacity = available * FINALIZED_FRACTION
  if pool == 'mature' then return finalized_capacity end
  return available - math.min(get_pool_bytes('mature'), finalized_capacity)
end

local function get_pool(id) return call('HEXISTS', POOLS.mature.sizes, id) == 1 and 'mature' or 'waiting' end
local function get_entry_size(pool, id) return tonumber(call('HGET', POOLS[pool].sizes, id)) or 0 end

local function add_size(pool, id, size)
  call('HINCRBY', POOLS[pool].sizes, id, size)
  increment(pool, size)
end

local function add_to_pool(pool, id, time)
  call('ZADD', POOLS[pool].by_time, time, id)
  call('ZADD', POOLS[pool].by_hash, get_sampling_hash(id), id)
end

local function remove_from_pool(pool, id)
  local size = get_entry_size(pool, id)
  call('HDEL', POOLS[pool].sizes, id)
  call('ZREM', POOLS[pool].by_time, id)
  call('ZREM', POOLS[pool].by_hash, id)
  increment(pool, -size)
  return size
end

local function list_outcome_fields(entry)
  local fields = {}
  for _, field in ipairs(call('HKEYS', entry)) do
    if field:sub(1, 1) == 'o' then fields[#fields + 1] = field end
  end
  return fields
end

-- Return the page offset, content checksum and user index member of an entry's first record.
local function get_metadata(entry) return (call('HGET', entry, 'm') or '0::'):match('^(%d+):(%x*):(.*)$') end

-- Delete an entry. Outcomes whose search never arrived are counted as `result`.
local function delete_entry(entry, result)
  if call('HEXISTS', entry, 'r') == 0 then increment(result, #list_outcome_fields(entry)) end
  local _, _, user_member = get_metadata(entry)
  if user_member ~= '' then call('ZREM', USER_INDEX, user_member) end
  call('DEL', entry)
end

-- Set a field unless it is set, and return the bytes that it takes.
local function set_field(entry, field, value)
  if call('HSETNX', entry, field, value) == 0 then return 0 end
  return get_allocated_size(#field + #value + 16) + FIELD_OVERHEAD
end

-- Account for `size` more bytes of an entry. A new entry joins `waiting` at `time`.
local function grow_entry(entry, existed, time, size)
  local id = get_id(entry)
  if existed then return add_size(get_pool(id), id, size) end
  call('PEXPIRE', entry, ttl)
  if get_pool(id) == 'mature' then remove_from_pool('mature', id) end -- Redis had evicted its predecessor
  add_to_pool('waiting', id, time)
  add_size('waiting', id, size + ENTRY_OVERHEAD)
end

-- Whether `size` more bytes would take an entry past `factor` times its allowance for later events.
local function is_oversized(entry, size, factor)
  local id = get_id(entry)
  local excess = get_entry_size(get_pool(id), id) + size - factor * math.min(math.max(capacity / 32, 2 ^ 15), 2 ^ 20)
  return excess > 0 and excess > 2 * call('HSTRLEN', entry, 'r') + 3 * call('HSTRLEN', entry, 'i')
end

-- Whether an entry that was indexed at `time` is missing before its TTL can have ended.
local function is_evicted(entry, time)
  return call('EXISTS', entry) == 0 and tonumber(time) - EARLY_OUTCOME_SECONDS + ttl / 1000 > server_time
end

local function count_join(item_ids, outcome_field)
  local item_id = outcome_field:sub((outcome_field:find('\255', 1, true)))
  increment(item_ids:find(item_id, 1, true) and 'joined' or 'unknown_item', 1)
end

-- Return a pool that exceeds its capacity, and the ids with its highest sampling hashes.
local function select_removals()
  for _, pool in ipairs({ 'mature', 'waiting' }) do
    local excess = get_pool_bytes(pool) - get_pool_capacity(pool)
    if excess > 0 then
      local candidates, removals = call('ZRANGE', POOLS[pool].by_hash, -MAX_REMOVALS, -1), {}
      for index = #candidates, 1, -1 do
        if excess <= 0 then break end
        removals[#removals + 1] = candidates[index]
        excess = excess - get_entry_size(pool, candidates[index])
      end
      if #removals > 0 then return pool, removals end
      increment(pool, -get_pool_bytes(pool)) -- Redis has evicted the index
    end
  end
end

local function halve_recent_counts()
  for _, name in ipairs(RECENT_COUNTERS) do
    call('HSET', STATE, 'recent:' .. name, math.floor(get_number('recent:' .. name, 0) / 2))
  end
  call('HSET', STATE, 'halved_at', server_time)
end

local operations = {}

local function add_first_record(entry, existed, time, item_ids, record, metadata, user_member)
  local size = set_field(entry, 'r', record) + set_field(entry, 'i', item_ids) + set_field(entry, 'm', metadata)
  if user_member ~= '' then
    call('ZADD', USER_INDEX, 0, user_member)
    size = size + #user_member + INDEX_MEMBER_OVERHEAD
  end
  grow_entry(entry, existed, time, size)
  if existed then
    add_to_pool('waiting', get_id(entry), time)
    for _, field in ipairs(list_outcome_fields(entry)) do count_join(item_ids, field) end
  end
end

local function add_page(entry, page_offset, item_ids, record)
  if call('HEXISTS', entry, 'p' .. page_offset) == 1 then return end
  if is_oversized(entry, #record + #item_ids, 1) then return increment('oversized_pages', 1) end
  call('HSET', entry, 'j', (call('HGET', entry, 'j') or '') .. item_ids)
  local size = set_field(entry, 'p' .. page_offset, record) + #item_ids + FIELD_OVERHEAD
  grow_entry(entry, true, nil, size + (page_offset == '0' and set_field(entry, 'j0', item_ids) or 0))
end

-- For each entry: time of receipt, item ids, record, page offset, checksum, user hash, user index member, is stale.
function operations.add_searches()
  local raised_at, previous_rate = get_number('raised', 0), get_number('former', 1)
  local has_forgotten_users = call('EXISTS', FORGOTTEN_USERS) == 1
  for key_index = FIRST_ENTRY_KEY, #KEYS do
    local entry, first = KEYS[key_index], FIRST_ARGUMENT + 8 * (key_index - FIRST_ENTRY_KEY)
    local time, item_ids, record, page_offset, checksum, user_hash, user_member, stale = unpack(ARGV, first, first + 7)
    local rate = tonumber(time) < raised_at and math.min(previous_rate, sample_rate) or sample_rate
    local forgotten_at = has_forgotten_users and tonumber(call('HGET', FORGOTTEN_USERS, user_hash))
    if get_sampling_hash(get_id(entry)) < rate and not (forgotten_at and tonumber(time) <= forgotten_at) then
      local existed = call('EXISTS', entry) == 1
      if not existed or call('HEXISTS', entry, 'r') == 0 then
        local metadata = page_offset .. ':' .. checksum .. ':' .. user_member
        add_first_record(entry, existed, time, item_ids, record, metadata, user_member)
        increment('stored', 1)
        increment('stale', tonumber(stale))
      else
        local first_offset, first_checksum = get_metadata(entry)
        if page_offset ~= first_offset then
          add_page(entry, page_offset, item_ids, record)
        elseif first_checksum ~= '' and checksum ~= first_checksum then
          increment('reused', 1)
        end
      end
    end
  end
end

-- The time until which an event waits for its search, then for each entry: field, value.
function operations.add_events()
  for key_index = FIRST_ENTRY_KEY, #KEYS do
    local entry, first = KEYS[key_index], FIRST_ARGUMENT + 1 + 2 * (key_index - FIRST_ENTRY_KEY)
    local field, value = ARGV[first], ARGV[first + 1]
    local is_outcome, existed = field:sub(1, 1) == 'o', call('EXISTS', entry) == 1
    local stored_value = existed and call('HGET', entry, field)
    local result
    if not existed and get_sampling_hash(get_id(entry)) >= sample_rate then
      result = 'unsampled'
    elseif stored_value then
      result = 'duplicate'
      local is_larger = value ~= '' and tonumber(value) > (tonumber(stored_value) or -math.huge)
      if is_larger then call('HSET', entry, field, value) end
    elseif is_oversized(entry, #field, is_outcome and 2 or 1) then
      result = 'oversized'
      if not is_outcome then increment('oversized_pages', 1) end
    else
      grow_entry(entry, existed, ARGV[FIRST_ARGUMENT], set_field(entry, field, value))
      local item_ids = existed and is_outcome and call('HMGET', entry, 'i', 'j')
      if item_ids and item_ids[1] then count_join(item_ids[1] .. (item_ids[2] or ''), field) end
    end
    if result and is_outcome then increment(result, 1) end
  end
end

-- (counter, amount)...
function operations.add_counts()
  for index = FIRST_ARGUMENT, #ARGV, 2 do increment(ARGV[index], tonumber(ARGV[index + 1])) end
end

-- Sequence number, bytes of all lift records, then (lift field, its value or '' to delete it)...
-- Returns false if another worker has finalized that batch.
function operations.finalize()
  if get_number('turn', 0) ~= tonumber(ARGV[FIRST_ARGUMENT]) then return false end
  call('HSET', STATE, 'totals', ARGV[FIRST_ARGUMENT + 1])
  increment('turn', 1)
  for index = FIRST_ARGUMENT + 2, #ARGV, 2 do
    local field, value = ARGV[index], ARGV[index + 1]
    if value == '' then call('HDEL', LIFT, field) else call('HSET', LIFT, field, value) end
  end
  for key_index = FIRST_ENTRY_KEY, #KEYS do
    local entry, id = KEYS[key_index], get_id(KEYS[key_index])
    local time = call('ZSCORE', POOLS.waiting.by_time, id)
    local size = remove_from_pool('waiting', id)
    if time and call('HEXISTS', entry, 'r') == 1 then
      add_to_pool('mature', id, time)
      add_size('mature', id, size)
    elseif time then
      if is_evicted(entry, time) then increment('evicted', 1) end
      delete_entry(entry, 'unmatched')
    end
  end
end

-- The pool of the entries, or 'any'; then the cause: 'trimmed', 'expired', 'forgotten' or 'evicted'.
function operations.remove()
  local expected_pool, cause = ARGV[FIRST_ARGUMENT], ARGV[FIRST_ARGUMENT + 1]
  for key_index = FIRST_ENTRY_KEY, #KEYS do
    local entry, id = KEYS[key_index], get_id(KEYS[key_index])
    local pool = expected_pool == 'any' and get_pool(id) or expected_pool
    local time = call('ZSCORE', POOLS[pool].by_time, id)
    local is_removed = time or call('ZSCORE', POOLS[pool].by_hash, id) or cause == 'forgotten'
    if cause == 'evicted' then is_removed = time and is_evicted(entry, time) end
    if is_removed then
      remove_from_pool(pool, id)
      delete_entry(entry, 'unsampled')
      if cause == 'evicted' then increment('evicted', 1) end
      -- Refuse this sampling hash from now on: a search must not return without its outcomes.
      if cause == 'trimmed' and pool == 'waiting' then sample_rate = math.min(sample_rate, get_sampling_hash(id)) end
    end
  end
end

-- Redis has evicted entries: for a day, stay below the size that it kept.
function operations.limit_capacity()
  local limit = math.floor(0.8 * (get_pool_bytes('waiting') + get_pool_bytes('mature')))
  call('HSET', STATE, 'evicted_at', server_time, 'eviction_limit', math.max(limit, math.min(capacity, 2 ^ 20)))
end

-- The current time, the attribution window, the configured capacity, then for each partition: name, watermark or 0.
function operations.advance_watermark()
  local now, window, watermark = tonumber(ARGV[FIRST_ARGUMENT]), tonumber(ARGV[FIRST_ARGUMENT + 1]), math.huge
  for index = FIRST_ARGUMENT + 3, #ARGV, 2 do
    local partition_watermark = math.max(get_number('read:' .. ARGV[index], 0), tonumber(ARGV[index + 1]))
    call('HSET', STATE, 'read:' .. ARGV[index], partition_watermark)
    watermark = math.min(watermark, partition_watermark)
  end
  call('HSET', STATE, 'read_until', watermark, 'attribution_window', window, 'configured_cap', ARGV[FIRST_ARGUMENT + 2])
  -- A whole attribution window at one sample rate shows how much more would fit.
  local utilization = get_pool_bytes('waiting') / get_pool_capacity('waiting')
  if sample_rate < 1 and utilization < 0.8 and watermark > get_number('raised', 0) + window then
    call('HSET', STATE, 'raised', now, 'former', sample_rate)
    sample_rate = math.min(1, math.max(sample_rate, 2 ^ -32) * 0.9 / math.max(utilization, 0.001))
  end
  if server_time > get_number('halved_at', 0) + RECENT_HALF_LIFE then halve_recent_counts() end
end

local function build_reply(has_run)
  local pool, removals = select_removals()
  return { format_version, has_run and 1 or 0, pool, unpack(removals or {}) }
end

if operation == 'add_searches' or operation == 'add_events' or operation == 'advance_watermark' then
  local reply = build_reply(false)
  if reply[3] then return reply end
end
local reply = build_reply(operations[operation]() ~= false)

call('HSET', STATE, 'format', format_version, 'share', sample_rate, 'cap', capacity)
for name, amount in pairs(increments) do
  if amount ~= 0 then call('HINCRBY', STATE, name, amount) end
end
local largest_recent_count = 0
for _, name in ipairs(RECENT_COUNTERS) do
  if (increments[name] or 0) > 0 then
    largest_recent_count = math.max(largest_recent_count, call('HINCRBY', STATE, 'recent:' .. name, increments[name]))
  end
end
if largest_recent_count > RECENT_COUNT_LIMIT then halve_recent_counts() end
for key_index = 1, FIRST_ENTRY_KEY - 1 do
  if KEYS[key_index] ~= FORGOTTEN_USERS then call('PEXPIRE', KEYS[key_index], ttl) end
end
return reply
