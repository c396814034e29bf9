-- Every change to a job or a delivery is one call of a function at the end of this file, and so
-- is atomic. Each is safe to repeat. These keys follow the prefix:
--
--   job:ID            hash    the fields of `Job`, and `owner`, `is_fetched`, `is_spare`, `shares_room`
--                             and `keeper`. Files, batches and their lines are jobs with a `scope`
--   keys              hash    the job of each idempotency key
--   totals            hash    counts and bytes, in all and by team, and each team's bytes of results
--   list:STATE:SCOPE  zset    a team's jobs, or those with one `scope`, by their creation
--   batches           set     the batches that have not ended
--   lanes, lane:LANE  set, zset   the queued jobs, by their creation; lines by their deadline
--   deadlines         zset    the queued jobs again, by their deadline
--   running           zset    the running jobs
--   runners           zset    when each service was last alive
--   owned:RUNNER      set     the jobs that a service has claimed
--   chores            zset    the ended jobs, by when they are next to be closed or removed
--   spare             zset    expired results that were never delivered, kept while there is room
--   unsettled         set     a worker's jobs until their removal, as its accounts may have them open
--   latest            list    the last jobs to end
--   delivery:NAME     hash    its JSON as `body`, its next `receiver`, and `has_failed`
--   pending           set     the deliveries that are under way
--   receivers, due:RECEIVER   zsets   those deliveries, by when they are next to be tried
--   restored          string  missing if Redis has lost its data

local PREFIX, IN_USE, STORAGE, NOW = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local LISTED, RECHECK_S, FORGOTTEN_S = 8, 10, 7 * 86400

local function call(command, key, ...) return redis.call(command, PREFIX .. key, ...) end
local function get(id, ...) return unpack(call('HMGET', 'job:' .. id, ...)) end
local function set(id, ...) call('HSET', 'job:' .. id, ...) end
local function whole(id) return call('HGETALL', 'job:' .. id) end
local function total(name) return tonumber(call('HGET', 'totals', name) or 0) end
local function first_score(key) return call('ZRANGE', key, 0, 0, 'WITHSCORES')[2] end
local function due(key, by, most) return call('ZRANGEBYSCORE', key, '-inf', by, 'LIMIT', 0, most) end

local function count(name, change)
    if change ~= 0 and call('HINCRBY', 'totals', name, string.format('%d', change)) == 0 then
        call('HDEL', 'totals', name)
    end
end

local function map(items, convert)
    local converted = {}
    for place, item in ipairs(items) do converted[place] = convert(item) end
    return converted
end

local function lane_of(id)
    local team, model, group, line, is_due = get(id, 'team', 'model', 'group', 'line', 'is_due')
    local kind = (line and 'batch ' or '') .. (is_due and 'due ' or '')
    return (team or '') .. '\n' .. (model or '') .. '\n' .. kind .. (group or '')
end

-- Add a job to the indexes of its state (1), or take it out of them (-1).
local function index(id, sign)
    local state, team, created_at, deadline_at = get(id, 'state', 'team', 'created_at', 'deadline_at')
    local scope = get(id, 'scope')
    local function put(key, score)
        if sign > 0 then call('ZADD', key, score, id) else call('ZREM', key, id) end
    end
    put('list:' .. state .. ':' .. (scope or team or ''), created_at)
    if state == 'queued' then
        local lane = lane_of(id)
        put('lane:' .. lane, scope and deadline_at or created_at)
        if not scope then put('deadlines', deadline_at) end -- a line expires with its batch
        call(call('EXISTS', 'lane:' .. lane) == 1 and 'SADD' or 'SREM', 'lanes', lane)
    elseif state == 'open' then
        call(sign > 0 and 'SADD' or 'SREM', 'batches', id)
    elseif state == 'running' and not scope then
        put('running', created_at)
        count('running:' .. (team or ''), sign)
    end
end

local function move(id, state)
    index(id, -1)
    set(id, 'state', state)
    index(id, 1)
end

