-- What the store says to PostgreSQL. Settings are LOCAL, so none outlives a pooler's transaction.

-- name: create
-- IF NOT EXISTS alone fails when two sessions run it at once. The number spells "towerloc".
SELECT pg_advisory_xact_lock(8390055908409634659);
$1

-- name: lock
-- The server ends the session of a client that freezes while it has rows locked.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '1s';
SET LOCAL lock_timeout = '1s';
INSERT INTO tower_lock_keys (name, claims, expires) VALUES $1
ON CONFLICT (name) DO UPDATE SET expires = 0 WHERE false;

-- name: query
-- Statements sent together are one transaction. A server that waits for a locked table does not
-- notice that its client has left.
SET LOCAL lock_timeout = '1s';
$1

-- name: read
SELECT encode(name, 'hex'), claims, expires,
    (SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint),
    (SELECT coalesce(max(last_grant), 0) FROM tower_lock_counter)
FROM tower_lock_keys WHERE name IN ($1);

-- name: save
INSERT INTO tower_lock_keys (name, claims, expires) VALUES $1
ON CONFLICT (name) DO UPDATE SET claims = excluded.claims, expires = excluded.expires;

-- name: remove
DELETE FROM tower_lock_keys WHERE name IN ($1);

-- name: count
INSERT INTO tower_lock_counter AS counter (slot, last_grant) VALUES ($1, $2)
ON CONFLICT (slot) DO UPDATE SET last_grant = greatest(counter.last_grant, excluded.last_grant);

-- name: wake
NOTIFY tower_lock_$1, '$2';

-- name: commit
-- A grant counts once it is on disk, and on the synchronous standbys if there are any.
SELECT set_config('synchronous_commit', 'on', true)
WHERE current_setting('synchronous_commit') IN ('off', 'local');
COMMIT;

-- name: rollback
ROLLBACK;

-- name: unlocked
SELECT encode(name, 'hex') FROM tower_lock_keys WHERE name IN ($1) FOR UPDATE SKIP LOCKED;

-- name: expired
SELECT encode(name, 'hex') FROM tower_lock_keys
WHERE expires <= (extract(epoch FROM now()) * 1000000)::bigint LIMIT $1;

-- name: heartbeat
SELECT 1;
