SELECT stock FROM products WHERE id = ?1
