//! One format for all of an application's refusals.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, header};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::{Refusal, refusal::InDefaultFormat};
use crate::service::inner_accessors;

/// Writes every [`Refusal`] from the layers and handlers inside it in your application's format.
///
/// Headers such as `Retry-After` are kept. A refusal of a gRPC call is left alone, and so is one
/// that [`LockLayer::on_refusal`](super::LockLayer::on_refusal) wrote. Mount it inside any layer
/// that compresses responses.
///
/// ```
/// use axum::{Json, Router, response::IntoResponse};
/// use tower_lock::RefusalLayer;
///
/// # let routes: Router = Router::new();
/// let app = routes.layer(RefusalLayer::new(|refusal| {
///     let body = serde_json::json!({ "error": refusal.cause().code() });
///     (refusal.status(), Json(body)).into_response()
/// }));
/// ```
#[derive(Clone)]
#[must_use]
pub struct RefusalLayer<F> {
    respond: F,
}

impl<F> RefusalLayer<F> {
    /// `respond` gives a response with the body type of the service inside.
    pub fn new<B>(respond: F) -> Self
    where
        F: Fn(Refusal) -> Response<B>,
    {
        Self { respond }
    }
}

impl<S, F: Clone> Layer<S> for RefusalLayer<F> {
    type Service = RefusalService<S, F>;

    fn layer(&self, inner: S) -> RefusalService<S, F> {
        RefusalService { inner, respond: self.respond.clone() }
    }
}

/// Rewrites the refusals of the inner service. Made by [`RefusalLayer`].
#[derive(Clone)]
pub struct RefusalService<S, F> {
    inner: S,
    respond: F,
}

impl<S, F> RefusalService<S, F> {
    inner_accessors!();
}

impl<S, F, Request, B> Service<Request> for RefusalService<S, F>
where
    S: Service<Request, Response = Response<B>>,
    F: Fn(Refusal) -> Response<B> + Clone,
{
    type Response = Response<B>;
    type Error = S::Error;
    type Future = RefusalFuture<S::Future, F>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        RefusalFuture { inner: self.inner.call(request), respond: self.respond.clone() }
    }
}

pin_project! {
    /// The response of a [`RefusalService`].
    #[must_use = "futures do nothing unless they are polled"]
    pub struct RefusalFuture<Inner, F> {
        #[pin]
        inner: Inner,
        respond: F,
    }
}

impl<Inner, F, B, E> Future for RefusalFuture<Inner, F>
where
    Inner: Future<Output = Result<Response<B>, E>>,
    F: Fn(Refusal) -> Response<B>,
{
    type Output = Inner::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut response = ready!(this.inner.poll(cx))?;
        if let Some(InDefaultFormat(refusal)) = response.extensions_mut().remove() {
            let (head, body) = (this.respond)(refusal.with_status(response.status())).into_parts();
            for of_old_body in
                [header::CONTENT_TYPE, header::CONTENT_LENGTH, header::CONTENT_ENCODING]
            {
                response.headers_mut().remove(of_old_body);
            }
            response.headers_mut().extend(head.headers);
            response.extensions_mut().extend(head.extensions);
            *response.status_mut() = head.status;
            *response.body_mut() = body;
        }
        Poll::Ready(Ok(response))
    }
}

impl<F> fmt::Debug for RefusalLayer<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RefusalLayer").finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, F> fmt::Debug for RefusalService<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RefusalService").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<Inner, F> fmt::Debug for RefusalFuture<Inner, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RefusalFuture").finish_non_exhaustive()
    }
}
