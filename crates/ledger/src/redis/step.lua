#!lua
-- Runs a batch of ledger steps. ../step.rs defines them, and ../local/ is the same rules in Rust.
--
-- KEYS     for each step: the key that remembers it, then the key of each operation
-- ARGV[1]  MessagePack: {constants, steps}; a step is {mode, {op...}}, and an op is {Kind = {field...}}
-- Returns  MessagePack: {now, {verdict...}}
--
-- Redis does not roll a failed script back, so strings are read once, changed in memory and written
-- at the end. Every write sets an expiry.

local request = cmsgpack.unpack(ARGV[1])
local now, deadline, STEP_MEMORY, KEEP, MAX_TOOLS, MAX_FACTS, LEASE, WAITER = unpack(request[1], 1, 8)
local steps = request[2]

local call, floor, ceil, max, min = redis.call, math.floor, math.ceil, math.max, math.min
local sub, find, rep, pack, read = string.sub, string.find, string.rep, struct.pack, struct.unpack
local DAY, MAX_AMOUNT, SLACK, SPARE, DIGEST = 86400000, 2 ^ 53 - 1, 1e-9, 4, 16

if not now then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

local held, lifetimes = {}, {}
do
  local wanted, count = {}, 0
  for _, key in ipairs(KEYS) do
    if held[key] == nil then
      held[key], count = false, count + 1
      wanted[count] = key
    end
  end
  for first = 1, count, 1000 do
    for index, value in ipairs(call('MGET', unpack(wanted, first, min(first + 999, count)))) do
      held[wanted[first + index - 1]] = value
    end
  end
end

local function put(key, value, lifetime)
  held[key], lifetimes[key] = value, lifetime
end

local check, commit, refund = {}, {}, {}

-- A counter is its total, then (time of latest charge, amount) for each bucket, oldest first.
-- It is kept for a day longer than its span needs, in case the span is edited to a longer one.

local function period_around(period, at)
  local day = floor(at / DAY)
  if period == 'Day' then return day * DAY, (day + 1) * DAY end
  -- Years that begin in March put the leap day last. 719468 days lie between 0000-03-01 and 1970.
  local of_era = (day + 719468) % 146097
  local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
  local of_year = of_era - (365 * year + floor(year / 4) - floor(year / 100))
  local month = floor((5 * of_year + 2) / 153)
  local first, following = floor((153 * month + 2) / 5), floor((153 * month + 155) / 5)
  if month == 11 then
    year = year + 1
    following = (year % 4 == 0 and (year % 100 ~= 0 or year == 400)) and 366 or 365
  end
  return (day - of_year + first) * DAY, (day - of_year + following) * DAY
end

local function counted_until(span, at)
  if type(span) == 'number' then return at + span + 1 end
  return (select(2, period_around(span, at)))
end

local function bucket_width(span)
  return type(span) == 'number' and max(ceil(span / 60), 1) or DAY
end

-- Returns the counter, what still counts of its total, and where its first live bucket is.
local function live_counter(key, span)
  local counter = held[key]
  if not counter then return '', 0, 1 end
  local oldest = type(span) == 'number' and now - span or period_around(span, now)
  local used, first = read('<d', counter)
  while first < #counter do
    local at, amount, following = read('<dd', counter, first)
    if at >= oldest then break end
    used, first = used - amount, following
  end
  return counter, used, first
end

