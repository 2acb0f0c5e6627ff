WITH product AS (UPDATE products SET stock = stock - 1 WHERE id = 1 AND stock > 0 RETURNING id)
INSERT INTO orders (product, buyer) SELECT id, $1 FROM product
RETURNING id
