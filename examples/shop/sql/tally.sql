SELECT stock, (SELECT count(*) FROM items WHERE product = id) FROM products WHERE id = ?1
