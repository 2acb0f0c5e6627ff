//! Answers the buyers who need not queue: their product is gone, or their order is already placed.
//!
//! These checks take no lock, so either can still happen behind them. The purchase looks again.
//!
//! The body is read first. An HTTP/1 connection whose request is answered unread cannot be kept.

use std::{sync::Arc, time::Duration};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Path, Request, State, rejection::PathRejection};
use axum::http::header::CONNECTION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response, Result};
use tower_lock::{Cause, Refusal};

use crate::cart::{Cart, Purchase, Receipt};
use crate::{problem::Problem, shop::Shop};

const BODY_TIME_LIMIT: Duration = Duration::from_secs(20);

pub async fn check_product(
    State(shop): State<Arc<Shop>>,
    product: Result<Path<u64>, PathRejection>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let body = read(body).await?;
    let Path(product) = product.map_err(|why| Refusal::new(Cause::KeyInvalid, why.body_text()))?;
    let purchase = Json::<Purchase>::from_bytes(&body).ok();
    let cart = purchase.and_then(|Json(it)| it.of(product).checked(&head.headers).ok());
    Ok(match check(&shop, [product], cart).await? {
        Some(receipt) => receipt.into_response(),
        None => next.run(Request::from_parts(head, body.into())).await,
    })
}

pub async fn check_cart(
    State(shop): State<Arc<Shop>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let body = read(body).await?;
    // What is malformed passes on, to whatever says what is wrong with it.
    if let Ok(Json(cart)) = Json::<Cart>::from_bytes(&body)
        && let Ok(cart) = cart.checked(&head.headers)
        && let Some(receipt) = check(&shop, cart.products.clone(), Some(cart)).await?
    {
        return Ok(receipt.into_response());
    }
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

/// Gives the receipt of an earlier try, or else checks that all the products are in stock.
async fn check(
    shop: &Shop,
    products: impl IntoIterator<Item = u64>,
    cart: Option<Cart>,
) -> Result<Option<Receipt>, Problem> {
    // The stock first: the earlier try may take the last item between the two reads.
    let in_stock = shop.books.check_stock(products.into_iter().collect()).await;
    if let Some(cart) = cart.filter(|cart| cart.request_key.is_some())
        && let Some(receipt) = shop.books.earlier_try(cart).await?
    {
        return Ok(Some(receipt));
    }
    in_stock.map(|()| None)
}

async fn read(body: Body) -> Result<Bytes> {
    let reading = Bytes::from_request(Request::new(body), &());
    let refusal = match tokio::time::timeout(BODY_TIME_LIMIT, reading).await {
        Ok(Ok(bytes)) => return Ok(bytes),
        Ok(Err(rejection)) => rejection.into_response(),
        Err(_) => Refusal::new(Cause::BodyTimeout, "the body came too slowly").into_response(),
    };
    Err(([(CONNECTION, "close")], refusal).into())
}
