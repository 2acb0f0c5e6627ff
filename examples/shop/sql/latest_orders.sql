SELECT id, buyer, instance FROM orders ORDER BY id DESC LIMIT 5
