-- What the store says to MySQL and MariaDB.

-- name: connect
-- READ COMMITTED locks no gaps, so transactions on different keys do not meet.
SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET SESSION autocommit = 1, completion_type = 'NO_CHAIN', innodb_lock_wait_timeout = 1,
    lock_wait_timeout = 1, net_read_timeout = 1, net_write_timeout = 1;
SELECT 'innodb_flush_log_at_trx_commit' FROM DUAL WHERE @@innodb_flush_log_at_trx_commit IN (0, 2)
UNION SELECT 'sync_binlog' FROM DUAL WHERE @@log_bin AND @@sync_binlog <> 1;

-- name: create
$1

-- name: lock
-- The server ends the session of a client that freezes while it has rows locked.
SET SESSION wait_timeout = 1;
START TRANSACTION;
INSERT INTO tower_lock_keys (name, claims, expires) VALUES $1
ON DUPLICATE KEY UPDATE expires = expires;

-- name: query
$1

-- name: read
SELECT LOWER(HEX(name)), claims, expires,
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)),
    (SELECT COALESCE(MAX(last_grant), 0) FROM tower_lock_counter)
FROM tower_lock_keys WHERE name IN ($1);

-- name: save
INSERT INTO tower_lock_keys (name, claims, expires) VALUES $1
ON DUPLICATE KEY UPDATE claims = VALUES(claims), expires = VALUES(expires);

-- name: remove
DELETE FROM tower_lock_keys WHERE name = $1;

-- name: count
INSERT INTO tower_lock_counter (slot, last_grant) VALUES ($1, $2)
ON DUPLICATE KEY UPDATE last_grant = GREATEST(last_grant, $2);

-- name: wake
-- There are no notifications: waiters poll.

-- name: commit
COMMIT;
SET SESSION wait_timeout = DEFAULT;

-- name: rollback
ROLLBACK;
SET SESSION wait_timeout = DEFAULT;

-- name: unlocked
SELECT LOWER(HEX(name)) FROM tower_lock_keys WHERE name IN ($1) FOR UPDATE SKIP LOCKED;

-- name: expired
SELECT LOWER(HEX(name)) FROM tower_lock_keys
WHERE expires <= TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) LIMIT $1;
