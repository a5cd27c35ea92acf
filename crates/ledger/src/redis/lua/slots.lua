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
