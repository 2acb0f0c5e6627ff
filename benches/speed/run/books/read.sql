-- The peers have no fence, and give NULL.
UPDATE products SET fence = coalesce($1, fence)
WHERE id = 1 AND fence <= coalesce($1, fence)
RETURNING stock