-- Add a job to the room that is used (1), or take it out (-1).
local function account(id, sign)
    local team, size, is_spare, ending = get(id, 'team', 'size', 'is_spare', 'end')
    local scope, line = get(id, 'scope', 'line')
    if scope then count('scoped', sign) end
    if (ending or (scope and not line)) and not is_spare then
        count('results:' .. (team or ''), sign * tonumber(size or 0))
    end
    for _, suffix in ipairs(is_spare and {'-spare'} or {'', ':' .. (team or '')}) do
        count('jobs' .. suffix, sign)
        count('bytes' .. suffix, sign * tonumber(size or 0))
    end
end

local function resize(id, size)
    account(id, -1)
    set(id, 'size', size)
    account(id, 1)
end

-- A job that started without room for its result would do its work and then fail. So a team's jobs
-- wait while its results take half of the room that the rest has left, or nine tenths if it is alone.
local function lacks_room(lane, max_bytes)
    local team, shares_room = get(call('ZRANGE', 'lane:' .. lane, 0, 0)[1] or '', 'team', 'shares_room')
    local results, free = total('results:' .. (team or '')), max_bytes - total('bytes')
    return results > 0 and results > free * (shares_room and 1 or 9)
end

local function disown(id)
    local owner = get(id, 'owner')
    if owner then
        call('SREM', 'owned:' .. owner, id)
        call('HDEL', 'job:' .. id, 'owner')
    end
end

-- A Redis that evicts keys can lose a job's hash. Its id must then not block the set it is in.
local function is_stored(id, key)
    if get(id, 'state') then return true end
    call('ZREM', key, id)
end

local function holds(id, claim)
    local owner, current = get(id, 'owner', 'claim')
    return owner and current == claim
end

local function rank_receiver(receiver, not_before)
    local at = first_score('due:' .. receiver)
    if not at then return call('ZREM', 'receivers', receiver) end
    call('ZADD', 'receivers', tonumber(at) > not_before and at or not_before, receiver)
end

local function unschedule(name)
    local receiver = call('HGET', 'delivery:' .. name, 'receiver')
    if receiver and call('SREM', 'pending', name) == 1 then
        call('ZREM', 'due:' .. receiver, name)
        rank_receiver(receiver, 0)
    end
end

local function schedule(name, at)
    local receiver = call('HGET', 'delivery:' .. name, 'receiver')
    if receiver and receiver ~= '' then
        call('SADD', 'pending', name)
        call('ZADD', 'due:' .. receiver, at, name)
        rank_receiver(receiver, 0)
    end
end

local function put_delivery(name, body, receiver, has_failed)
    unschedule(name)
    call('HSET', 'delivery:' .. name, 'body', body, 'receiver', receiver, 'has_failed', has_failed)
end

-- Clients no longer see an ended job after this. A chore removes its blobs, and then its hash.
local function forget(id)
    local key, is_closed = get(id, 'key', 'is_closed')
    index(id, -1)
    account(id, -1)
    if key and call('HGET', 'keys', key) == id then call('HDEL', 'keys', key) end
    unschedule(id)
    call('DEL', 'delivery:' .. id)
    call('ZREM', 'spare', id)
    set(id, 'is_deleted', 1)
    if is_closed then call('ZADD', 'chores', NOW, id) end
end

local function evict(max_jobs, max_bytes)
    while total('jobs-spare') > 0 and (total('jobs') + total('jobs-spare') > tonumber(max_jobs)
        or total('bytes') + total('bytes-spare') > tonumber(max_bytes)) do
        forget(call('ZRANGE', 'spare', 0, 0)[1])
    end
end

local function let_expire(id, keep_s)
    if call('ZREM', 'spare', id) == 1 then
        account(id, -1)
        call('HDEL', 'job:' .. id, 'is_spare')
        account(id, 1)
        set(id, 'expires_at', NOW + keep_s)
        call('ZADD', 'chores', NOW + keep_s, id)
    end
end

