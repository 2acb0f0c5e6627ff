//! Turns buyers away before they queue for a product that is gone.
//!
//! These checks take no lock, so a product can still sell out behind them. The purchase reads the
//! stock again.

use std::{sync::Arc, time::Duration};

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Path, Request, State, rejection::PathRejection};
use axum::middleware::Next;
use axum::response::{Response, Result};
use tower_lock::{Cause, Refusal};

use crate::problem::Problem;
use crate::shop::{Cart, Shop};

const BODY_TIME_LIMIT: Duration = Duration::from_secs(20);

pub async fn check_product(
    State(shop): State<Arc<Shop>>,
    product: Result<Path<u64>, PathRejection>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    // What is malformed passes on to the lock layer, which says what is wrong with it.
    if let Ok(Path(product)) = product {
        in_stock(&shop, product).await?;
    }
    Ok(next.run(request).await)
}

pub async fn check_cart(
    State(shop): State<Arc<Shop>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let body = tokio::time::timeout(BODY_TIME_LIMIT, Bytes::from_request(Request::new(body), &()));
    let body =
        body.await.map_err(|_| Refusal::new(Cause::BodyTimeout, "the body came too slowly"))??;
    if let Ok(Json(cart)) = Json::<Cart>::from_bytes(&body)
        && cart.validate().is_ok()
    {
        for product in cart.products {
            in_stock(&shop, product).await?;
        }
    }
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

async fn in_stock(shop: &Shop, product: u64) -> Result<(), Problem> {
    match shop.books.stock(product).await? {
        0 => Err(Problem::SoldOut(product)),
        _ => Ok(()),
    }
}
