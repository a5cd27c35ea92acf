-- The words that vouch in a conversation are two strings, as words.rs has them, under its own key
-- plus ':v' for results and ':u' for the user.
local HASH, WORD_KEYS = 7, { [false] = ':v', [true] = ':u' }

local function vouch_for(words, form)
  local first, at = sub(form, 1, HASH), 0
  while true do
    at = find(words, first, at + 1, true)
    if not at then return false end
    local position, is_plain = at, false
    for index = 1, #form, HASH do
      if sub(words, position, position + HASH - 1) ~= sub(form, index, index + HASH - 1) then
        is_plain = false
        break
      end
      is_plain = is_plain or sub(words, position + HASH, position + HASH) == '.'
      position = position + HASH + 1
    end
    if is_plain then return true end
  end
end

-- A bit for each value that no word vouches for.
local function unvouched(key, has_words, values)
  local bits, loaded = 0, {}
  local function holds(by_user, form)
    loaded[by_user] = loaded[by_user] or has_words and call('GET', key .. WORD_KEYS[by_user]) or ''
    return vouch_for(loaded[by_user], form)
  end
  for index, value in ipairs(values) do
    local is_vouched = false
    for _, form in ipairs(value[2]) do
      is_vouched = is_vouched or holds(true, form) or not value[1] and holds(false, form)
    end
    if not is_vouched then bits = bit.bor(bits, 2 ^ min(index - 1, 27)) end
  end
  return bits
end

-- Returns whether any words had to be forgotten, and whether the string is new.
local function append_words(key, words, by_user)
  local name, room = key .. WORD_KEYS[by_user], WORD_BYTES[by_user and 2 or 1]
  local length = call('APPEND', name, words)
  if length <= room then return false, length == #words end
  local runs, seen, kept, size = {}, {}, {}, 0
  for run in string.gmatch(call('GET', name), '[^ ]+ ') do runs[#runs + 1] = run end
  for index = #runs, 1, -1 do
    local run = runs[index]
    if not seen[run] then
      seen[run], size = index, size + #run
      if size > room / 4 * 3 then
        seen[run] = nil
        break
      end
    end
  end
  for index, run in ipairs(runs) do
    if seen[run] == index then kept[#kept + 1] = run end
  end
  call('SET', name, table.concat(kept))
  return size > room / 4 * 3, true
end