local function expire(id, keep_s)
    local state, is_fetched = get(id, 'state', 'is_fetched')
    if call('SISMEMBER', 'pending', id) == 1 then
        call('ZADD', 'chores', NOW + math.min(keep_s, RECHECK_S), id)
    elseif state == 'succeeded' and not is_fetched
        and call('HGET', 'delivery:' .. id, 'has_failed') == '1' then
        account(id, -1)
        set(id, 'is_spare', 1)
        account(id, 1)
        call('HDEL', 'job:' .. id, 'expires_at')
        call('ZREM', 'chores', id)
        call('ZADD', 'spare', NOW, id)
    else
        forget(id)
    end
end

local function finish(id, state, ending, size, expires_at)
    disown(id)
    move(id, state)
    account(id, -1)
    set(id, 'size', size, 'end', ending, 'expires_at', expires_at)
    account(id, 1)
    if get(id, 'line') then return end -- its batch collects it
    schedule(id, NOW)
    call('ZADD', 'chores', NOW, id)
    call('LPUSH', 'latest', id)
    call('LTRIM', 'latest', 0, LISTED - 1)
end

local function describe(id)
    local state, is_deleted = get(id, 'state', 'is_deleted')
    if not state or is_deleted then return false end
    local rank = state == 'queued' and call('ZRANK', 'lane:' .. lane_of(id), id)
    return {whole(id), rank, call('HGET', 'delivery:' .. id, 'body')}
end

local F = {describe = describe, evict = evict}

-- Return the job that has the key, or the limit that leaves no room, or nothing.
function F.check(key, team, size, max_jobs, max_bytes, shares_room)
    local earlier = key ~= '' and call('HGET', 'keys', key)
    if earlier then return {'job', describe(earlier)} end
    local free_jobs, free_bytes = max_jobs - total('jobs'), max_bytes - total('bytes') - size
    local own_jobs, own_bytes = total('jobs:' .. team), total('bytes:' .. team) + size
    local limit = (free_jobs < 1 and 'jobs') or (free_bytes < 0 and 'bytes')
    if not limit and shares_room == '1' and own_jobs > 0 then
        limit = (own_jobs >= free_jobs or own_bytes > free_bytes) and 'team'
    end
    return limit and {limit, first_score('chores') or false}
end

function F.add(id, key, team, size, max_jobs, max_bytes, shares_room, body, receiver, has_failed, ...)
    if call('EXISTS', 'job:' .. id) == 1 then return {'job', describe(id)} end
    local obstacle = F.check(key, team, size, max_jobs, max_bytes, shares_room)
    if obstacle then return obstacle end
    set(id, ...)
    if shares_room == '1' then set(id, 'shares_room', 1) end
    index(id, 1)
    account(id, 1)
    if key ~= '' then call('HSET', 'keys', key, id) end
    if body ~= '' then put_delivery(id, body, receiver, has_failed) end
    local entry, expires_at = get(id, 'entry', 'expires_at')
    if expires_at then -- it is restored, and has ended
        schedule(id, NOW)
        call('ZADD', 'chores', expires_at, id)
    end
    if entry then call('SADD', 'unsettled', id) end
    evict(max_jobs, max_bytes)
    redis.call('ZADD', IN_USE, NOW, STORAGE)
    return {'job', describe(id)}
end

-- A claimed job keeps its place in the lane until it starts.
function F.claim(runner, claim, lane, most, max_bytes)
    if lacks_room(lane, max_bytes) then return {} end
    local claimed, place = {}, 0
    most = tonumber(most)
    repeat
        local page = call('ZRANGE', 'lane:' .. lane, place, place + 63)
        for _, id in ipairs(page) do
            if #claimed < most and not get(id, 'owner') and is_stored(id, 'lane:' .. lane) then
                set(id, 'owner', runner, 'claim', claim)
                call('SADD', 'owned:' .. runner, id)
                table.insert(claimed, whole(id))
            end
        end
        place = place + 64
    until #claimed == most or #page < 64
    return claimed
end

function F.start(id, claim, starts, attempts, worker)
    local state, deadline_at = get(id, 'state', 'deadline_at')
    if not holds(id, claim) or (state == 'queued' and tonumber(deadline_at) <= NOW) then return 0 end
    move(id, 'running')
    set(id, 'starts', starts, 'attempts', attempts, 'started_at', ARGV[4])
    if worker ~= '' then set(id, 'worker', worker) end
    return 1
