DELETE FROM items WHERE product = ?1
