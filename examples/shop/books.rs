//! Products and orders, in an SQLite file that the instances share.
//!
//! A purchase reads the stock and later writes a new one. Nothing here keeps two of them apart:
//! that is the lock's job. The fence only turns away a holder whose lease ran out on the way.

use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, Row, named_params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;
use tower::BoxError;

use crate::cart::{Cart, Receipt};
use crate::{problem::Problem, sqlite::Sqlite};

macro_rules! sql {
    ($name:literal) => {
        include_str!(concat!("sql/", $name, ".sql"))
    };
}

pub struct Books {
    writer: Sqlite,
    /// A second connection, so that reads never wait for another instance's write.
    reader: Sqlite,
    _temporary: Option<TempDir>,
}

/// A product with the fence of its lock, or with none when the shop runs without locks.
#[derive(Clone, Copy)]
pub struct Fenced {
    pub product: u64,
    pub fence: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Tally {
    pub stock: i64,
    pub sold: i64,
}

/// Takes the orders of one sale, against the stock as it was read.
pub struct Till<'a> {
    db: &'a Connection,
    stocks: Vec<(Fenced, i64)>,
    instance: String,
    sold: i64,
}

impl Books {
    /// Opens `file`, or else a temporary one that goes when the books are dropped.
    pub async fn open(file: Option<PathBuf>) -> Result<Self, BoxError> {
        let open = || {
            let (file, temporary) = match file {
                Some(file) => (file, None),
                None => {
                    let folder = TempDir::with_prefix("shop-")?;
                    (folder.path().join("shop.db"), Some(folder))
                }
            };
            let writer = Sqlite::open(file.clone(), sql!("schema"))?;
            let reader = Sqlite::open(file, sql!("schema"))?;
            Ok(Self { writer, reader, _temporary: temporary })
        };
        tokio::task::spawn_blocking(open).await?
    }

    /// Starts a new sale: sets the stock and forgets what the last one sold.
    pub async fn restock(
        &self,
        item: Fenced,
        stock: i64,
        name: Option<String>,
    ) -> Result<(), Problem> {
        let (id, fence) = (row_id(item.product), item.fence);
        self.write(move |db| {
            let values = named_params! { ":product": id, ":stock": stock, ":fence": fence };
            if db.prepare_cached(sql!("restock"))?.execute(values)? == 0 {
                return Err(Problem::StaleFence(item.product));
            }
            db.prepare_cached(sql!("clear_items"))?.execute([id])?;
            if let Some(name) = name {
                db.prepare_cached(sql!("set_name"))?.execute((id, name))?;
            }
            Ok(())
        })
        .await
    }

    /// The first half of a purchase: stamps each product with its fence and reads its stock.
    pub async fn read_for_sale(&self, items: Vec<Fenced>) -> Result<Vec<(Fenced, i64)>, Problem> {
        self.write(move |db| {
            let mut stamp = db.prepare_cached(sql!("stamp"))?;
            let read = |item: Fenced| {
                let values =
                    named_params! { ":product": row_id(item.product), ":fence": item.fence };
                match stamp.query_row(values, |row| row.get(0)).optional()? {
                    Some(stock) => Ok((item, stock)),
                    None => stock_of(db, item.product).and(Err(Problem::StaleFence(item.product))),
                }
            };
            items.into_iter().map(read).collect()
        })
        .await
    }