end

function F.requeue(id, claim, starts, refusals, size, keeps_claim)
    if not holds(id, claim) then return end
    move(id, 'queued')
    set(id, 'starts', starts, 'refusals', refusals)
    call('HDEL', 'job:' .. id, 'started_at', 'worker', 'events')
    resize(id, size)
    if keeps_claim == '0' then disown(id) end
end

function F.grow(id, claim, size, max_jobs, max_bytes)
    if not holds(id, claim) then return 1 end
    if total('bytes') - (get(id, 'size') or 0) + size > tonumber(max_bytes) then return 0 end
    resize(id, size)
    evict(max_jobs, max_bytes)
    return 1
end

function F.count_events(id, claim, events)
    if holds(id, claim) then set(id, 'events', events) end
end

-- `who` is a run's claim, or "queued" or "any" for the states in which the job may be ended.
function F.finish(id, who, state, ending, size, expires_at)
    local current, earlier = get(id, 'state', 'end')
    if earlier or not current or get(id, 'is_deleted') then return earlier == ending and 1 or 0 end
    if not (who == 'any' or who == current or holds(id, who)) then return 0 end
    finish(id, state, ending, size, expires_at)
    return 1
end

function F.fail_overdue(most, ending, expires_at)
    local overdue = due('deadlines', NOW, most)
    for _, id in ipairs(overdue) do
        if is_stored(id, 'deadlines') then finish(id, 'failed', ending, 0, expires_at) end
    end
    return #overdue
end

function F.delete(id)
    local ending, is_deleted = get(id, 'end', 'is_deleted')
    if ending and not is_deleted then forget(id) end
end

function F.record_fetch(id, keep_s)
    if get(id, 'end') then set(id, 'is_fetched', 1) end
    let_expire(id, keep_s)
end

-- Renew a runner's lease, and give it the jobs of those that have been silent for `lease_s`.
-- This goes by Redis's clock, because those of the routers may differ.
function F.beat(runner, lease_s)
    local seconds, microseconds = unpack(redis.call('TIME'))
    local now = seconds + microseconds / 1e6
    call('ZADD', 'runners', now, runner)
    for _, lost in ipairs(due('runners', now - lease_s, 100)) do
        for _, id in ipairs(call('SMEMBERS', 'owned:' .. lost)) do
            set(id, 'owner', runner, 'claim', (get(id, 'claim') or '') .. '+') -- in case it lives
            call('SMOVE', 'owned:' .. lost, PREFIX .. 'owned:' .. runner, id)
        end
        call('ZREM', 'runners', lost)
    end
    local owned = map(call('SMEMBERS', 'owned:' .. runner), function(id)
        return {id, get(id, 'claim') or ''}
    end)
    return {owned, call('SMEMBERS', 'lanes')}
end

