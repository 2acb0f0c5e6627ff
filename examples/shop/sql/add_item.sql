INSERT INTO items (product, order_id) VALUES (?1, ?2)
