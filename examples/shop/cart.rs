//! What a buyer asks for, and what they get.

use std::collections::BTreeSet;

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use tower_lock::Key;

use crate::problem::Problem;

const MAX_TEXT_LEN: usize = 256;

/// The body of a request for one product, which its path names.
#[derive(Deserialize)]
pub struct Purchase {
    buyer: String,
}

#[derive(Clone, Deserialize)]
pub struct Cart {
    pub buyer: String,
    /// A set, so a product that is listed twice is bought once.
    pub products: BTreeSet<u64>,
    /// The `Idempotency-Key`. All the requests that bear one key make one order.
    #[serde(skip)]
    pub request_key: Option<HeaderValue>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Receipt {
    pub order: i64,
    /// That of the product with the lowest id, or 0 under `--no-lock`.
    pub fence: i64,
}

impl Purchase {
    pub fn of(self, product: u64) -> Cart {
        Cart { buyer: self.buyer, products: [product].into(), request_key: None }
    }
}

impl Cart {
    /// Checks the cart, and adds the key that its request bears.
    pub fn checked(mut self, headers: &HeaderMap) -> Result<Self, Problem> {
        check_text("buyer", &self.buyer)?;
        if !(1..=Key::MAX_SET_LEN).contains(&self.products.len()) {
            let fault = format!("`products` must list from 1 to {} products", Key::MAX_SET_LEN);
            return Err(Problem::Invalid(fault));
        }
        self.request_key = headers.get("idempotency-key").cloned();
        if let Some(key) = &self.request_key {
            check_text("Idempotency-Key", &String::from_utf8_lossy(key.as_bytes()))?;
        }
        Ok(self)
    }
}

impl IntoResponse for Receipt {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self)).into_response()
    }
}

pub fn check_text(field: &str, text: &str) -> Result<(), Problem> {
    if text.trim().is_empty() {
        Err(Problem::Invalid(format!("`{field}` is empty")))
    } else if text.chars().count() > MAX_TEXT_LEN {
        Err(Problem::Invalid(format!("`{field}` is over {MAX_TEXT_LEN} characters")))
    } else {
        Ok(())
    }
}
