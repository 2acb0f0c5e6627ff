//! Why the layer answered in the handler's place, and how that answer is written.

use std::fmt;

use http::{HeaderValue, Response, StatusCode, header, request::Parts};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::protocol::Protocol;
use crate::{Error, store::StoreError};

/// A detail may quote what the client sent, which can be as long as a body.
const MAX_DETAIL_LEN: usize = 512;

/// The bytes that the gRPC protocol wants percent-encoded in `grpc-message`.
const GRPC_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// Why a request was refused. Each variant gives its status, its code and its `grpc-status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The key stayed taken for the whole wait. 409, `lock_busy`, `ABORTED`.
    Busy,
    /// Too many requests wait, or their bodies fill the buffer. 503, `lock_overloaded`,
    /// `RESOURCE_EXHAUSTED`.
    Overloaded,
    /// The store is down, silent or misconfigured. 503, `lock_unavailable`, `UNAVAILABLE`.
    Unavailable,
    /// The locker is shutting down. 503, `lock_shutting_down`, `UNAVAILABLE`.
    ShuttingDown,
    /// The lock was lost under the handler, so the outcome is unknown. 500, `lock_lost`, `UNKNOWN`.
    Lost,
    /// The token names no live reservation. 410, `token_stale`, `FAILED_PRECONDITION`.
    StaleToken,
    /// The server is wired wrongly. 500, `lock_misconfigured`, `INTERNAL`.
    Misconfigured,
    /// The request has no id. 400, `key_missing`, `INVALID_ARGUMENT`.
    KeyMissing,
    /// The request gives its id more than once. 400, `key_repeated`, `INVALID_ARGUMENT`.
    KeyRepeated,
    /// The id does not parse or is too long, or there are too many. 400, `key_invalid`,
    /// `INVALID_ARGUMENT`.
    KeyInvalid,
    /// The body broke off. 400, `body_unreadable`, `INVALID_ARGUMENT`.
    BodyUnreadable,
    /// The body did not arrive in time. 408, `body_timeout`, `DEADLINE_EXCEEDED`.
    BodyTimeout,
    /// The id is in a body that is over the limit. 413, `body_too_large`, `RESOURCE_EXHAUSTED`.
    BodyTooLarge,
    /// The id is in a body of another type or encoding. 415, `body_unsupported`,
    /// `INVALID_ARGUMENT`.
    BodyUnsupported,
    /// An extractor of yours turned the request away. 403, `rejected`, `FAILED_PRECONDITION`.
    Rejected,
    /// The function of the request's batch failed or panicked. 500, `batch_failed`, `INTERNAL`.
    BatchFailed,
}

impl Cause {
    /// The stable name that clients see as `code`.
    pub fn code(self) -> &'static str {
        self.row().1
    }

    fn row(self) -> (StatusCode, &'static str, u16) {
        match self {
            Self::Busy => (StatusCode::CONFLICT, "lock_busy", 10),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "lock_overloaded", 8),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "lock_unavailable", 14),
            Self::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "lock_shutting_down", 14),
            Self::Lost => (StatusCode::INTERNAL_SERVER_ERROR, "lock_lost", 2),
            Self::StaleToken => (StatusCode::GONE, "token_stale", 9),
            Self::Misconfigured => (StatusCode::INTERNAL_SERVER_ERROR, "lock_misconfigured", 13),
            Self::KeyMissing => (StatusCode::BAD_REQUEST, "key_missing", 3),
            Self::KeyRepeated => (StatusCode::BAD_REQUEST, "key_repeated", 3),
            Self::KeyInvalid => (StatusCode::BAD_REQUEST, "key_invalid", 3),
            Self::BodyUnreadable => (StatusCode::BAD_REQUEST, "body_unreadable", 3),
            Self::BodyTimeout => (StatusCode::REQUEST_TIMEOUT, "body_timeout", 4),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", 8),
            Self::BodyUnsupported => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "body_unsupported", 3),
            Self::Rejected => (StatusCode::FORBIDDEN, "rejected", 9),
            Self::BatchFailed => (StatusCode::INTERNAL_SERVER_ERROR, "batch_failed", 13),
        }
    }

    pub(super) fn is_failure_of_body(self) -> bool {
        matches!(self, Self::BodyUnreadable | Self::BodyTimeout)
    }

    fn passes_with_time(self) -> bool {
        matches!(self, Self::Busy | Self::Overloaded | Self::Unavailable | Self::ShuttingDown)
    }
}

/// An answer that the layer gives in the handler's place.
///
/// It is written as `application/problem+json`, or as a `grpc-status` for a gRPC request, unless
/// a [`RefusalLayer`](super::RefusalLayer) writes it otherwise. The response of a lock layer also
/// carries it as an extension, for outer layers.
///
/// ```
/// use tower_lock::{Error, Refusal};
///
/// let response = Refusal::from(Error::Busy).to_response();
/// assert_eq!(response.status(), 409);
/// assert_eq!(response.headers()["retry-after"], "1");
/// assert!(response.body().contains(r#""code":"lock_busy""#));
/// ```
#[derive(Clone, Debug)]
pub struct Refusal {
    cause: Cause,
    status: StatusCode,
    protocol: Protocol,
    detail: Box<str>,
    error: Option<Box<Error>>,
}

