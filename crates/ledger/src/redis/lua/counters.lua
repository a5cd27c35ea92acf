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

-- A span is a sliding length, a period's name, or a list that holds the idle time of a total.
local function counted_until(span, at)
  if type(span) ~= 'string' then return at + (type(span) == 'number' and span or span[1]) + 1 end
  return (select(2, period_around(span, at)))
end

local function bucket_width(span)
  return type(span) == 'number' and max(ceil(span / 60), 1) or type(span) == 'string' and DAY or MAX_AMOUNT
end

-- Returns the counter, what still counts of its total, and where its first live bucket is.
local function live_counter(key, span)
  local counter = held[key]
  if not counter then return '', 0, 1 end
  local oldest = type(span) == 'number' and now - span or type(span) == 'table' and now - span[1] or period_around(span, now)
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

function look.Count(key, op)
  return (select(2, live_counter(key, op[1])))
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

function commit.Amend(key, op)
  refund.Count(key, op, nil, op[2])
  return op[4] > 0 and commit.Count(key, { op[1], 0, op[4] }) or look.Count(key, op)
end

function commit.Now()
  return now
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
