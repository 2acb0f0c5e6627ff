//! The real sale: one product's row and its orders in PostgreSQL, with durable commits.

use std::sync::Arc;

use sqlx::{Connection, PgConnection, query_as, query_scalar, raw_sql};
use tower::BoxError;

use super::{contender::Contender, tally::Figures};
use crate::peers::{spares::Spares, sql};

const BUYER: &str = "Ada";

pub struct Books {
    contender: Contender,
    connections: Arc<Spares<PgConnection>>,
}

/// Empties the books and fills the stock.
pub async fn start_sale(url: &str) {
    let mut db = PgConnection::connect(url).await.expect("PostgreSQL answers");
    raw_sql(include_str!("schema.sql")).execute(&mut db).await.expect("the tables are made");
}

/// Panics unless each order took one item, and there is one for each purchase that was counted.
pub async fn audit(url: &str, contender: &str, figures: &Figures, seconds: f64) {
    let mut db = PgConnection::connect(url).await.expect("PostgreSQL answers");
    let (taken, orders): (i64, i64) =
        query_as(include_str!("audit.sql")).fetch_one(&mut db).await.expect("the books open");
    assert_eq!(taken, orders, "the stock and the orders do not add up under `{contender}`");
    assert!(orders >= (figures.throughput * seconds) as i64, "`{contender}` lost orders");
}

impl Books {
    pub async fn open(url: &str, contender: Contender, instances: usize) -> Self {
        let each = match contender {
            Contender::RowLock { connections } | Contender::OneStatement { connections } => {
                connections
            }
            _ => 1,
        };
        let connections = sql::open(url, each * instances).await.expect("PostgreSQL answers");
        Self { contender, connections }
    }

    /// Reads the stock, awaits the payment, and commits the new stock with an order for each buyer.
    pub async fn sell(
        &self,
        fence: Option<i64>,
        buyers: usize,
        payment: impl Future<Output = ()>,
    ) -> Result<(), BoxError> {
        let mut db = self.connections.take().await;
        let orders = async {
            match self.contender {
                Contender::OneStatement { .. } => {
                    let sell = query_scalar(include_str!("sell_at_once.sql"));
                    sell.bind(BUYER).fetch_all(&mut db).await
                }
                Contender::RowLock { .. } => {
                    let mut transaction = db.begin().await?;
                    let read = query_scalar(include_str!("read_for_update.sql"));
                    let stock = read.fetch_one(&mut *transaction).await?;
                    payment.await;
                    let orders = write(&mut transaction, None, stock, buyers).await?;
                    transaction.commit().await.map(|()| orders)
                }
                _ => {
                    let read = query_scalar(include_str!("read.sql")).bind(fence);
                    let stock = read.fetch_one(&mut db).await?;
                    payment.await;
                    write(&mut db, fence, stock, buyers).await
                }
            }
        };
        let orders = orders.await;
        self.connections.put_back(db);
        if orders?.len() == buyers { Ok(()) } else { Err("the fence was stale".into()) }
    }
}

async fn write(
    db: &mut PgConnection,
    fence: Option<i64>,
    stock: i64,
    buyers: usize,
) -> sqlx::Result<Vec<i64>> {
    let write = query_scalar(include_str!("write.sql")).bind(fence).bind(stock - buyers as i64);
    write.bind(vec![BUYER; buyers]).fetch_all(db).await
}
