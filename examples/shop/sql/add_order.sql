INSERT INTO orders (buyer, instance) VALUES (?1, ?2)