    /// The second half: takes the orders, and writes each stock back less what they bought.
    pub async fn write_sale<T: Send + 'static>(
        &self,
        stocks: Vec<(Fenced, i64)>,
        instance: String,
        orders: impl FnOnce(&mut Till) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.write(move |db| {
            let mut till = Till { db, stocks, instance, sold: 0 };
            let receipts = orders(&mut till)?;
            if till.sold > 0 {
                till.write_stocks()?;
            }
            Ok(receipts)
        })
        .await
    }

    pub async fn earlier_try(&self, cart: Cart) -> Result<Option<Receipt>, Problem> {
        self.reader.run(move |db| earlier_try(db, &cart)).await?.transpose()
    }

    pub async fn check_stock(&self, products: Vec<u64>) -> Result<(), Problem> {
        let check = |db: &Connection, product| match stock_of(db, product)? {
            0 => Err(Problem::SoldOut(product)),
            _ => Ok(()),
        };
        self.reader.run(move |db| products.into_iter().try_for_each(|it| check(db, it))).await
    }

    pub async fn stock(&self, product: u64) -> Result<i64, Problem> {
        self.reader.run(move |db| stock_of(db, product)).await
    }

    /// The stock and the count of orders, as they stood at one moment.
    pub async fn tally(&self, product: u64) -> Result<Tally, Problem> {
        let query = move |db: &mut Connection| {
            let tally = |row: &Row| Ok(Tally { stock: row.get(0)?, sold: row.get(1)? });
            db.prepare_cached(sql!("tally"))?.query_row([row_id(product)], tally).optional()
        };
        self.reader.run(query).await?.ok_or(Problem::NoSuchProduct(product))
    }

    /// For the page: the first `limit` products, how many there are, and the latest orders.
    pub async fn overview(&self, limit: u16) -> Result<Value, Problem> {
        let product = |row: &Row| {
            // As text, because JavaScript would round a large number.
            let id = row.get::<_, i64>(0)?.cast_unsigned().to_string();
            let name = row.get::<_, Option<String>>(1)?.unwrap_or_else(|| format!("Product {id}"));
            let (stock, sold): (i64, i64) = (row.get(2)?, row.get(3)?);
            Ok(json!({ "id": id, "name": name, "stock": stock, "sold": sold }))
        };
        let order = |row: &Row| {
            let (id, buyer, instance, bought): (i64, String, String, Option<String>) =
                row.try_into()?;
            Ok(json!({ "id": id, "buyer": buyer, "instance": instance, "bought": bought }))
        };
        let query = move |db: &mut Connection| {
            let mut shelf = db.prepare_cached(sql!("shelf"))?;
            let products: Value = shelf.query_map([limit], product)?.collect::<Result<_, _>>()?;
            let mut latest = db.prepare_cached(sql!("latest_orders"))?;
            let orders: Value = latest.query_map([], order)?.collect::<Result<_, _>>()?;
            let total: i64 = db.query_row(sql!("count_products"), [], |row| row.get(0))?;
            Ok(json!({ "products": products, "total": total, "orders": orders }))
        };
        self.reader.run(query).await
    }

    /// Runs `steps` in a transaction, which an error rolls back.
    async fn write<T: Send + 'static>(
        &self,
        steps: impl FnOnce(&Connection) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let job = |db: &mut Connection| {
            let transaction = db.transaction()?;
            let result = steps(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        self.writer.run(job).await
    }
}

impl Till<'_> {
    /// Sells one of each product. The inner problem is this buyer's; the outer one undoes the sale.
    pub fn ring_up(&mut self, cart: &Cart) -> Result<Result<Receipt, Problem>, Problem> {
        if let Some(answer) = earlier_try(self.db, cart)? {
            return Ok(answer);
        }
        if let Some((gone, _)) = self.stocks.iter().find(|&&(_, stock)| stock == self.sold) {
            return Ok(Err(Problem::SoldOut(gone.product)));
        }
        let (db, fence) = (self.db, self.stocks[0].0.fence.unwrap_or(0));
        let order = db.prepare_cached(sql!("add_order"))?.insert([&cart.buyer, &self.instance])?;
        for &product in &cart.products {
            db.prepare_cached(sql!("add_item"))?.execute([row_id(product), order])?;
        }
        let key = cart.request_key.as_ref().map(|key| key.as_bytes());
        db.prepare_cached(sql!("add_receipt"))?.execute((order, row_ids(cart), fence, key))?;
        self.sold += 1;
        Ok(Ok(Receipt { order, fence }))
    }

    fn write_stocks(&self) -> Result<(), Problem> {
        for &(Fenced { product, fence }, stock) in &self.stocks {
            let (id, stock) = (row_id(product), stock - self.sold);
            let values = named_params! { ":product": id, ":stock": stock, ":fence": fence };
            if self.db.prepare_cached(sql!("write_stock"))?.execute(values)? == 0 {
                return Err(Problem::StaleFence(product));
            }
        }
        Ok(())
    }
}

/// The answer to a cart whose key has already placed an order.
fn earlier_try(db: &Connection, cart: &Cart) -> rusqlite::Result<Option<Result<Receipt, Problem>>> {
    let Some(key) = &cart.request_key else { return Ok(None) };
    let answer = |row: &Row| {
        let (order, fence, is_same_cart): (_, _, bool) = row.try_into()?;
        Ok(is_same_cart.then_some(Receipt { order, fence }).ok_or(Problem::KeyReused))
    };
    let values = (key.as_bytes(), &cart.buyer, row_ids(cart));
    db.prepare_cached(sql!("earlier_try"))?.query_row(values, answer).optional()
}

fn row_ids(cart: &Cart) -> String {
    Value::from_iter(cart.products.iter().copied().map(row_id)).to_string()
}

fn stock_of(db: &Connection, product: u64) -> Result<i64, Problem> {
    let stock = db.prepare_cached(sql!("stock"))?.query_row([row_id(product)], |row| row.get(0));
    stock.optional()?.ok_or(Problem::NoSuchProduct(product))
}

/// SQLite's integers are signed, so the upper half of the ids is kept as negative numbers.
fn row_id(product: u64) -> i64 {
    product.cast_signed()
}
