//! Why the shop itself says no, as `application/problem+json` like the layer's refusals.

use axum::Json;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde_json::json;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no product {0}")]
    NoSuchProduct(u64),
    #[error("product {0} is sold out")]
    SoldOut(u64),
    #[error("product {0} carries a higher fence than this request's lock, so nothing was written")]
    StaleFence(u64),
    #[error("this Idempotency-Key has placed a different order")]
    KeyReused,
    #[error("another rush is running; try again in a moment")]
    RushRunning,
    #[error("{0}")]
    Unavailable(String),
    #[error("the database failed: {0}")]
    Database(String),
}

impl From<rusqlite::Error> for Problem {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let (status, code) = match self {
            Self::Invalid(_) => (StatusCode::UNPROCESSABLE_ENTITY, "invalid"),
            Self::NoSuchProduct(_) => (StatusCode::NOT_FOUND, "no_such_product"),
            Self::SoldOut(_) => (StatusCode::GONE, "sold_out"),
            Self::StaleFence(_) => (StatusCode::CONFLICT, "stale_fence"),
            Self::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, "key_reused"),
            Self::RushRunning => (StatusCode::TOO_MANY_REQUESTS, "rush_running"),
            Self::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::Database(_) => (StatusCode::INTERNAL_SERVER_ERROR, "database"),
        };
        if matches!(self, Self::StaleFence(_) | Self::Database(_)) {
            tracing::warn!("{self}");
        }
        let body = json!({
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": code,
            "detail": self.to_string(),
        });
        (status, [(CONTENT_TYPE, "application/problem+json")], Json(body)).into_response()
    }
}
