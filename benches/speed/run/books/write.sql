WITH product AS (
    UPDATE products SET stock = $2 WHERE id = 1 AND fence = coalesce($1, fence) RETURNING id
)
INSERT INTO orders (product, buyer) SELECT id, buyer FROM product, unnest($3::text[]) AS buyer
RETURNING id
