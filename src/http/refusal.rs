//! Why the layer answered in the handler's place, and how that answer is written.

use std::fmt;

use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::Error;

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
            Self::Misconfigured => (StatusCode::INTERNAL_SERVER_ERROR, "lock_misconfigured", 13),
            Self::KeyMissing => (StatusCode::BAD_REQUEST, "key_missing", 3),
            Self::KeyRepeated => (StatusCode::BAD_REQUEST, "key_repeated", 3),
            Self::KeyInvalid => (StatusCode::BAD_REQUEST, "key_invalid", 3),
            Self::BodyUnreadable => (StatusCode::BAD_REQUEST, "body_unreadable", 3),
            Self::BodyTimeout => (StatusCode::REQUEST_TIMEOUT, "body_timeout", 4),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", 8),
            Self::BodyUnsupported => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "body_unsupported", 3),
            Self::Rejected => (StatusCode::FORBIDDEN, "rejected", 9),
        }
    }

    fn passes_with_time(self) -> bool {
        matches!(self, Self::Busy | Self::Overloaded | Self::Unavailable | Self::ShuttingDown)
    }
}

/// An answer that the layer gives in the handler's place.
///
/// It is written as `application/problem+json`, or as a `grpc-status` for a gRPC request, unless
/// [`LockLayer::on_refusal`](super::LockLayer::on_refusal) writes it otherwise. The response also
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
    grpc: bool,
    detail: Box<str>,
    error: Option<Box<Error>>,
}

impl Refusal {
    /// A refusal whose detail the client gets to read. The detail is cut at 512 bytes.
    pub fn new(cause: Cause, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_LEN));
        Self { cause, status: cause.row().0, grpc: false, detail: detail.into(), error: None }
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

    /// Whether the refused request was a gRPC call.
    pub fn is_grpc(&self) -> bool {
        self.grpc
    }

    /// The default response.
    pub fn to_response(&self) -> Response<String> {
        let mut response = if self.grpc { self.grpc_response() } else { self.problem_response() };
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
            .header(header::CONTENT_TYPE, "application/problem+json")
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
            .body(problem.to_string())
            .expect("the headers are constant")
    }

    fn grpc_response(&self) -> Response<String> {
        let message = self.to_string();
        Response::builder()
            .header(header::CONTENT_TYPE, "application/grpc")
            .header("grpc-status", self.cause.row().2)
            .header("grpc-message", utf8_percent_encode(message.trim(), GRPC_MESSAGE).to_string())
            .body(String::new())
            .expect("the message is percent-encoded")
    }

    /// A wiring mistake, logged with its fix.
    pub(super) fn misconfigured(fix: impl Into<String>) -> Self {
        let refusal = Self::new(Cause::Misconfigured, fix);
        tracing::error!("{}", refusal.detail);
        refusal
    }

    #[cfg(feature = "axum")]
    pub(super) fn answering(self, request: &HeaderMap) -> Self {
        self.with_grpc(is_grpc(request))
    }

    pub(super) fn with_grpc(self, grpc: bool) -> Self {
        Self { grpc, ..self }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let refusal = match &error {
            Error::Busy => Self::new(Cause::Busy, "another request holds the resource"),
            Error::Overloaded => Self::new(Cause::Overloaded, "too many requests are waiting"),
            Error::Unavailable(_) => Self::new(Cause::Unavailable, "the lock store is unavailable"),
            Error::ShuttingDown => Self::new(Cause::ShuttingDown, "the server is shutting down"),
            Error::Lost => Self::new(
                Cause::Lost,
                "the lock was lost before the request finished, so its outcome is unknown",
            ),
            Error::InvalidKey(_) => Self::new(Cause::KeyInvalid, error.to_string()),
            _ => Self::misconfigured(error.to_string()),
        };
        Self { error: Some(Box::new(error)), ..refusal }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.cause.code(), self.detail)
    }
}

impl std::error::Error for Refusal {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error().map(|error| error as _)
    }
}

pub(super) fn is_grpc(request: &HeaderMap) -> bool {
    const GRPC: &[u8] = b"application/grpc";
    let content_type = request.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    content_type.and_then(|text| text.split_at_checked(GRPC.len())).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(GRPC) && matches!(rest, [] | [b'+' | b';' | b' ', ..])
    })
}
