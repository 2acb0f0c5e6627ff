-- The tables of tower-lock on PostgreSQL. The store needs SELECT, INSERT, UPDATE and DELETE on both.

-- One row for each key in use. Half-empty pages let updates stay on their page, and the free space
-- is kept because giving it back would lock the whole table.
CREATE TABLE IF NOT EXISTS tower_lock_keys (
    name    bytea  PRIMARY KEY,
    claims  text   NOT NULL,
    expires bigint NOT NULL
) WITH (fillfactor = 50, vacuum_truncate = false);

-- The highest last_grant is the counter behind every fence. Keep these rows.
CREATE TABLE IF NOT EXISTS tower_lock_counter (
    slot       smallint PRIMARY KEY,
    last_grant bigint   NOT NULL
) WITH (vacuum_truncate = false);
