SELECT 1000000000 - stock, (SELECT count(*) FROM orders) FROM products
