//! Serves the page, and the two calls that only the page makes.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use axum::extract::{Query, State};
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::sandbox::{Comparison, Sandbox};
use crate::{problem::Problem, rush::Plan, shop::Shop};

struct Page {
    shop: Arc<Shop>,
    sandbox: Sandbox,
    one_rush: Semaphore,
}

pub fn routes(shop: Arc<Shop>, sandbox: Sandbox) -> Router {
    Router::new()
        .route("/", file("text/html", include_str!("page/index.html")))
        .route("/page/style.css", file("text/css", include_str!("page/style.css")))
        .route("/page/dom.js", file("text/javascript", include_str!("page/dom.js")))
        .route("/page/api.js", file("text/javascript", include_str!("page/api.js")))
        .route("/page/product.js", file("text/javascript", include_str!("page/product.js")))
        .route("/page/shelf.js", file("text/javascript", include_str!("page/shelf.js")))
        .route("/page/rush.js", file("text/javascript", include_str!("page/rush.js")))
        .route("/page/overview", get(overview))
        .route("/page/rush", post(rush))
        .with_state(Arc::new(Page { shop, sandbox, one_rush: Semaphore::new(1) }))
}

fn file(media_type: &str, text: &'static str) -> MethodRouter<Arc<Page>> {
    let headers = [
        (CONTENT_TYPE, format!("{media_type}; charset=utf-8")),
        (CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:".to_owned()),
    ];
    get(async move || (headers, text))
}

#[derive(Deserialize)]
struct Shelf {
    limit: u16,
}

async fn overview(
    State(page): State<Arc<Page>>,
    Query(Shelf { limit }): Query<Shelf>,
) -> Result<Json<Value>, Problem> {
    let mut overview = page.shop.books.overview(limit).await?;
    overview["instance"] = json!(page.shop.name);
    overview["store"] = json!(page.sandbox.scheme());
    overview["locking"] = json!(page.shop.locking);
    Ok(Json(overview))
}

#[derive(Deserialize)]
struct Crowd {
    buyers: u16,
    stock: u16,
    work_ms: u16,
}

async fn rush(
    State(page): State<Arc<Page>>,
    Json(Crowd { buyers, stock, work_ms }): Json<Crowd>,
) -> Result<Json<Comparison>, Problem> {
    within("buyers", buyers, 1..=1000)?;
    within("stock", stock, 1..=1000)?;
    within("work_ms", work_ms, 0..=50)?;
    let _running = page.one_rush.try_acquire().map_err(|_| Problem::RushRunning)?;
    let plan = Plan { product: 1, stock: stock.into(), buyers: buyers.into(), concurrency: buyers };
    let comparison = page.sandbox.compare(plan, Duration::from_millis(work_ms.into())).await;
    comparison.map(Json).map_err(|error| Problem::Unavailable(error.to_string()))
}

fn within(field: &str, value: u16, range: RangeInclusive<u16>) -> Result<(), Problem> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Problem::Invalid(format!("`{field}` must be from {} to {}", range.start(), range.end())))
}
