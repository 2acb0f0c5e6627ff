//! Receives the request's body before the lock is taken, so that a slow client holds no key.
//!
//! The request keeps its type, which is what lets one layer fit every server. Only a body that can
//! be recognised through [`Any`] and built again is read.

use std::{
    any::{Any, type_name},
    error::Error,
    iter, mem,
    pin::Pin,
    sync::{
        Arc, Once,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, header};
use http_body_util::LengthLimitError;
use tokio::time::{Sleep, sleep};
use tower::BoxError;

use super::{Body, Cause, Refusal};

const MAKE_IT_READABLE: &str = "on tonic, turn on tower-lock's cargo feature `tonic`; elsewhere, \
    put `.map_request(|request| request.map(tower_lock::Body::new))` before the layer";

type Received = Result<(), Refusal>;

/// A layer's limits on request bodies, and what it has buffered.
#[derive(Clone, Debug)]
pub(super) struct ReadAhead {
    pub limit: usize,
    pub timeout: Duration,
    pub max_buffered: usize,
    buffered: Arc<AtomicUsize>,
    warned: Arc<Once>,
}

/// A request's body on its way to the handler.
pub(super) struct Intake<B> {
    /// Left empty once it has been taken.
    body: B,
    taken: Option<Body>,
    /// A gRPC call may go on sending for as long as it lasts, so its end is not waited for.
    is_grpc: bool,
    deadline: Option<Pin<Box<Sleep>>>,
}

/// The request's body, as far as an extractor can see it.
#[derive(Clone, Copy)]
pub(super) enum Content<'a> {
    Whole(&'a [u8]),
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

impl<B: http_body::Body + 'static> Intake<B> {
    pub fn new(body: B, is_grpc: bool) -> Self {
        Self { body, taken: None, is_grpc, deadline: None }
    }

    pub fn has_arrived(&self) -> bool {
        self.taken.as_ref().map_or_else(|| self.body.is_end_stream(), Body::is_complete)
    }

    /// Receives the body up to the limit, within the time allowed for that.
    pub fn poll_ahead(&mut self, limits: &ReadAhead, cx: &mut Context<'_>) -> Poll<Received> {
        if self.is_grpc || limits.limit == 0 {
            return Poll::Ready(Ok(()));
        }
        if let Poll::Ready(received) = self.poll_up_to(limits.limit, limits, cx) {
            self.deadline = None;
            return Poll::Ready(received);
        }
        let deadline = self.deadline.get_or_insert_with(|| Box::pin(sleep(limits.timeout)));
        ready!(deadline.as_mut().poll(cx));
        let detail = format!("the body did not arrive within {:?}", limits.timeout);
        Poll::Ready(Err(Refusal::new(Cause::BodyTimeout, detail)))
    }

    /// Receives whatever the client sends, for as long as the layer's buffer has room.
    pub fn poll_rest(&mut self, limits: &ReadAhead, cx: &mut Context<'_>) -> Poll<Received> {
        self.poll_up_to(usize::MAX, limits, cx)
    }

    /// As [`Self::poll_ahead`], for a body that has the id in it.
    pub fn poll_content(
        &mut self,
        limits: &ReadAhead,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Content<'_>, Refusal>> {
        let limit = limits.limit;
        if self.body.size_hint().lower() > limit as u64 && !self.is_grpc {
            return Poll::Ready(Ok(Content::TooLarge { limit }));
        }
        ready!(self.poll_ahead(limits, cx))?;
        Poll::Ready(Ok(match &self.taken {
            _ if self.is_grpc => Content::Grpc,
            Some(body) if body.gathered().len() <= limit => Content::Whole(body.gathered()),
            None if self.body.is_end_stream() => Content::Whole(&[]),
            None if limit > 0 => Content::Opaque { body_type: type_name::<B>() },
            _ => Content::TooLarge { limit },
        }))
    }

    /// A body equal to the one that came.
    pub fn into_body(mut self) -> B {
        if let Some(taken) = self.taken {
            replace(&mut self.body, taken);
        }
        self.body
    }

    fn poll_up_to(
        &mut self,
        len: usize,
        limits: &ReadAhead,
        cx: &mut Context<'_>,
    ) -> Poll<Received> {
        if self.taken.is_none() && !self.body.is_end_stream() {
            let charge = || Charge { buffered: limits.buffered.clone(), len: 0 };
            self.taken = take(&mut self.body).map(|body| body.for_gathering(charge()));
            if self.taken.is_none() {
                limits.warned.call_once(warn_of_opaque_body::<B>);
            }
        }
        let Some(body) = &mut self.taken else { return Poll::Ready(Ok(())) };
        while !body.is_complete() && body.gathered().len() <= len {
            ready!(body.poll_gather(cx)).map_err(broken)?;
            if body.charge_up_to(len) > limits.max_buffered.max(limits.limit) {
                let detail = "too many request bodies are waiting";
                return Poll::Ready(Err(Refusal::new(Cause::Overloaded, detail)));
            }
        }
        Poll::Ready(Ok(()))
    }
}

fn warn_of_opaque_body<B>() {
    tracing::warn!(
        "a `{}` cannot be read ahead, so a request can stall others while it sends or waits: \
         {MAKE_IT_READABLE}",
        type_name::<B>()
    );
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
        let body = http_body_util::BodyExt::map_err(mem::take(body), axum::Error::into_inner);
        return Some(Body::new(body));
    }
    #[cfg(feature = "tonic")]
    if let Some(body) = body.downcast_mut::<tonic::body::Body>() {
        return Some(Body::new(mem::take(body)));
    }
    body.downcast_mut().map(mem::take)
}

fn replace(body: &mut dyn Any, rebuilt: Body) {
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_mut() {
        *body = axum::body::Body::new(rebuilt);
        return;
    }
    #[cfg(feature = "tonic")]
    if let Some(body) = body.downcast_mut() {
        *body = tonic::body::Body::new(rebuilt);
        return;
    }
    *body.downcast_mut().expect("`take` knew the type") = rebuilt;
}

impl<'a> Content<'a> {
    /// The whole body, or why an id cannot be looked for in it.
    pub fn bytes(self, request: &HeaderMap) -> Result<&'a [u8], Refusal> {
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
            Self::Grpc => Err(Refusal::never_on_grpc("body")),
            Self::Opaque { body_type } => Err(Refusal::misconfigured(format!(
                "the lock's id is in the body, but a `{body_type}` cannot be read ahead: \
                 {MAKE_IT_READABLE}"
            ))),
        }
    }
}

impl Charge {
    /// Returns the layer's new total.
    pub fn grow_to(&mut self, len: usize) -> usize {
        let more = len - mem::replace(&mut self.len, len);
        self.buffered.fetch_add(more, Ordering::Relaxed) + more
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.buffered.fetch_sub(self.len, Ordering::Relaxed);
    }
}