/// Marks a response that a [`RefusalLayer`](super::RefusalLayer) may write anew.
#[derive(Clone)]
pub(super) struct InDefaultFormat(pub Refusal);

impl Refusal {
    /// A refusal whose detail the client gets to read. The detail is cut at 512 bytes.
    pub fn new(cause: Cause, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        let end = (0..=MAX_DETAIL_LEN).rfind(|&end| detail.is_char_boundary(end));
        detail.truncate(end.unwrap_or_default());
        Self {
            cause,
            status: cause.row().0,
            protocol: Protocol::Http,
            detail: detail.into(),
            error: None,
        }
    }

    /// Sets the HTTP status. Default: that of the cause.
    #[must_use]
    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Why the request was refused.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The cause in words. It may quote the request, so escape it if you put it in a page.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// The locker's error, if that is what refused. It may name servers: keep it from clients.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }

    /// Whether the refused request was a gRPC or gRPC-web call.
    pub fn is_grpc(&self) -> bool {
        self.protocol.is_grpc()
    }

    /// The default response.
    pub fn to_response(&self) -> Response<String> {
        let mut response =
            if self.is_grpc() { self.grpc_response() } else { self.problem_response() };
        if self.cause.passes_with_time() {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }

    fn problem_response(&self) -> Response<String> {
        let problem = serde_json::json!({
            "title": self.status.canonical_reason().unwrap_or_default(),
            "status": self.status.as_u16(),
            "code": self.cause.code(),
            "detail": self.detail(),
        });
        Response::builder()
            .status(self.status)
            .header(header::CONTENT_TYPE, self.protocol.content_type())
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
            .extension(InDefaultFormat(self.clone()))
            .body(problem.to_string())
            .expect("the headers are constant")
    }

    fn grpc_response(&self) -> Response<String> {
        let message = self.to_string();
        Response::builder()
            .header(header::CONTENT_TYPE, self.protocol.content_type())
            .header("grpc-status", self.cause.row().2)
            .header("grpc-message", utf8_percent_encode(message.trim(), GRPC_MESSAGE).to_string())
            .body(String::new())
            .expect("the message is percent-encoded")
    }

    pub(super) fn misconfigured(fix: impl Into<String>) -> Self {
        Self::new(Cause::Misconfigured, fix)
    }

    pub(super) fn never_on_grpc(place: &str) -> Self {
        Self::misconfigured(format!(
            "the lock's id is in the {place}, where that of a gRPC call cannot be read: take it \
             from the metadata with `key::header`, or call `locker.lock(..).run(..)` in the method"
        ))
    }

    /// Fits the refusal to its request. A wiring mistake is logged, with its route.
    pub(super) fn answering(mut self, request: &Parts) -> Self {
        if self.cause == Cause::Misconfigured {
            let detail = format!("{} (route: {} {})", self.detail, request.method, route(request));
            self.detail = Self::misconfigured(detail).detail;
            self.log_mistake();
        }
        self.in_protocol(Protocol::of(&request.headers))
    }

    pub(super) fn in_protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// The one cause that the detail does not tell.
    fn store_error(&self) -> Option<&StoreError> {
        match self.error()? {
            Error::Unavailable(cause) => Some(cause),
            _ => None,
        }
    }

    fn log_mistake(&self) {
        if self.cause == Cause::Misconfigured {
            tracing::error!(fix = ?self.detail, "a lock is wired wrongly");
        }
    }

    pub(super) fn of(error: Error) -> Self {
        let refusal = match &error {
            Error::Busy => Self::new(Cause::Busy, "another request holds the resource"),
            Error::Overloaded => Self::new(Cause::Overloaded, "too many requests are waiting"),
            Error::Unavailable(_) => Self::new(Cause::Unavailable, "the lock store is unavailable"),
            Error::ShuttingDown => Self::new(Cause::ShuttingDown, "the server is shutting down"),
            Error::Lost => Self::new(
                Cause::Lost,
                "the lock was lost before the request finished, so its outcome is unknown",
            ),
            Error::StaleToken => Self::new(Cause::StaleToken, error.to_string()),
            Error::InvalidKey(_) => Self::new(Cause::KeyInvalid, error.to_string()),
            _ => Self::misconfigured(error.to_string()),
        };
        Self { error: Some(Box::new(error)), ..refusal }
    }
}

/// The route's pattern where a router has matched one, and otherwise the path.
fn route(request: &Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(matched) = request.extensions.get::<axum::extract::MatchedPath>() {
        return matched.as_str();
    }
    request.uri.path()
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let refusal = Self::of(error);
        refusal.log_mistake();
        refusal
    }
}

/// The status that the layer would give, without the store's own words, which become its source.
#[cfg(feature = "tonic")]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let refusal = Refusal::from(error);
        let mut status = Self::new(i32::from(refusal.cause.row().2).into(), refusal.to_string());
        if let Some(cause) = refusal.store_error() {
            status.set_source(std::sync::Arc::new(cause.clone()));
        }
        status
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.cause.code(), self.detail)
    }
}

impl std::error::Error for Refusal {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.store_error().map(|error| error as _)
    }
}
