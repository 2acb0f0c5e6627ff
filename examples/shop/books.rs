//! Products and orders, in an SQLite file that the instances share.
//!
//! A purchase reads the stock and later writes a new one. Nothing here keeps two of them apart:
//! that is the lock's job. The fence only turns away a holder whose lease ran out on the way.

use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, named_params};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tower::BoxError;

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

#[derive(Serialize)]
pub struct Product {
    /// As text, because JavaScript would round a large number.
    id: String,
    #[serde(flatten)]
    tally: Tally,
}

#[derive(Serialize)]
pub struct Order {
    id: i64,
    buyer: String,
    instance: String,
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
    pub async fn restock(&self, item: Fenced, stock: i64) -> Result<(), Problem> {
        let (id, fence) = (row_id(item.product), item.fence);
        self.write(move |db| {
            let values = named_params! { ":product": id, ":stock": stock, ":fence": fence };
            if db.prepare_cached(sql!("restock"))?.execute(values)? == 0 {
                return Err(Problem::StaleFence(item.product));
            }
            db.prepare_cached(sql!("clear_items"))?.execute([id])?;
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
                    Some(0) => Err(Problem::SoldOut(item.product)),
                    Some(stock) => Ok((item, stock)),
                    None => stock_of(db, item.product).and(Err(Problem::StaleFence(item.product))),
                }
            };
            items.into_iter().map(read).collect()
        })
        .await
    }

    /// The second half: writes each stock back, less one, with an order. Returns its number.
    pub async fn write_sale(
        &self,
        read: Vec<(Fenced, i64)>,
        buyer: String,
        instance: String,
    ) -> Result<i64, Problem> {
        self.write(move |db| {
            let order = db.prepare_cached(sql!("add_order"))?.insert([buyer, instance])?;
            for (Fenced { product, fence }, stock) in read {
                let id = row_id(product);
                let values = named_params! { ":product": id, ":stock": stock - 1, ":fence": fence };
                if db.prepare_cached(sql!("write_stock"))?.execute(values)? == 0 {
                    return Err(Problem::StaleFence(product));
                }
                db.prepare_cached(sql!("add_item"))?.execute([id, order])?;
            }
            Ok(order)
        })
        .await
    }

    pub async fn stock(&self, product: u64) -> Result<i64, Problem> {
        self.reader.run(move |db| stock_of(db, product)).await
    }

    /// The stock and the count of orders, as they stood at one moment.
    pub async fn tally(&self, product: u64) -> Result<Tally, Problem> {
        let query = move |db: &mut Connection| {
            let tally = |row: &rusqlite::Row| Ok(Tally { stock: row.get(0)?, sold: row.get(1)? });
            db.prepare_cached(sql!("tally"))?.query_row([row_id(product)], tally).optional()
        };
        self.reader.run(query).await?.ok_or(Problem::NoSuchProduct(product))
    }

    /// The first few products and the latest orders.
    pub async fn overview(&self) -> Result<(Vec<Product>, Vec<Order>), Problem> {
        let query = |db: &mut Connection| {
            let mut shelf = db.prepare_cached(sql!("shelf"))?;
            let products = shelf.query_map([], |row| {
                let id = row.get::<_, i64>(0)?.cast_unsigned().to_string();
                Ok(Product { id, tally: Tally { stock: row.get(1)?, sold: row.get(2)? } })
            })?;
            let mut latest = db.prepare_cached(sql!("latest_orders"))?;
            let orders = latest.query_map([], |row| {
                Ok(Order { id: row.get(0)?, buyer: row.get(1)?, instance: row.get(2)? })
            })?;
            Ok((products.collect::<Result<_, _>>()?, orders.collect::<Result<_, _>>()?))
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

fn stock_of(db: &Connection, product: u64) -> Result<i64, Problem> {
    let stock = db.prepare_cached(sql!("stock"))?.query_row([row_id(product)], |row| row.get(0));
    stock.optional()?.ok_or(Problem::NoSuchProduct(product))
}

/// SQLite's integers are signed, so the upper half of the ids is kept as negative numbers.
fn row_id(product: u64) -> i64 {
    product.cast_signed()
}