-- Return how many chores were due, and the jobs that are to be closed or removed.
function F.take_chores(most, lease_s, keep_s)
    local ids, taken = due('chores', NOW, most), {}
    for _, id in ipairs(ids) do
        local is_closed, is_deleted = get(id, 'is_closed', 'is_deleted')
        if is_closed and not is_deleted then expire(id, tonumber(keep_s)) end
        if is_stored(id, 'chores') and (not is_closed or get(id, 'is_deleted')) then
            call('ZADD', 'chores', NOW + lease_s, id)
            table.insert(taken, {whole(id), call('HGET', 'delivery:' .. id, 'body')})
        end
    end
    return {#ids, taken}
end

function F.close(id)
    local expires_at, is_closed, is_deleted = get(id, 'expires_at', 'is_closed', 'is_deleted')
    if is_closed or not expires_at then return end
    set(id, 'is_closed', 1)
    call('ZADD', 'chores', is_deleted and NOW or expires_at, id)
end

function F.remove(id)
    call('DEL', 'job:' .. id)
    call('SREM', 'unsettled', id)
    call('ZREM', 'chores', id)
end

function F.unsettled()
    local found = {}
    for _, id in ipairs(call('SMEMBERS', 'unsettled')) do
        if get(id, 'entry') then table.insert(found, {get(id, 'entry', 'state')}) end
    end
    return found
end

function F.unknown(...)
    local unknown = {}
    for _, id in ipairs({...}) do
        if call('EXISTS', 'job:' .. id) == 0 then table.insert(unknown, id) end
    end
    return unknown
end

function F.is_restored() return call('EXISTS', 'restored') end
function F.mark_restored() call('SET', 'restored', 1) end
function F.totals() return call('HGETALL', 'totals') end

-- Each of the last arguments is STATE:SCOPE. The jobs come from just beyond `from`, towards `to`.
function F.list(from, to, most, ...)
    local command = to == 'inf' and 'ZRANGEBYSCORE' or 'ZREVRANGEBYSCORE'
    return map({...}, function(name)
        return call(command, 'list:' .. name, '(' .. from, to, 'WITHSCORES', 'LIMIT', 0, most)
    end)
end

local function keeps(keeper, id) return get(id, 'keeper') == keeper end

-- Set fields of a file or a batch, if it has that keeper or none is named. Return whether it was.
function F.amend(id, keeper, ...)
    local state, is_deleted = get(id, 'state', 'is_deleted')
    if not state or is_deleted or not (keeper == '' or keeps(keeper, id)) then return 0 end
    index(id, -1)
    account(id, -1)
    set(id, ...)
    index(id, 1)
    account(id, 1)
    local expires_at = get(id, 'expires_at')
    if expires_at then call('ZADD', 'chores', expires_at, id) end
    return 1
end

-- Give a runner the batches whose keeper has been lost, and return all that it keeps.
function F.keep_batches(runner)
    local kept = {}
    for _, id in ipairs(call('ZSCORE', 'runners', runner) and call('SMEMBERS', 'batches') or {}) do
        local state, keeper = get(id, 'state', 'keeper')
        if not state then
            call('SREM', 'batches', id)
        elseif keeper == runner or not (keeper and call('ZSCORE', 'runners', keeper)) then
            if keeper ~= runner then set(id, 'keeper', runner) end
            table.insert(kept, id)
        end
    end
    return kept
end

-- Return when a batch was cancelled, and its lines in each of the states. Only its keeper may ask.
function F.lines(batch, keeper, scope, ...)
    return keeps(keeper, batch) and {get(batch, 'cancelled_at'), map({...}, function(state)
        return call('ZRANGE', 'list:' .. state .. ':' .. scope, 0, -1)
    end)}
end

function F.add_line(batch, keeper, id, ...)
    if not keeps(keeper, batch) or call('EXISTS', 'job:' .. id) == 1 then return end
    set(id, ...)
    if get(batch, 'shares_room') then set(id, 'shares_room', 1) end
    index(id, 1)
    account(id, 1)
end

-- Move queued lines to the lanes of those that are due, unless they are claimed. Return the lanes.
function F.hurry_lines(...)
    local lanes = {}
    for _, id in ipairs({...}) do
        local state, owner, is_due = get(id, 'state', 'owner', 'is_due')
        if state == 'queued' and not (owner or is_due) then
            index(id, -1)
            set(id, 'is_due', 1)
            index(id, 1)
            table.insert(lanes, lane_of(id))
        end
    end
    return lanes
end

function F.drop_line(batch, keeper, id)
    local state, is_deleted = get(id, 'state', 'is_deleted')
    if keeps(keeper, batch) and state and not is_deleted then
        disown(id)
        forget(id)
        set(id, 'state', 'cancelled', 'claim', (get(id, 'claim') or '') .. '+')
    end
end

function F.open_batches() return map(call('SMEMBERS', 'batches'), whole) end

function F.queued_with_delivery()
    local found = {}
    for _, id in ipairs(call('ZRANGE', 'deadlines', 0, -1)) do
        local body = call('HGET', 'delivery:' .. id, 'body')
        if body then table.insert(found, {id, get(id, 'created_at'), body}) end
    end
    return found
end

function F.status(alive_s, max_bytes)
    local is_in_use = total('jobs') + call('EXISTS', 'chores') + call('EXISTS', 'spare') > 0
    -- These may fail on a full disk, where the status is still wanted.
    if is_in_use then
        redis.pcall('ZADD', IN_USE, NOW, STORAGE)
    else
        redis.pcall('ZREM', IN_USE, STORAGE)
    end
    redis.pcall('ZREMRANGEBYSCORE', IN_USE, '-inf', NOW - FORGOTTEN_S)
    local listed = {}
    for _, ids in ipairs({
        call('ZRANGE', 'running', 0, LISTED - 1),
        call('ZRANGE', 'deadlines', 0, LISTED - 1),
        call('LRANGE', 'latest', 0, -1),
    }) do
        for _, id in ipairs(ids) do listed[#listed + 1] = describe(id) or nil end
    end
    return {
        F.totals(),
        map(call('SMEMBERS', 'lanes'), function(lane)
            return {lane, call('ZCARD', 'lane:' .. lane), lacks_room(lane, max_bytes)}
        end),
        listed,
        call('SCARD', 'pending'),
        redis.call('ZRANGEBYSCORE', IN_USE, NOW - alive_s, '+inf'),
    }
end

-- Store a delivery if it is still `expected`, which is "" for a new one. Return whether it was.
-- A job's delivery waits for the job's end. Any other is removed when it is done.
function F.save_delivery(name, is_of_job, expected, body, receiver, has_failed, at, keep_s)
    local current = call('HGET', 'delivery:' .. name, 'body') or ''
    if current == body and current ~= expected then return 1 end
    local state, ending, is_deleted = get(name, 'state', 'end', 'is_deleted')
    if current ~= expected or (is_of_job == '1' and (is_deleted or not state)) then return 0 end
    put_delivery(name, body, receiver, has_failed)
    if ending or not state then schedule(name, at) end
    if state then let_expire(name, keep_s) elseif receiver == '' then call('DEL', 'delivery:' .. name) end
    return 1
end

function F.drop_delivery(name)
    unschedule(name)
    call('DEL', 'delivery:' .. name)
end

-- The last arguments are pairs of a receiver or an origin, and how many attempts it has already.
function F.take_deliveries(due_by, lease_s, most, per_receiver, per_origin, ...)
    local pairs_given, busy, taken = {...}, {}, {}
    for place = 1, #pairs_given, 2 do busy[pairs_given[place]] = pairs_given[place + 1] end
    local receivers = due('receivers', due_by, 100)
    for _, receiver in ipairs(receivers) do
        if #taken >= tonumber(most) then return {0, taken} end
        local origin = string.match(receiver, '^[^ ]*')
        local room = math.min(
            per_receiver - (busy[receiver] or 0), per_origin - (busy[origin] or 0), most - #taken)
        for _, name in ipairs(room > 0 and due('due:' .. receiver, due_by, room) or {}) do
            call('ZADD', 'due:' .. receiver, NOW + lease_s, name)
            busy[origin] = (busy[origin] or 0) + 1
            table.insert(taken, {name, receiver, call('HGET', 'delivery:' .. name, 'body')})
        end
        -- A full receiver steps back. The end of any of its attempts brings it forward again.
        rank_receiver(receiver, room > 0 and 0 or NOW + lease_s / 2)
    end
    return {#receivers, taken}
end

function F.renew_delivery(name, receiver, lease_s)
    call('ZADD', 'due:' .. receiver, 'XX', NOW + lease_s, name)
end

function F.next_delivery_at() return first_score('receivers') or false end

-- Make all deliveries due, apart from those that are named.
function F.hurry_deliveries(...)
    local under_way = {}
    for _, name in ipairs({...}) do under_way[name] = true end
    for _, name in ipairs(call('SMEMBERS', 'pending')) do
        if not under_way[name] then schedule(name, 0) end
    end
end

return F[ARGV[5]](unpack(ARGV, 6))
