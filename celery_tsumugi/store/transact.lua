-- One transaction; model/transaction.py says what it means, and redis_script.py words it.
-- ARGV is flat, since decoding a nested plan would cost as much as carrying it out:
--   where the guards end; where the answers begin; four words for each guard; the steps.
-- A step is a command after its length, or one of three words that need an earlier reply.
-- The answers are flat too: one for each counter, then one for each read.
-- Scores travel as text, to keep every digit.
-- Lua has no rollback: no write happens before all guards have held.

local call, words = redis.call, ARGV
local last_guard, first_answer = tonumber(words[1]), tonumber(words[2])
local time = call('TIME')
local reply, held = {1, time[1], time[2]}, true

for i = 3, last_guard, 4 do
  local kind, key, a, b = words[i], words[i + 1], words[i + 2], words[i + 3]
  local found
  if kind == 'cell' then
    found = call('HGET', key, a)
    held = held and found == b
  elseif kind == 'no cell' then
    found = call('HGET', key, a)
    held = held and not found
  elseif kind == 'member' then
    found = call('ZSCORE', key, a)
    held = held and tonumber(found) == tonumber(b)
  else
    found = call('ZCARD', key)
    held = held and tonumber(a) <= found and found <= tonumber(b)
  end
  reply[#reply + 1] = found
end
if not held then
  reply[1] = 0
  return reply
end

reply = {1, time[1], time[2]}
local i, last = last_guard + 1, #words
while i <= last do
  local step, key, a, b = words[i], words[i + 1], words[i + 2], words[i + 3]
  if step == 'alarm' then
    if reply[#reply] <= 0 then
      call('ZADD', key, b, a)
    end
    i = i + 4
  elseif step == 'like' then
    call('ZADD', key, call('ZSCORE', b, a) or 0, a)
    i = i + 4
  elseif step == 'next' then
    local top = call('ZREVRANGEBYSCORE', key, words[i + 4], '(' .. b, 'WITHSCORES', 'LIMIT', 0, 1)
    call('ZADD', key, string.format('%.17g', tonumber(top[2] or b) + 1), a)
    i = i + 5
  else
    local answer = call(unpack(words, i + 1, i + step))
    if key == 'HMGET' then
      for _, text in ipairs(answer) do
        reply[#reply + 1] = text
      end
    elseif i >= first_answer then
      reply[#reply + 1] = answer
    end
    i = i + step + 1
  end
end
return reply
