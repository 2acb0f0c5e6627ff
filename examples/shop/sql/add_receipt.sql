INSERT INTO receipts (order_id, products, fence, request_key) VALUES (?1, ?2, ?3, ?4)
