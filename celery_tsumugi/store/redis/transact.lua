-- Runs one transaction. model/transaction.py says what it means, and script.py encodes it.
-- KEYS are a scratch key, the hashes, the sorted sets, and the keys that may be either.
-- ARGV is flat, since decoding a nested plan would cost as much as running it:
--   where the guards end; where the counters end; where the answers begin;
--   where the hashes end in KEYS; where the sets end; the bytes at which to stop reading;
--   four arguments for each guard; two for each counter; the steps.
-- A step is a length and a command, or 'alarm', 'like', 'next' or 'notify' and their arguments.
-- The answers are flat too: one for each counter, then one for each read.
-- Scores travel as text, to keep every digit.
-- Lua has no rollback, so all that could fail is checked before the first write.

local call, try, argv = redis.call, redis.pcall, ARGV
local last_guard, last_counter = tonumber(argv[1]), tonumber(argv[2])
local first_answer = tonumber(argv[3])
local last_hash, last_set, room = tonumber(argv[4]), tonumber(argv[5]), tonumber(argv[6])
local scratch = KEYS[1]

local function failed(answer)
  return type(answer) == 'table' and answer.err
end

-- Gives an error that names a key of the wrong type, if there is one.
local function check_types()
  for k = 2, last_set do
    local answer = try(k <= last_hash and 'HGET' or 'ZSCORE', KEYS[k], '')
    if failed(answer) then
      return answer.err:find('WRONGTYPE') and redis.error_reply('FOREIGN ' .. KEYS[k]) or answer
    end
  end
end

local function check_counters()
  for c = last_guard + 1, last_counter, 2 do
    local text = call('HGET', argv[c], argv[c + 1])
    if text and text ~= '0' and (#text > 18 or not text:find('^%-?[1-9]%d*$')) then
      return redis.error_reply('FOREIGN ' .. argv[c])
    end
  end
end

-- Gives an error if the user may not run the command. Redis 6 cannot be asked, so there it is tried.
local can_ask = rawget(redis, 'acl_check_cmd')
local function refused(command, ...)
  if can_ask then
    return not can_ask(command, scratch, ...)
      and redis.error_reply('NOPERM this user may not run ' .. command)
  end
  local problem = failed(try(command, scratch, ...))
  if problem then
    try('HDEL', scratch, '')
    try('UNLINK', scratch)
    return redis.error_reply('ERR ' .. problem .. ' (' .. command .. ')')
  end
end

-- Checks every command that a step may use, so that a user who lacks one cannot even start a run.
local function check_commands(first_write)
  -- On Redis 6, whether a full server refuses must still depend on the transaction's first write.
  local removes = first_write == 'HDEL' or first_write == 'ZREM' or first_write == 'UNLINK'
  return removes and not can_ask and refused('HDEL', '')
    or refused('ZADD', 'XX', '0', '') or refused('ZREM', '') or refused('ZSCORE', '')
    or refused('ZRANGEBYSCORE', '0', '0') or refused('ZREVRANGEBYSCORE', '0', '0')
    or refused('ZCARD') or refused('EXISTS') or refused('HGET', '') or refused('HMGET', '')
    or refused('HSET', '', '0') or refused('HSETNX', '', '0') or refused('HINCRBY', '', '0')
    or refused('HDEL', '') or refused('UNLINK')
end

local problem = check_types()
if problem then
  return problem
end

local time = call('TIME')
local reply, held = {1, time[1], time[2]}, true

for i = 7, last_guard, 4 do
  local kind, key, a, b = argv[i], argv[i + 1], argv[i + 2], argv[i + 3]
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

if first_answer > last_counter + 1 or last_counter > last_guard then
  problem = check_counters() or check_commands(argv[last_counter + 2])
  if problem then
    return problem
  end
end

reply = {1, time[1], time[2]}
local i, last = last_counter + 1, #argv
while i <= last and room > 0 do
  local step, key, a, b = argv[i], argv[i + 1], argv[i + 2], argv[i + 3]
  if step == 'alarm' then
    if reply[#reply] <= 0 then
      call('ZADD', key, b, a)
    end
    i = i + 4
  elseif step == 'like' then
    call('ZADD', key, call('ZSCORE', b, a) or 0, a)
    i = i + 4
  elseif step == 'next' then
    local top = call('ZREVRANGEBYSCORE', key, argv[i + 4], '(' .. b, 'WITHSCORES', 'LIMIT', 0, 1)
    call('ZADD', key, string.format('%.17g', tonumber(top[2] or b) + 1), a)
    i = i + 5
  elseif step == 'notify' then
    -- It is only a hint, which a user with no channels does without.
    try('PUBLISH', key, '')
    i = i + 2
  else
    local answer = call(unpack(argv, i + 1, i + step))
    if key == 'HMGET' then
      for _, text in ipairs(answer) do
        reply[#reply + 1] = text
      end
    elseif i >= first_answer then
      reply[#reply + 1] = answer
      room = room - (type(answer) == 'string' and #answer or 0)
    end
    i = i + step + 1
  end
end
return reply
