-- The tables of tower-lock on MySQL and MariaDB. The store needs SELECT, INSERT, UPDATE and DELETE
-- on both.

-- One row for each key in use.
CREATE TABLE IF NOT EXISTS tower_lock_keys (
    name    VARBINARY(1400) PRIMARY KEY,
    claims  LONGTEXT CHARACTER SET ascii NOT NULL,
    expires BIGINT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The highest last_grant is the counter behind every fence. Keep these rows.
CREATE TABLE IF NOT EXISTS tower_lock_counter (
    slot       SMALLINT PRIMARY KEY,
    last_grant BIGINT NOT NULL
) ENGINE = InnoDB;
