//! Receives the request's body before the lock is taken, so that a slow client holds no key.
//!
//! The request keeps its type, which is what lets one layer fit every server. Only a body that can
//! be recognised through [`Any`] and built again is read.

use std::{
    any::{Any, type_name},
    error::Error,
    iter, mem,
    sync::{
        Arc, Once,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, header};
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError};
use tower::BoxError;

use super::{Body, Cause, Refusal};

const WRAP_THE_BODY: &str =
    "put `.map_request(|request| request.map(tower_lock::Body::new))` before the layer";

/// A layer's limits on request bodies, and what it has buffered.
#[derive(Clone, Debug)]
pub(super) struct ReadAhead {
    pub limit: usize,
    pub timeout: Duration,
    pub max_buffered: usize,
    buffered: Arc<AtomicUsize>,
    warned: Arc<Once>,
}

/// The request's body, as far as an extractor can see it.
pub(super) enum Content {
    Whole(Bytes),
    TooLarge { limit: usize },
    Grpc,
    Opaque { body_type: &'static str },
}

/// Bytes counted against [`ReadAhead::max_buffered`] until this is dropped.
pub(super) struct Charge {
    buffered: Arc<AtomicUsize>,
    len: usize,
}

impl Default for ReadAhead {
    fn default() -> Self {
        Self {
            limit: 2 << 20,
            timeout: Duration::from_secs(20),
            max_buffered: 128 << 20,
            buffered: Arc::default(),
            warned: Arc::new(Once::new()),
        }
    }
}

impl ReadAhead {
    /// Reads `body` up to the limit, and leaves an equal body in its place.
    pub async fn read<B>(&self, body: &mut B, holds_key: bool) -> Result<Content, Refusal>
    where
        B: http_body::Body + 'static,
    {
        let refused_anyway = holds_key && body.size_hint().lower() > self.limit as u64;
        if refused_anyway || self.limit == 0 {
            return Ok(Content::TooLarge { limit: self.limit });
        }
        let Some(source) = take(body) else {
            let body_type = type_name::<B>();
            self.warned.call_once(|| {
                tracing::warn!(
                    "a `{body_type}` cannot be read ahead, so a slow client holds its lock while \
                     it sends: {WRAP_THE_BODY}"
                );
            });
            return Ok(Content::Opaque { body_type });
        };
        let Ok(read) = tokio::time::timeout(self.timeout, self.buffer(source)).await else {
            let detail = format!("the body did not arrive within {:?}", self.timeout);
            return Err(Refusal::new(Cause::BodyTimeout, detail));
        };
        let (rebuilt, content) = read?;
        replace(body, rebuilt);
        Ok(content)
    }

    async fn buffer(&self, mut body: Body) -> Result<(Body, Content), Refusal> {
        let hint = body.size_hint();
        let mut charge = Charge { buffered: self.buffered.clone(), len: 0 };
        let mut data = Bytes::new();
        let mut trailers = None;
        while data.len() <= self.limit
            && let Some(frame) = body.frame().await
        {
            match frame.map_err(broken)?.into_data() {
                Ok(chunk) => data = append(data, chunk),
                Err(frame) => trailers = Some(frame),
            }
            if charge.grow_to(data.len().min(self.limit)) > self.max_buffered.max(self.limit) {
                return Err(Refusal::new(Cause::Overloaded, "too many request bodies are waiting"));
            }
        }
        let content = if data.len() <= self.limit {
            Content::Whole(data.clone())
        } else {
            Content::TooLarge { limit: self.limit }
        };
        Ok((body.put_back(data, trailers, hint, charge), content))
    }
}

/// A lone chunk, such as the one that an outer layer put back, is not copied. Several are, since
/// each may keep a much larger buffer of the server's alive.
fn append(data: Bytes, chunk: Bytes) -> Bytes {
    if data.is_empty() {
        return chunk;
    }
    let mut data = BytesMut::from(data);
    data.extend_from_slice(&chunk);
    data.freeze()
}

fn broken(error: BoxError) -> Refusal {
    let first: &(dyn Error + 'static) = &*error;
    let mut causes = iter::successors(Some(first), |&error| error.source());
    if causes.any(|cause| cause.is::<LengthLimitError>()) {
        return Refusal::new(Cause::BodyTooLarge, "the body is over the server's limit");
    }
    Refusal::new(Cause::BodyUnreadable, format!("the body could not be read: {error}"))
}

fn take(body: &mut dyn Any) -> Option<Body> {
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_mut::<axum::body::Body>() {
        // axum looks for a length-limit error under only so many of its own wrappers.
        return Some(Body::new(mem::take(body).map_err(axum::Error::into_inner)));
    }
    body.downcast_mut().map(mem::take)
}

fn replace(body: &mut dyn Any, rebuilt: Body) {
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_mut() {
        *body = axum::body::Body::new(rebuilt);
        return;
    }
    *body.downcast_mut().expect("`take` knew the type") = rebuilt;
}

impl Content {
    pub const EMPTY: Self = Self::Whole(Bytes::new());

    /// The whole body, or why an id cannot be looked for in it.
    pub fn bytes(&self, request: &HeaderMap) -> Result<&[u8], Refusal> {
        let mut encodings = request.get_all(header::CONTENT_ENCODING).iter();
        if encodings.any(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity")) {
            let detail = "the body has a content-encoding: send it uncompressed";
            return Err(Refusal::new(Cause::BodyUnsupported, detail));
        }
        match self {
            Self::Whole(bytes) => Ok(bytes),
            Self::TooLarge { limit } => {
                Err(Refusal::new(Cause::BodyTooLarge, format!("the body is over {limit} bytes")))
            }
            Self::Grpc => {
                Err(Refusal::new(Cause::BodyUnsupported, "an id cannot be read from a gRPC body"))
            }
            Self::Opaque { body_type } => Err(Refusal::misconfigured(format!(
                "the lock's id is in the body, but a `{body_type}` cannot be read ahead: \
                 {WRAP_THE_BODY}"
            ))),
        }
    }
}

impl Charge {
    /// Returns the layer's new total.
    fn grow_to(&mut self, len: usize) -> usize {
        let more = len - mem::replace(&mut self.len, len);
        self.buffered.fetch_add(more, Ordering::Relaxed) + more
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.buffered.fetch_sub(self.len, Ordering::Relaxed);
    }
}
