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
