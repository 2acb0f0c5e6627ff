-- Changes nothing if a later holder has stamped the row since it was read.
UPDATE products SET stock = :stock
WHERE id = :product AND fence = coalesce(:fence, fence)
