SELECT orders.id, buyer, instance, (
    SELECT group_concat(coalesce(name, printf('Product %llu', value)), ', ')
    FROM json_each(products) LEFT JOIN names ON product = value
)
FROM orders LEFT JOIN receipts ON order_id = orders.id ORDER BY orders.id DESC LIMIT 5
