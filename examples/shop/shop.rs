//! The shop's routes, and the locks that keep them right.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tower_lock::{Hold, Key, LockLayer, Locker, key};

use crate::books::{Books, Fenced, Tally};
use crate::{problem::Problem, sold_out};

pub fn routes(shop: Arc<Shop>, locker: &Locker) -> Router {
    let (mut restock, mut buy, mut checkout) = (put(restock), post(buy), post(checkout));
    let (mut audit, mut report) = (get(audit), post(report));

    // All of the shop's locking. Routes share a lock when they name the same resource and id.
    if shop.locked {
        let product = LockLayer::new(locker, "product", key::path::<u64>("id"));
        let cart = LockLayer::new(locker, "product", key::json_each::<u64>("products"));
        let reports = LockLayer::new(locker, "reports", key::fixed("all"));
        restock = restock.route_layer(product.clone());
        buy = buy.route_layer(product.clone());
        checkout = checkout.route_layer(cart);
        audit = audit.route_layer(product.shared());
        report = report.route_layer(reports.permits(2));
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

pub struct Shop {
    pub books: Arc<Books>,
    /// Which instance this is, as written in its orders.
    pub name: String,
    /// Stands for a payment call.
    pub work: Duration,
    pub locked: bool,
}

impl Shop {
    /// Read, pause, write: right only while nobody else does the same to these products.
    async fn sell(&self, cart: Cart, hold: Option<Hold>) -> Result<Receipt, Problem> {
        cart.validate()?;
        let items: Vec<_> =
            cart.products.iter().map(|&product| fenced(product, hold.as_ref())).collect();
        let fence = items[0].fence.unwrap_or(0);

        let stocks = self.books.read_for_sale(items).await?;
        self.pause().await;
        let order = self.books.write_sale(stocks, cart.buyer, self.name.clone()).await?;
        Ok(Receipt { order, fence })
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
}

#[derive(Deserialize)]
struct Purchase {
    buyer: String,
}

#[derive(Deserialize)]
pub struct Cart {
    buyer: String,
    /// A set, so a product that is listed twice is bought once.
    pub products: BTreeSet<u64>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Receipt {
    pub order: i64,
    /// That of the product with the lowest id, or 0 under `--no-lock`.
    pub fence: i64,
}

impl Cart {
    const MAX_NAME_LEN: usize = 256;

    pub fn validate(&self) -> Result<(), Problem> {
        let fault = if self.buyer.trim().is_empty() {
            "`buyer` is empty".to_owned()
        } else if self.buyer.chars().count() > Self::MAX_NAME_LEN {
            format!("`buyer` is over {} characters", Self::MAX_NAME_LEN)
        } else if !(1..=Key::MAX_SET_LEN).contains(&self.products.len()) {
            format!("`products` must list from 1 to {} products", Key::MAX_SET_LEN)
        } else {
            return Ok(());
        };
        Err(Problem::Invalid(fault))
    }
}

async fn look(State(shop): State<Arc<Shop>>, Path(id): Path<u64>) -> Result<Json<Tally>, Problem> {
    shop.books.tally(id).await.map(Json)
}

async fn restock(
    State(shop): State<Arc<Shop>>,
    Path(id): Path<u64>,
    hold: Option<Hold>,
    Json(Sale { stock }): Json<Sale>,
) -> Result<Json<Tally>, Problem> {
    if stock < 0 {
        return Err(Problem::Invalid("`stock` is negative".to_owned()));
    }
    shop.books.restock(fenced(id, hold.as_ref()), stock).await?;
    Ok(Json(Tally { stock, sold: 0 }))
}

async fn buy(
    State(shop): State<Arc<Shop>>,
    Path(id): Path<u64>,
    hold: Option<Hold>,
    Json(Purchase { buyer }): Json<Purchase>,
) -> Result<(StatusCode, Json<Receipt>), Problem> {
    let receipt = shop.sell(Cart { buyer, products: [id].into() }, hold).await?;
    Ok((StatusCode::CREATED, Json(receipt)))
}

async fn checkout(
    State(shop): State<Arc<Shop>>,
    hold: Option<Hold>,
    Json(cart): Json<Cart>,
) -> Result<(StatusCode, Json<Receipt>), Problem> {
    Ok((StatusCode::CREATED, Json(shop.sell(cart, hold).await?)))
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
