-- A statement of the last run may still be on its way.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND pid <> pg_backend_pid();

DROP TABLE IF EXISTS products, orders;
CREATE TABLE products (id int PRIMARY KEY, stock bigint NOT NULL, fence bigint NOT NULL);
CREATE TABLE orders (id bigserial PRIMARY KEY, product int NOT NULL, buyer text NOT NULL);
INSERT INTO products VALUES (1, 1000000000, 0);
