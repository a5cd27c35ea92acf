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
  else
    for index = 1, #ops do
      local kind, op = next(ops[index])
      readings[index] = look[kind] and look[kind](KEYS[base + index], op) or 0
    end
  end
  return { Applied = readings }
end

local verdicts, base = {}, 1
for index, step in ipairs(steps) do
  verdicts[index] = run(step[1], step[2], base)
  base = base + 1 + #step[2]
end
if heard == 0 or next(lifetimes) then
  mark = mark + 1
  put(KEYS[#KEYS], string.format('%d', mark), MARK)
end
for key, lifetime in pairs(lifetimes) do
  call('SET', key, held[key], 'PX', string.format('%d', max(lifetime, 1)))
end
return cmsgpack.pack({ now_us, mark, verdicts })
