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

function commit.Keep(key, op)
  put(key .. ':r', op[1], op[2])
  return 0
end
