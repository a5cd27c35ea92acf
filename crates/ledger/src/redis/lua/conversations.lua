-- A conversation is one MessagePack array with these fields. LATEST_CALLS and LATEST_TOOLS are
-- digests end to end; TOOLS is (digest, calls, failures, refused until) for each tool. Its facts are
-- a sorted set under its own key plus ':f', in the same slot.

-- WORDS_AT is when the lifetime of its words was last renewed, if it has any.
local LAST_CALL, STOPPED_AT, FACTS, CALLS, REFUSALS, LATEST_CALLS, LATEST_TOOLS, TOOLS = 1, 2, 3, 4, 5, 6, 7, 8
local TAINTING, SENSITIVE, MARKS, LEARNT_AT, WORDS_AT = 9, 10, 11, 12, 13
local TOOL_USE, RENEW_WORDS = DIGEST + 24, 3600000
local conversations = {}

local function with_fresh_caps(it)
  return { it[LAST_CALL], it[STOPPED_AT], it[FACTS], 0, 0, '', '', '', unpack(it, TAINTING, WORDS_AT) }
end

local function conversation(key, idle)
  local it = conversations[key]
  if not it then
    it = held[key] and cmsgpack.unpack(held[key])
    if not it or now >= max(it[LAST_CALL], it[LEARNT_AT]) + KEEP then
      it = { now, false, 0, 0, 0, '', '', '', 0, 0, 0, 0, false }
    end
    conversations[key] = it
  end
  if idle and now >= it[LAST_CALL] + idle then return with_fresh_caps(it) end
  return it
end

local function put_conversation(key, it, has_new_words)
  local lifetime = max(it[LAST_CALL], it[LEARNT_AT]) + KEEP - now
  if has_new_words or it[WORDS_AT] and now >= it[WORDS_AT] + RENEW_WORDS then
    it[WORDS_AT] = now
    for _, ending in pairs(WORD_KEYS) do call('PEXPIRE', key .. ending, KEEP + RENEW_WORDS) end
  end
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

local function is_tainted(it)
  return it[TAINTING] > 0 or it[MARKS] % 2 == 1
end

-- The fields of a Turn.
local TOOL, CALL, IDLE, MAX_CALLS, MAX_TOOL_CALLS, REPEATS, CYCLES, REMEMBER_TOOLS = 1, 2, 3, 4, 5, 6, 7, 8
local FORBIDDEN_AFTER, REQUIRES, UNLESS, TAINTS, IS_SENSITIVE, SCRUTINY, CONTINUES = 9, 10, 11, 12, 13, 14, 15

-- Kept in the operation, so that its check and its reading share one search.
local function doubts(key, it, op)
  op.doubts = op.doubts or op[SCRUTINY] and is_tainted(it) and unvouched(key, it[WORDS_AT], op[SCRUTINY][2]) or 0
  return op.doubts
end

local function past(key, it, op, failures)
  local marks = it[TAINTING] > 0 and bit.bor(it[MARKS], 1) or it[MARKS]
  return min(failures, 255) + 256 * (marks + 256 * (min(it[SENSITIVE], 255) + 256 * doubts(key, it, op)))
end

function check.Turn(key, op)
  local it = conversation(key, op[IDLE])
  local position, calls, _, refused_until = tool_use(it, op[TOOL])
  if it[STOPPED_AT] then return 'Stopped' end
  if op[CONTINUES] then return end
  if op[MAX_CALLS] and it[CALLS] >= op[MAX_CALLS] then return 'Calls' end
  if now < refused_until then return { Failing = refused_until - now } end
  if op[MAX_TOOL_CALLS] and calls >= op[MAX_TOOL_CALLS] or not position and #it[TOOLS] >= MAX_TOOLS * TOOL_USE then return 'ToolCalls' end
  for index, fact in ipairs(op[REQUIRES]) do
    if it[FACTS] == 0 or not call('ZSCORE', key .. ':f', fact) then return { Missing = index - 1 } end
  end
  for index, run in ipairs(op[FORBIDDEN_AFTER]) do
    if sub(it[LATEST_TOOLS], -#run * DIGEST) == table.concat(run) then return { Sequence = index - 1 } end
  end
  if op[UNLESS] and it[FACTS] > 0 and call('ZSCORE', key .. ':f', op[UNLESS]) then return 'Unknown' end
  local loop, gate = op[CALL] and check_loops(it[LATEST_CALLS], op[CALL], op[REPEATS], op[CYCLES]), op[SCRUTINY] and op[SCRUTINY][1]
  if loop then return loop end
  if gate == 'Always' and is_tainted(it) or gate == 'IfUnvouched' and doubts(key, it, op) > 0 then return 'Doubt' end
end

function look.Turn(key, op)
  local it = conversation(key, op[IDLE])
  return past(key, it, op, (select(3, tool_use(it, op[TOOL]))))
end

local function remember(latest, digest, needed)
  return sub(latest, -(needed + SPARE - 1) * DIGEST) .. digest
end

function commit.Turn(key, op)
  local it = conversation(key, op[IDLE])
  local position, calls, failures, refused_until = tool_use(it, op[TOOL])
  local reading = past(key, it, op, failures)
  if op[TAINTS] then it[TAINTING] = it[TAINTING] + 1 end
  if op[IS_SENSITIVE] then it[SENSITIVE] = it[SENSITIVE] + 1 end
  it[LAST_CALL] = max(now, it[LAST_CALL])
  if op[CONTINUES] then
    put_conversation(key, it)
    return reading
  end
  it[CALLS] = it[CALLS] + 1
  if op[CALL] then it[LATEST_CALLS] = remember(it[LATEST_CALLS], op[CALL], max(op[REPEATS], 4 * op[CYCLES])) end
  if op[REMEMBER_TOOLS] > 0 then it[LATEST_TOOLS] = remember(it[LATEST_TOOLS], op[TOOL], op[REMEMBER_TOOLS]) end
  put_tool_use(it, position, op[TOOL], calls + 1, failures, refused_until)
  put_conversation(key, it)
  return reading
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
  local position, calls, failures, refused_until = tool_use(it, op[TOOL])
  if op[TAINTS] then it[TAINTING] = max(it[TAINTING] - 1, 0) end
  if op[IS_SENSITIVE] then it[SENSITIVE] = max(it[SENSITIVE] - 1, 0) end
  if op[CONTINUES] then return put_conversation(key, it) end
  it[CALLS] = max(it[CALLS] - 1, 0)
  if position then put_tool_use(it, position, op[TOOL], max(calls - 1, 0), failures, refused_until) end
  if op[CALL] then it[LATEST_CALLS] = forget(it[LATEST_CALLS], op[CALL]) end
  if op[REMEMBER_TOOLS] > 0 then it[LATEST_TOOLS] = forget(it[LATEST_TOOLS], op[TOOL]) end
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

function commit.Learn(key, op)
  local it, has_forgotten, is_new = conversation(key), false, false
  if op[2] ~= '' then
    if not it[WORDS_AT] then call('DEL', key .. ':v', key .. ':u') end
    has_forgotten, is_new = append_words(key, op[2], op[3])
  end
  it[MARKS], it[LEARNT_AT] = bit.bor(it[MARKS], op[1], has_forgotten and 2 or 0), max(now, it[LEARNT_AT])
  put_conversation(key, it, is_new)
  return 0
end

function commit.Untaint(key)
  local it = conversation(key)
  it[TAINTING] = max(it[TAINTING] - 1, 0)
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
  call('ZREMRANGEBYSCORE', key, '-inf', now - op[2])
  call('PEXPIRE', key, string.format('%d', op[2]))
  return 0
end
