SELECT id, stock, (SELECT count(*) FROM items WHERE product = id)
FROM products ORDER BY id LIMIT 12
