INSERT OR REPLACE INTO names (product, name) VALUES (?1, ?2)
