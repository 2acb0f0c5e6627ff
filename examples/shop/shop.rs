//! The shop's routes, and the locks that keep them right.

use std::{sync::Arc, time::Duration};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::from_fn_with_state;
use axum::response::Result;
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use serde::{Deserialize, Serialize};
use tower_lock::{Batch, BatchError, Batched, Hold, LockLayer, Locker, Refusal, key};

use crate::books::{Books, Fenced, Tally, Till};
use crate::cart::{Cart, Purchase, Receipt, check_text};
use crate::{problem::Problem, sold_out};

pub fn routes(shop: Arc<Shop>, locker: &Locker) -> Router {
    let (mut restock, mut buy, mut checkout) = (put(restock), post(buy), post(checkout));
    let (mut audit, mut report) = (get(audit), post(report));

    // All of the shop's locking. Routes share a lock when they name the same resource and id.
    if shop.locking != Locking::Unlocked {
        let product = LockLayer::new(locker, "product", key::path::<u64>("id"));
        let cart = LockLayer::new(locker, "product", key::json_each::<u64>("products"));
        let reports = LockLayer::new(locker, "reports", key::fixed("all"));
        restock = restock.route_layer(product.clone());
        buy = buy.route_layer(product.clone());
        checkout = checkout.route_layer(cart);
        audit = audit.route_layer(product.shared());
        report = report.route_layer(reports.permits(2));
    }
    // In place of its layer, `buy` gets one hold of the same key for all the buyers who wait.
    if shop.locking == Locking::Batched {
        let shop = shop.clone();
        let sell = locker.batched("product", async move |hold, id, carts: Batch<Cart>| {
            shop.sell([id], Some(hold), |till| carts.try_map(|cart| till.ring_up(&cart))).await
        });
        buy = post(buy_in_batch).route_layer(Extension::<Sell>(sell));
    }

    // Added last, so they run first: nobody queues for a product that is gone.
    let buy = buy.route_layer(from_fn_with_state(shop.clone(), sold_out::check_product));
    let checkout = checkout.route_layer(from_fn_with_state(shop.clone(), sold_out::check_cart));

    Router::new()
        .route("/products/{id}", restock.get(look))
        .route("/products/{id}/buy", buy)
        .route("/products/{id}/audit", audit)
        .route("/checkout", checkout)
        .route("/reports", report)
        .with_state(shop)
}

/// The inner problem is one buyer's, such as "sold out". The outer one is the whole batch's.
type Sell = Batched<u64, Cart, Result<Receipt, Problem>, Problem>;

pub struct Shop {
    pub books: Arc<Books>,
    /// Which instance this is, as written in its orders.
    pub name: String,
    /// Stands for a payment call.
    pub work: Duration,
    pub locking: Locking,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Locking {
    Unlocked,
    Locked,
    Batched,
}

impl Shop {
    /// Read, pause, write: right only while nobody else does the same to these products.
    async fn sell<T: Send + 'static>(
        &self,
        products: impl IntoIterator<Item = u64>,
        hold: Option<Hold>,
        orders: impl FnOnce(&mut Till) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let items = products.into_iter().map(|product| fenced(product, hold.as_ref())).collect();
        let stocks = self.books.read_for_sale(items).await?;
        if stocks.iter().all(|&(_, stock)| stock > 0) {
            self.pause().await;
        }
        self.books.write_sale(stocks, self.name.clone(), orders).await
    }

    async fn sell_one(&self, cart: Cart, hold: Option<Hold>) -> Result<Receipt, Problem> {
        self.sell(cart.products.clone(), hold, move |till| till.ring_up(&cart)).await?
    }

    async fn pause(&self) {
        // Even a sleep of zero waits for the timer's next millisecond.
        if !self.work.is_zero() {
            tokio::time::sleep(self.work).await;
        }
    }
}

/// The hold is `None` only under `--no-lock`. A handler that always has one takes a plain `Hold`.
fn fenced(product: u64, hold: Option<&Hold>) -> Fenced {
    let fence_in = |hold: &Hold| hold.fence_of(("product", product)).expect("its route locks it");
    Fenced { product, fence: hold.map(fence_in) }
}

#[derive(Deserialize)]
struct Sale {
    stock: i64,
    name: Option<String>,
}

async fn look(State(shop): State<Arc<Shop>>, Path(id): Path<u64>) -> Result<Json<Tally>, Problem> {
    shop.books.tally(id).await.map(Json)
}

async fn restock(
    State(shop): State<Arc<Shop>>,
    Path(id): Path<u64>,
    hold: Option<Hold>,
    Json(Sale { stock, name }): Json<Sale>,
) -> Result<Json<Tally>, Problem> {
    if stock < 0 {
        return Err(Problem::Invalid("`stock` is negative".to_owned()));
    }
    name.iter().try_for_each(|name| check_text("name", name))?;
    shop.books.restock(fenced(id, hold.as_ref()), stock, name).await?;
    Ok(Json(Tally { stock, sold: 0 }))
}

async fn buy(
    State(shop): State<Arc<Shop>>,
    Path(id): Path<u64>,
    hold: Option<Hold>,
    headers: HeaderMap,
    Json(purchase): Json<Purchase>,
) -> Result<Receipt, Problem> {
    shop.sell_one(purchase.of(id).checked(&headers)?, hold).await
}

async fn buy_in_batch(
    Extension(sell): Extension<Sell>,
    Path(id): Path<u64>,
    headers: HeaderMap,
    Json(purchase): Json<Purchase>,
) -> Result<Receipt> {
    match sell.submit(id, purchase.of(id).checked(&headers)?).await {
        Ok(receipt) => Ok(receipt?),
        Err(BatchError::Failed(problem)) => Err(Problem::clone(&problem).into()),
        Err(error) => Err(Refusal::from(error).into()),
    }
}

async fn checkout(
    State(shop): State<Arc<Shop>>,
    hold: Option<Hold>,
    headers: HeaderMap,
    Json(cart): Json<Cart>,
) -> Result<Receipt, Problem> {
    shop.sell_one(cart.checked(&headers)?, hold).await
}

/// Two reads with a pause between, which add up only if nobody buys in the meantime.
async fn audit(State(shop): State<Arc<Shop>>, Path(id): Path<u64>) -> Result<Json<Tally>, Problem> {
    let stock = shop.books.stock(id).await?;
    shop.pause().await;
    let sold = shop.books.tally(id).await?.sold;
    Ok(Json(Tally { stock, sold }))
}

async fn report(State(shop): State<Arc<Shop>>) -> StatusCode {
    shop.pause().await;
    StatusCode::OK
}
