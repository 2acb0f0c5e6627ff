-- What the store says to MySQL and MariaDB.
-- Where a statement names a table, $1 is what goes before that name.

-- name: connect
-- READ COMMITTED locks no gaps, so transactions on different keys do not meet.
SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET SESSION autocommit = 1, completion_type = 'NO_CHAIN', innodb_lock_wait_timeout = 1,
    lock_wait_timeout = 1, net_read_timeout = 1, net_write_timeout = 1;
SELECT 'innodb_flush_log_at_trx_commit' FROM DUAL WHERE @@innodb_flush_log_at_trx_commit IN (0, 2)
UNION SELECT 'sync_binlog' FROM DUAL WHERE @@log_bin AND @@sync_binlog <> 1;

-- name: lock
-- The server ends the session of a client that freezes while it has rows locked.
SET SESSION wait_timeout = 1;
START TRANSACTION;
INSERT INTO $1tower_lock_keys (name, claims, expires) VALUES $2
ON DUPLICATE KEY UPDATE expires = expires;

-- name: query
$1

-- name: read
SELECT LOWER(HEX(name)), claims, expires,
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)),
    (SELECT COALESCE(MAX(last_grant), 0) FROM $1tower_lock_counter)
FROM $1tower_lock_keys WHERE name IN ($2);

-- name: save
INSERT INTO $1tower_lock_keys (name, claims, expires) VALUES $2
ON DUPLICATE KEY UPDATE claims = VALUES(claims), expires = VALUES(expires);

-- name: remove
DELETE FROM $1tower_lock_keys WHERE name = $2;

-- name: count
INSERT INTO $1tower_lock_counter (slot, last_grant) VALUES ($2, $3)
ON DUPLICATE KEY UPDATE last_grant = GREATEST(last_grant, $3);

-- name: free
-- Removes the key if its only claim is the one that $3 pairs it with.
DELETE FROM $1tower_lock_keys WHERE name = $2
AND (name, LEFT(claims, 32)) = $3 AND LOCATE(CHAR(10 USING ascii), claims) = LENGTH(claims);

-- name: not_freed
SELECT LOWER(HEX(name)), 0 FROM $1tower_lock_keys WHERE name IN ($2);

-- name: take
-- Grants the claims that `lock` drafted, each with its lease as a negative expiry. Unlike a DELETE,
-- an UPDATE that scans the table does not wait for rows that it has no use for.
SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)), COALESCE(MAX(last_grant), 0) + 1
INTO @now, @number FROM $1tower_lock_counter;
SET @number = GREATEST(@now, @number);
SELECT LOWER(HEX(name)), @number FROM $1tower_lock_keys WHERE name IN ($2) AND expires < 0;
UPDATE $1tower_lock_keys
SET claims = CONCAT(claims, ' ', @now - expires, ' ', @number, CHAR(10 USING ascii)),
    expires = @now - expires
WHERE name IN ($2) AND expires < 0;
INSERT INTO $1tower_lock_counter (slot, last_grant) VALUES ($3, @number)
ON DUPLICATE KEY UPDATE last_grant = GREATEST(last_grant, @number);

-- name: wake
-- There are no notifications: waiters poll.

-- name: commit
COMMIT;
SET SESSION wait_timeout = DEFAULT;

-- name: rollback
ROLLBACK;
SET SESSION wait_timeout = DEFAULT;

-- name: unlocked
SELECT LOWER(HEX(name)) FROM $1tower_lock_keys WHERE name IN ($2) FOR UPDATE SKIP LOCKED;

-- name: expired
SELECT LOWER(HEX(name)) FROM $1tower_lock_keys
WHERE expires <= TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) LIMIT $2;

-- name: heartbeat
SELECT 1;

-- name: take_seat
-- Gives the id of the session that still has the seat.
SELECT COALESCE(IS_USED_LOCK('$1'), 0) FROM (SELECT GET_LOCK('$1', 0) AS taken) AS seat
WHERE taken = 0;

-- name: evict
KILL CONNECTION $1;

-- name: list
SELECT LOWER(HEX(name)) FROM $1tower_lock_keys WHERE name >= $2 AND name < $3
ORDER BY name LIMIT $4;

-- name: owner
INSERT INTO $1tower_lock_keys (name, claims, expires)
VALUES ($2, '$3', TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) + $4)
ON DUPLICATE KEY UPDATE claims = VALUES(claims), expires = VALUES(expires);

-- name: guarantees
SELECT IF(@@innodb_flush_log_at_trx_commit IN (0, 2) OR (@@log_bin AND @@sync_binlog <> 1),
    'A crash can give a key two holders: set innodb_flush_log_at_trx_commit and sync_binlog to 1.',
    'Locks survive a crash or restart of the database.'),
'A failover to a replica that lags can give a key two holders.',
'Leases follow the database''s clock: a jump forward ends them early.';
