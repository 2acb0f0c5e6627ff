SELECT id, name, stock, (SELECT count(*) FROM items WHERE items.product = id)
FROM products LEFT JOIN names ON names.product = id ORDER BY id LIMIT ?1
