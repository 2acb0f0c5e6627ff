//! Serves the page, and the two calls that only the page makes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::sandbox::{Comparison, Crowd, Sandbox};
use crate::{problem::Problem, shop::Shop};

struct Page {
    shop: Arc<Shop>,
    sandbox: Sandbox,
}

pub fn routes(shop: Arc<Shop>, sandbox: Sandbox) -> Router {
    Router::new()
        .route("/", file("text/html", include_str!("page/index.html")))
        .route("/page/style.css", file("text/css", include_str!("page/style.css")))
        .route("/page/dom.js", file("text/javascript", include_str!("page/dom.js")))
        .route("/page/shelf.js", file("text/javascript", include_str!("page/shelf.js")))
        .route("/page/rush.js", file("text/javascript", include_str!("page/rush.js")))
        .route("/page/overview", get(overview))
        .route("/page/rush", post(rush))
        .with_state(Arc::new(Page { shop, sandbox }))
}

fn file(media_type: &str, text: &'static str) -> MethodRouter<Arc<Page>> {
    let headers = [
        (CONTENT_TYPE, format!("{media_type}; charset=utf-8")),
        (CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:".to_owned()),
    ];
    get(async move || (headers, text))
}

async fn overview(State(page): State<Arc<Page>>) -> Result<Json<Value>, Problem> {
    let (products, orders) = page.shop.books.overview().await?;
    Ok(Json(json!({
        "instance": page.shop.name,
        "store": page.sandbox.scheme(),
        "locked": page.shop.locked,
        "products": products,
        "orders": orders,
    })))
}

async fn rush(
    State(page): State<Arc<Page>>,
    Json(crowd): Json<Crowd>,
) -> Result<Json<Comparison>, Problem> {
    page.sandbox.compare(crowd).await.map(Json)
}