local function counter_lifetime(span, counter)
  return counted_until(span, (read('<d', counter, #counter - 15))) + KEEP - now
end

function check.Count(key, op)
  if op[4] then return end
  local span, room = op[1], op[2] - op[3]
  if room < 0 then return 'TooLarge' end
  local counter, used, position = live_counter(key, span)
  if used <= room then return end
  local at, amount
  repeat
    at, amount, position = read('<dd', counter, position)
    used = used - amount
  until used <= room
  put(key, counter, counter_lifetime(span, counter))
  return { Wait = max(counted_until(span, at) - now, 0) }
end

function commit.Count(key, op)
  local span = op[1]
  local counter, used, first = live_counter(key, span)
  local amount = min(op[3], MAX_AMOUNT - used)
  local at, in_bucket, last = now, amount, #counter
  if first < last then
    local width = bucket_width(span)
    local latest, before = read('<dd', counter, last - 15)
    if floor(latest / width) >= floor(now / width) then
      at, in_bucket, last = max(now, latest), before + amount, last - 16
    end
  end
  counter = pack('<dc0dd', used + amount, sub(counter, first, last), at, in_bucket)
  put(key, counter, counter_lifetime(span, counter))
  return used + amount
end

function refund.Count(key, op, _, charged_at)
  local counter, width = held[key] or '', bucket_width(op[1])
  for position = 9, #counter, 16 do
    local at, amount = read('<dd', counter, position)
    if floor(at / width) == floor(charged_at / width) then
      local back = min(op[3], amount)
      local before, after = sub(counter, 9, position - 1), sub(counter, position + 16)
      local lifetime = counter_lifetime(op[1], counter)
      return put(key, pack('<dc0ddc0', read('<d', counter) - back, before, at, amount - back, after), lifetime)
    end
  end
end

-- A token bucket is the tokens missing from it, and when that was so.

local function missing_tokens(key, per_ms)
  if not held[key] then return 0, now end
  local missing, at = read('<dd', held[key])
  return max(missing - max(now - at, 0) * per_ms, 0), max(now, at)
end

local function put_bucket(key, missing, at, per_ms)
  put(key, pack('<dd', missing, at), at - now + ceil(missing / per_ms) + 1)
end

function check.Rate(key, op)
  if op[3] then return end
  if op[2] == 0 then return 'TooLarge' end
  local short = missing_tokens(key, op[1]) + 1 - op[2] - SLACK
  if short > 0 then return { Wait = ceil(short / op[1]) } end
end

function commit.Rate(key, op)
  local missing, at = missing_tokens(key, op[1])
  if missing + 1 - op[2] - SLACK > 0 then return 1 end
  put_bucket(key, missing + 1, at, op[1])
  return 0
end

function refund.Rate(key, op, reading, charged_at)
  if reading ~= 0 or not held[key] then return end
  local missing, at = missing_tokens(key, op[1])
  local owed = max(1 - max(now - charged_at, 0) * op[1], 0)
  put_bucket(key, max(missing - owed, 0), at, op[1])
end

-- A conversation is one MessagePack array with these fields. LATEST_CALLS and LATEST_TOOLS are
-- digests end to end; TOOLS is (digest, calls, failures, refused until) for each tool. Its facts are
-- a sorted set under its own key plus ':f', in the same slot.

local LAST_CALL, STOPPED_AT, FACTS, CALLS, REFUSALS, LATEST_CALLS, LATEST_TOOLS, TOOLS = 1, 2, 3, 4, 5, 6, 7, 8
local TOOL_USE = DIGEST + 24
local conversations = {}

local function with_fresh_caps(it)
  return { it[LAST_CALL], it[STOPPED_AT], it[FACTS], 0, 0, '', '', '' }
end

local function conversation(key, idle)
  local it = conversations[key]
  if not it then
    it = held[key] and cmsgpack.unpack(held[key])
    if not it or now >= it[LAST_CALL] + KEEP then it = with_fresh_caps({ now, false, 0 }) end
    conversations[key] = it
  end
  if idle and now >= it[LAST_CALL] + idle then return with_fresh_caps(it) end
  return it
end

local function put_conversation(key, it)
  local lifetime = it[LAST_CALL] + KEEP - now
  conversations[key] = it
  put(key, cmsgpack.pack(it), lifetime)
  if it[FACTS] > 0 then call('PEXPIRE', key .. ':f', lifetime) end
end

-- Returns where the tool's entry is, or nil, then its calls, failures and refused-until.
local function tool_use(it, tool)
  local position = find(it[TOOLS], tool, 1, true)
  if not position then return nil, 0, 0, 0 end
  return position, read('<ddd', it[TOOLS], position + DIGEST)
end

local function put_tool_use(it, position, tool, calls, failures, refused_until)
  local tools = it[TOOLS]
  position = position or #tools + 1
  it[TOOLS] = sub(tools, 1, position - 1) .. pack('<c0ddd', tool, calls, failures, refused_until) .. sub(tools, position + TOOL_USE)
end

local function check_loops(latest, digest, repeats, cycles)
  if not find(latest, digest, -4 * DIGEST, true) then return end
  local calls = latest .. digest
  -- Whether the last call begins another lap after `laps` whole ones of `period` calls.
  local function goes_round(period, laps)
    local length, shift = (period * laps + 1) * DIGEST, period * DIGEST
    return #calls >= length and sub(calls, -length, -shift - 1) == sub(calls, shift - length)
  end
  if goes_round(1, repeats) then return 'Repeats' end
  for period = 2, 4 do
    if goes_round(period, cycles) and sub(calls, -period * DIGEST) ~= rep(digest, period) then return 'Cycles' end
  end
end

function check.Turn(key, op)
  local it = conversation(key, op[3])
  local position, calls, _, refused_until = tool_use(it, op[1])
  if it[STOPPED_AT] then return 'Stopped' end
  if op[4] and it[CALLS] >= op[4] then return 'Calls' end
  if now < refused_until then return { Failing = refused_until - now } end
  if op[5] and calls >= op[5] or not position and #it[TOOLS] >= MAX_TOOLS * TOOL_USE then return 'ToolCalls' end
  for index, fact in ipairs(op[10]) do
    if it[FACTS] == 0 or not call('ZSCORE', key .. ':f', fact) then return { Missing = index - 1 } end
  end
  for index, run in ipairs(op[9]) do
    if sub(it[LATEST_TOOLS], -#run * DIGEST) == table.concat(run) then return { Sequence = index - 1 } end
  end
  if op[11] and it[FACTS] > 0 and call('ZSCORE', key .. ':f', op[11]) then return 'Unknown' end
  if op[2] then return check_loops(it[LATEST_CALLS], op[2], op[6], op[7]) end
end

local function remember(latest, digest, needed)
  return sub(latest, -(needed + SPARE - 1) * DIGEST) .. digest
end

function commit.Turn(key, op)
  local it = conversation(key, op[3])
  local position, calls, failures, refused_until = tool_use(it, op[1])
  it[LAST_CALL], it[CALLS] = max(now, it[LAST_CALL]), it[CALLS] + 1
  if op[2] then it[LATEST_CALLS] = remember(it[LATEST_CALLS], op[2], max(op[6], 4 * op[7])) end
  if op[8] > 0 then it[LATEST_TOOLS] = remember(it[LATEST_TOOLS], op[1], op[8]) end
  put_tool_use(it, position, op[1], calls + 1, failures, refused_until)
  put_conversation(key, it)
  return failures
end

local function forget(latest, digest)
  for position = #latest - DIGEST + 1, 1, -DIGEST do
    if sub(latest, position, position + DIGEST - 1) == digest then
      return sub(latest, 1, position - 1) .. sub(latest, position + DIGEST)
    end
  end
  return latest
end

function refund.Turn(key, op)
  local it = conversation(key)
  local position, calls, failures, refused_until = tool_use(it, op[1])
  it[CALLS] = max(it[CALLS] - 1, 0)
  if position then put_tool_use(it, position, op[1], max(calls - 1, 0), failures, refused_until) end
  if op[2] then it[LATEST_CALLS] = forget(it[LATEST_CALLS], op[2]) end
  if op[8] > 0 then it[LATEST_TOOLS] = forget(it[LATEST_TOOLS], op[1]) end
  put_conversation(key, it)
end

function commit.Refusal(key, op)
  local it, standing = conversation(key, op[1]), 0
  it[LAST_CALL], it[REFUSALS] = max(now, it[LAST_CALL]), it[REFUSALS] + 1
  if it[STOPPED_AT] then
    standing = 2
  elseif op[3] or op[2] and it[REFUSALS] > op[2] then
    it[STOPPED_AT], standing = now, 1
  end
  put_conversation(key, it)
  return standing
end

function commit.Success(key, op)
  local it, facts = conversation(key), key .. ':f'
  local position, calls, _, refused_until = tool_use(it, op[1])
  if position then put_tool_use(it, position, op[1], calls, 0, refused_until) end
  for _, fact in ipairs(op[2]) do
    if it[FACTS] == 0 then call('DEL', facts) end
    it[FACTS] = it[FACTS] + 1
    call('ZADD', facts, it[FACTS], fact)
  end
  if it[FACTS] > MAX_FACTS then call('ZREMRANGEBYRANK', facts, 0, -MAX_FACTS - 1) end
  put_conversation(key, it)
  return 0
end

function commit.Failure(key, op)
  local it = conversation(key)
  local position, calls, failures, refused_until = tool_use(it, op[1])
  if position then
    failures = failures + 1
    if failures >= op[2] then failures, refused_until = 0, now + op[3] end
    put_tool_use(it, position, op[1], calls, failures, refused_until)
    put_conversation(key, it)
  end
  return 0
end

function commit.Resume(key, op)
  local it = conversation(key)
  if not it[STOPPED_AT] or it[STOPPED_AT] < op[1] then return 0 end
  it[STOPPED_AT] = false
  put_conversation(key, with_fresh_caps(it))
  return 1
end

function commit.Enrol(key, op)
  call('ZADD', key, now, op[1])
  call('ZREMRANGEBYSCORE', key, '-inf', now - KEEP)
  call('PEXPIRE', key, KEEP)
  return 0
end

-- An idempotency key is one MessagePack array with these fields. Its result lies under the key plus ':r'.

local OWNER, REQUEST, RUNNING_UNTIL, EXPIRES, WAS_UNKNOWN, IS_DONE = 1, 2, 3, 4, 5, 6

local function claim(key)
  local it = held[key] and cmsgpack.unpack(held[key])
  return it and now < it[EXPIRES] and it or false
end

function check.Claim(key, op)
  local it = claim(key)
  if not it then return end
  if it[REQUEST] ~= op[2] then return 'Conflict' end
  if it[IS_DONE] then return 'Done' end
  if now < it[RUNNING_UNTIL] then return 'Running' end
  if not op[5] then return 'Unknown' end
end

function commit.Claim(key, op)
  local lifetime = op[3] + op[4]
  put(key, cmsgpack.pack({ op[1], op[2], now + op[3], now + lifetime, claim(key) ~= false, false }), lifetime)
  return 0
end

function commit.Conclude(key, op)
  local it, keep, ending = claim(key), op[2], op[3]
  if not it or it[OWNER] ~= op[1] or it[IS_DONE] then return 0 end
  it[RUNNING_UNTIL], it[EXPIRES] = 0, now + keep
  if type(ending) == 'string' then
    if ending == 'Released' and not it[WAS_UNKNOWN] then it[EXPIRES] = 0 end
  elseif ending.Done then
    it[IS_DONE] = true
    put(key .. ':r', ending.Done, keep + STEP_MEMORY)
  else
    it[RUNNING_UNTIL], it[EXPIRES] = now + ending.Running, now + ending.Running + keep
  end
  put(key, cmsgpack.pack(it), it[EXPIRES] - now)
  return 0
end

function refund.Claim(key, op)
  commit.Conclude(key, { op[1], op[4], 'Released' })
end

-- Slots lie under their key plus ':h' (holders, by the end of their lease), ':q' (waiters, by rank) and
-- ':w' (when each waiter lapses, and how many each user has). A holder ends in its node and its user.

local BAND = 2 ^ 40

local function whole(number)
  return string.format('%d', number)
end

local function tell(sign, holder)
  redis.pcall('PUBLISH', 'pg1:inbox:' .. sub(holder, -2 * DIGEST, -DIGEST - 1), sign .. holder)
end

local function hold(key, holder, lease)
  call('ZADD', key .. ':h', whole(now + lease), holder)
  if call('PTTL', key .. ':h') < lease then call('PEXPIRE', key .. ':h', whole(lease + STEP_MEMORY)) end
end

local function unqueue(key, holder)
  if call('ZREM', key .. ':q', holder) == 0 then return 0 end
  local waiters, user = key .. ':w', sub(holder, -DIGEST)
  local lapses = call('HGET', waiters, holder)
  call('HDEL', waiters, holder)
  if call('HINCRBY', waiters, user, -1) <= 0 then call('HDEL', waiters, user) end
  return tonumber(lapses) or 0
end

-- Returns how many slots are still free.
local function hand_on(key, slots)
  call('ZREMRANGEBYSCORE', key .. ':h', '-inf', whole(now))
  local free = slots - call('ZCARD', key .. ':h')
  while free > 0 do
    local first = call('ZRANGE', key .. ':q', 0, 0)[1]
    if not first then break end
    if now < unqueue(key, first) then
      hold(key, first, WAITER)
      tell('+', first)
      free = free - 1
    end
  end
  return free
end

function commit.Enter(key, op)
  local holder, queue, waiters = op[1], key .. ':q', key .. ':w'
  if hand_on(key, op[2]) > 0 or call('ZSCORE', key .. ':h', holder) then
    hold(key, holder, LEASE)
    return 0
  end
  if not call('ZSCORE', queue, holder) then
    local band, user = 0 - op[4] * BAND, sub(holder, -DIGEST)
    local first = call('ZRANGEBYSCORE', queue, whole(band), whole(band + BAND - 1), 'WITHSCORES', 'LIMIT', 0, 1)
    local rank = (first[2] or band) + (call('HGET', waiters, user) or 1)
    if call('ZCARD', queue) >= op[3] then
      local last = call('ZRANGE', queue, -1, -1, 'WITHSCORES')
      if not last[1] or tonumber(last[2]) <= rank + 1 then return 2 end
      unqueue(key, last[1])
      tell('-', last[1])
    end
    call('ZADD', queue, whole(rank), holder)
    call('HINCRBY', waiters, user, 1)
  end
  call('HSET', waiters, holder, whole(now + WAITER))
  call('PEXPIRE', queue, STEP_MEMORY)
  call('PEXPIRE', waiters, STEP_MEMORY)
  return 1
end

function commit.Hold(key, op)
  hold(key, op[1], op[2])
  return 0
end

function commit.Leave(key, op)
  if call('ZREM', key .. ':h', op[1]) == 0 then unqueue(key, op[1]) end
  hand_on(key, op[2])
  return 0
end

-- A step is remembered as its time and its readings. A tombstone has no readings.

local function run(mode, ops, base)
  local step_key = KEYS[base]
  local charged_at, readings
  if held[step_key] then charged_at, readings = cmsgpack.unpack(held[step_key]) end

  if mode == 'Undo' then
    for index, reading in ipairs(readings or {}) do
      local kind, op = next(ops[index])
      if refund[kind] then refund[kind](KEYS[base + index], op, reading, charged_at) end
    end
    put(step_key, cmsgpack.pack(now), STEP_MEMORY)
    return { Applied = {} }
  end
  if readings then return { Applied = readings } end
  if charged_at or deadline and now > deadline then return 'Void' end

  for index = 1, #ops do
    local kind, op = next(ops[index])
    local reason = check[kind] and check[kind](KEYS[base + index], op)
    if reason then return { Refused = { index - 1, reason } } end
  end
  readings = {}
  if mode == 'Apply' then
    for index = 1, #ops do
      local kind, op = next(ops[index])
      readings[index] = commit[kind](KEYS[base + index], op)
    end
    put(step_key, cmsgpack.pack(now, readings), STEP_MEMORY)
  end
  return { Applied = readings }
end

local verdicts, base = {}, 1
for index, step in ipairs(steps) do
  verdicts[index] = run(step[1], step[2], base)
  base = base + 1 + #step[2]
end
for key, lifetime in pairs(lifetimes) do
  call('SET', key, held[key], 'PX', string.format('%d', max(lifetime, 1)))
end
return cmsgpack.pack({ now, verdicts })
