-- What the store says to PostgreSQL. Settings are LOCAL, so none outlives a pooler's transaction.
-- Where a statement names a table, $1 is what goes before that name.

-- name: lock
-- The server ends the session of a client that freezes while it has rows locked.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '1s';
SET LOCAL lock_timeout = '1s';
INSERT INTO $1tower_lock_keys (name, claims, expires) VALUES $2
ON CONFLICT (name) DO UPDATE SET expires = 0 WHERE false;

-- name: query
-- Statements sent together are one transaction. A server that waits for a locked table does not
-- notice that its client has left.
SET LOCAL lock_timeout = '1s';
$1

-- name: read
SELECT encode(name, 'hex'), claims, expires,
    (SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint),
    (SELECT coalesce(max(last_grant), 0) FROM $1tower_lock_counter)
FROM $1tower_lock_keys WHERE name IN ($2);

-- name: save
INSERT INTO $1tower_lock_keys (name, claims, expires) VALUES $2
ON CONFLICT (name) DO UPDATE SET claims = excluded.claims, expires = excluded.expires;

-- name: remove
DELETE FROM $1tower_lock_keys WHERE name IN ($2);

-- name: count
INSERT INTO $1tower_lock_counter AS counter (slot, last_grant) VALUES ($2, $3)
ON CONFLICT (slot) DO UPDATE SET last_grant = greatest(counter.last_grant, excluded.last_grant);

-- name: free
-- Removes each key whose only claim is the one that $3 pairs it with.
DELETE FROM $1tower_lock_keys WHERE name IN ($2)
AND (name, left(claims, 32)) IN ($3) AND strpos(claims, chr(10)) = length(claims);

-- name: not_freed
SELECT encode(name, 'hex'), 0 FROM $1tower_lock_keys WHERE name IN ($2);

-- name: take
-- Grants the claims that `lock` drafted, each with its lease as a negative expiry.
WITH clock AS (
    SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint AS now
), next AS (
    SELECT now, greatest(now, (SELECT max(last_grant) + 1 FROM $1tower_lock_counter)) AS number
    FROM clock
), taken AS (
    UPDATE $1tower_lock_keys
    SET claims = concat(claims, ' ', now - expires, ' ', number, chr(10)), expires = now - expires
    FROM next WHERE name IN ($2) AND expires < 0 RETURNING name, number
), counted AS (
    INSERT INTO $1tower_lock_counter AS counter (slot, last_grant)
    SELECT $3, number FROM taken LIMIT 1
    ON CONFLICT (slot) DO UPDATE SET last_grant = greatest(counter.last_grant, excluded.last_grant)
)
SELECT encode(name, 'hex'), number FROM taken;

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
SELECT encode(name, 'hex') FROM $1tower_lock_keys WHERE name IN ($2) FOR UPDATE SKIP LOCKED;

-- name: expired
SELECT encode(name, 'hex') FROM $1tower_lock_keys
WHERE expires <= (extract(epoch FROM now()) * 1000000)::bigint LIMIT $2;

-- name: heartbeat
SELECT 1;

-- name: listen
LISTEN tower_lock_$1;

-- name: take_seat
-- Ends the sessions whose last statement came from this seat, and gives their ids. One that has
-- only just gone idle may be a pooler's, and about to serve someone else.
SET LOCAL ROLE NONE;
SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity
WHERE starts_with(query, '/* $1 */') AND pid <> pg_backend_pid() AND usename = session_user
    AND (state <> 'idle' OR state_change < now() - interval '1s');

-- name: evict
-- `take_seat` has done it.

-- name: sets
-- Each set of lock tables, best first: the one that the client's own search_path finds, then those
-- for any store, then those that were set apart.
SELECT nspname,
    CASE WHEN pg_table_is_visible(keys.oid)
            AND (SELECT source = 'client' FROM pg_settings WHERE name = 'search_path') THEN 1
        WHEN obj_description(keys.oid, 'pg_class') = 'Set apart by lock-schema' THEN 3
        ELSE 2 END,
    has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(keys.oid, 'SELECT')
FROM pg_class AS keys JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'tower_lock_keys' AND relkind IN ('r', 'p') AND relpersistence <> 't'
ORDER BY 2, 1;

-- name: plan
-- One instance at a time looks for tables and creates them. The number spells "towerloc".
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '1s';
SET LOCAL lock_timeout = '1s';
SELECT pg_advisory_xact_lock(8390055908409634659);

-- name: home
-- Where new tables go unless $1 says so, and whether that schema exists. REST gateways publish
-- `public`, so it is the last choice. Then the schema, if any, that can take a signpost to them.
SELECT home, EXISTS (SELECT FROM pg_namespace WHERE nspname = home),
    coalesce((SELECT current_schema()::text WHERE current_schema() <> home
        AND has_schema_privilege(current_schema(), 'CREATE')
        AND coalesce(to_regclass('tower_lock_keys'), to_regclass('tower_lock_counter')) IS NULL), '')
FROM coalesce(
    convert_from($1, 'UTF8'),
    (SELECT current_schema()::text FROM pg_settings WHERE name = 'search_path' AND (source = 'client'
        OR NOT (has_database_privilege(current_database(), 'CREATE')
            OR coalesce(has_schema_privilege(to_regnamespace('tower_lock'), 'CREATE'), false)))),
    'tower_lock'
) AS home;

-- name: create_schema
CREATE SCHEMA IF NOT EXISTS $1;

-- name: create
SET LOCAL search_path = $1;
$2

-- name: set_apart
COMMENT ON TABLE tower_lock_keys IS 'Set apart by lock-schema';

-- name: list
SELECT encode(name, 'hex') FROM $1tower_lock_keys WHERE name >= $2 AND name < $3
ORDER BY name LIMIT $4;

-- name: owner
INSERT INTO $1tower_lock_keys (name, claims, expires)
VALUES ($2, '$3', (extract(epoch FROM now()) * 1000000)::bigint + $4)
ON CONFLICT (name) DO UPDATE SET claims = excluded.claims, expires = excluded.expires;

-- name: guarantees
SELECT CASE current_setting('fsync')
    WHEN 'on' THEN 'Locks survive a crash or restart of the database.'
    ELSE 'A power cut can give a key two holders, since fsync is off.' END,
CASE current_setting('synchronous_standby_names')
    WHEN '' THEN 'No standby is synchronous, so a failover to one can give a key two holders.'
    ELSE 'Locks survive a failover to a synchronous standby, and are unavailable without one.' END,
'Leases follow the database''s clock: a jump forward ends them early.';

-- name: signpost
-- Whatever looks for the tables through search_path would create a second set, as a migration or an
-- instance of format version 1 does. These views lead it to the first. Default privileges must not
-- open them to a gateway.
SET LOCAL search_path = $1;
CREATE VIEW tower_lock_keys AS TABLE $2.tower_lock_keys;
CREATE VIEW tower_lock_counter AS TABLE $2.tower_lock_counter;
DO 'DECLARE role text; BEGIN
    FOR role IN SELECT CASE grantee WHEN 0 THEN ''PUBLIC'' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl)
        WHERE oid = ''tower_lock_keys''::regclass AND grantee <> relowner
    LOOP
        EXECUTE ''REVOKE ALL ON tower_lock_keys, tower_lock_counter FROM '' || role;
    END LOOP;
END';
