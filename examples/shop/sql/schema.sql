-- Instances read while one writes, and a commit does not wait for the disk.
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;

CREATE TABLE IF NOT EXISTS products (
    id    INTEGER PRIMARY KEY,
    stock INTEGER NOT NULL,
    fence INTEGER NOT NULL -- the highest that has touched this row
);

CREATE TABLE IF NOT EXISTS orders (
    id       INTEGER PRIMARY KEY,
    buyer    TEXT NOT NULL,
    instance TEXT NOT NULL
);

-- What each order bought in a product's current sale.
CREATE TABLE IF NOT EXISTS items (
    product  INTEGER NOT NULL,
    order_id INTEGER NOT NULL,
    PRIMARY KEY (product, order_id)
) WITHOUT ROWID;

-- What each order's buyer was told, for the list of orders and for a request that is repeated.
CREATE TABLE IF NOT EXISTS receipts (
    order_id    INTEGER PRIMARY KEY,
    products    TEXT NOT NULL, -- a JSON array of row ids
    fence       INTEGER NOT NULL,
    request_key BLOB UNIQUE
);

CREATE TABLE IF NOT EXISTS names (
    product INTEGER PRIMARY KEY,
    name    TEXT NOT NULL
);
