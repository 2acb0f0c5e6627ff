SELECT id, fence, buyer = ?2 AND products = ?3
FROM receipts JOIN orders ON id = order_id WHERE request_key = ?1
