-- Depends on no earlier read, so it stamps and checks the fence in one step.
INSERT INTO products (id, stock, fence) VALUES (:product, :stock, coalesce(:fence, 0))
ON CONFLICT (id) DO UPDATE SET stock = :stock, fence = coalesce(:fence, fence)
WHERE fence <= coalesce(:fence, fence)
