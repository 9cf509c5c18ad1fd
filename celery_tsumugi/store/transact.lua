-- One transaction; model/transaction.py says what it means.
-- ARGV: the key prefix, the plan as JSON, then the texts of cells. The plan refers to those by
-- position, so that large values are never escaped. Scores travel as text, to keep every digit.
-- Lua has no rollback: no write happens before all guards have held.

local call, prefix, plan = redis.call, ARGV[1], cjson.decode(ARGV[2])
local guards, clears, cells, members, counters, channels, reads = unpack(plan)

local function read(what)
  local kind, key = what[1], prefix .. what[2]
  if kind == 'cell' then
    return call('HGET', key, what[3])
  elseif kind == 'member' then
    return call('ZSCORE', key, what[3])
  elseif kind == 'size' then
    return math.max(what[3], math.min(what[4], call('ZCARD', key)))
  elseif kind == 'exists' then
    return call('EXISTS', key)
  end
  return call(what[3], key, what[4], what[5], 'WITHSCORES', 'LIMIT', 0, what[6])
end

local time = call('TIME')
local found, held = {}, true
for i, guard in ipairs(guards) do
  local what, expected = guard[1], guard[2]
  local value = read(what)
  found[i] = value
  if not expected or not value then
    held = held and expected == value
  elseif what[1] == 'cell' then
    held = held and value == ARGV[expected]
  else
    held = held and tonumber(value) == tonumber(expected)
  end
end
if not held then
  return {0, time, found, {}}
end

for _, key in ipairs(clears) do
  call('UNLINK', prefix .. key)
end

for _, cell in ipairs(cells) do
  if cell[3] then
    call('HSET', prefix .. cell[1], cell[2], ARGV[cell[3]])
  else
    call('HDEL', prefix .. cell[1], cell[2])
  end
end

for _, member in ipairs(members) do
  local key, name, how, score = prefix .. member[1], member[2], member[3], member[4]
  if how == 'remove' then
    call('ZREM', key, name)
  else
    if how == 'like' then
      score = call('ZSCORE', prefix .. score, name) or 0
    elseif how == 'next' then
      local last = call('ZREVRANGEBYSCORE', key, member[5], '(' .. score, 'WITHSCORES', 'LIMIT', 0, 1)
      score = string.format('%.17g', tonumber(last[2] or score) + 1)
    end
    call('ZADD', key, score, name)
  end
end

local totals = {}
for i, counter in ipairs(counters) do
  local key, field = prefix .. counter[1], counter[2]
  if counter[4] ~= 0 then
    call('HSETNX', key, field, counter[4])
  end
  totals[i] = call('HINCRBY', key, field, counter[3])
  if counter[5] and totals[i] <= 0 then
    call('ZADD', prefix .. counter[5], counter[7], counter[6])
  end
end

for _, channel in ipairs(channels) do
  call('PUBLISH', prefix .. channel, '')
end

local values = {}
for i, what in ipairs(reads) do
  values[i] = read(what)
end
return {1, time, values, totals}
