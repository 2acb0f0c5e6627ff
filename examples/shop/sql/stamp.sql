-- Reads the stock and stamps the fence, which shuts out every earlier holder from here on.
-- The fence is NULL only when the shop runs without its locks.
UPDATE products SET fence = coalesce(:fence, fence)
WHERE id = :product AND fence <= coalesce(:fence, fence)
RETURNING stock
