#!lua
-- Runs a batch of ledger steps. step.rs defines them, and local/ is the same rules in Rust.
-- The files of this folder are joined into one script, with this one first and run.lua last.
--
-- KEYS     for each step: the key that remembers it, then the key of each operation; last, the mark
-- ARGV[1]  MessagePack: {constants, steps}; a step is {mode, {op...}}, and an op is {Kind = {field...}}
-- ARGV[2]  what the mark was last heard to be; witness.rs says why
-- Returns  MessagePack: {now in microseconds, the mark, {verdict...}}
--
-- Redis does not roll a failed script back, so strings are read once, changed in memory and written
-- at the end; words, sets and hashes are written at once. Every write sets an expiry.

local request = cmsgpack.unpack(ARGV[1])
local now, deadline, STEP_MEMORY, KEEP, MAX_TOOLS, MAX_FACTS, LEASE, WAITER, WORD_BYTES, MARK = unpack(request[1], 1, 10)
local steps = request[2]

local call, floor, ceil, max, min = redis.call, math.floor, math.ceil, math.max, math.min
local sub, find, rep, pack, read = string.sub, string.find, string.rep, struct.pack, struct.unpack
local DAY, MAX_AMOUNT, SLACK, SPARE, DIGEST = 86400000, 2 ^ 53 - 1, 1e-9, 4, 16

local now_us = now and now * 1000
if not now then
  local time = call('TIME')
  now_us = time[1] * 1000000 + time[2]
  now = floor(now_us / 1000)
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

local mark, heard = tonumber(held[KEYS[#KEYS]]) or 0, tonumber(ARGV[2])
if mark < heard then return cmsgpack.pack({ now_us, mark, {} }) end

local function put(key, value, lifetime)
  held[key], lifetimes[key] = value, lifetime
end

local check, look, commit, refund = {}, {}, {}, {}
