-- Tries whether a script may touch the keys in ARGV, which it has not declared.

for _, key in ipairs(ARGV) do redis.call('EXISTS', key) end
return 1
