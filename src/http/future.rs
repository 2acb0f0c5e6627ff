use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, Version};
use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::{
    Body, Refusal,
    call::{Answer, Call},
    config::Config,
    early::{self, AnswerEarly},
    protocol::Protocol,
    read_ahead::Intake,
};
use crate::{
    Error, Hold, Run,
    locker::run::scope::{self, Purpose},
};

const POLLED_AGAIN: &str = "`ResponseFuture` was polled after it finished";

pin_project! {
    /// The response of a [`LockService`](super::LockService) around `S`, to a request with a body
    /// of type `B`.
    ///
    /// # Cancel safety
    ///
    /// Dropped before the handler has started, it gives up its place. Dropped later, it leaves the
    /// handler to finish on a task of its own, and the lock is released after that: see
    /// [`LockLayer::cancel_on_drop`](super::LockLayer::cancel_on_drop).
    #[must_use = "futures do nothing unless they are polled"]
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
        S::Error: 'static,
    {
        #[pin]
        state: State<S, B, S::Future, S::Error>,
        config: Arc<Config>,
        protocol: Protocol,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S, B, F, E: 'static> {
        // Finds the keys and receives the body. Goes to `Locked`, `Passing` or `Refusing`.
        Searching { call: Option<Box<Call<S, B>>> },
        // Waits for the lock and runs the handler. Goes to `Refusing` if the handler never starts.
        Locked { run: Run<Box<Call<S, B>>, Answer<E>>, closes_if_lost: bool },
        // A request with no key waits for the inner service. Goes to `Unlocked`.
        Passing { call: Option<Box<Call<S, B>>> },
        Unlocked { #[pin] handler: F },
        Refusing { answer: Pin<Box<AnswerEarly<B, Body>>> },
    }
}

impl<S: Service<Request<B>>, B: http_body::Body + 'static> ResponseFuture<S, B> {
    pub(super) fn new(config: Arc<Config>, inner: S, request: Request<B>) -> Self {
        let (head, body) = request.into_parts();
        let protocol = Protocol::of(&head.headers);
        // Over HTTP/1 it is no gRPC call, whatever it says.
        let body = Intake::new(body, protocol == Protocol::Grpc && head.version >= Version::HTTP_2);
        let (search, streaming) = (Default::default(), config.streaming_terms());
        let call = Some(Box::new(Call { inner, head, body, search, streaming }));
        Self { state: State::Searching { call }, config, protocol }
    }
}

impl<S, B, ResBody> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>, Future: Send + 'static>,
    B: http_body::Body + 'static,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<Body>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let config = &**this.config;
        loop {
            let next = match this.state.as_mut().project() {
                StateProjection::Searching { call } => {
                    let Call { head, body, search, .. } = &mut **call.as_mut().expect(POLLED_AGAIN);
                    let found = ready!(config.poll_keys(search, head, body, cx));
                    let call = call.take().expect(POLLED_AGAIN);
                    match found {
                        Ok(None) => State::Passing { call: Some(call) },
                        Ok(Some(acquire)) => {
                            let closes_if_lost = !call.body.has_arrived() && is_http1(&call);
                            let run = Run::new(acquire, call);
                            State::Locked { run: run.ending(config.ending), closes_if_lost }
                        }
                        Err(refusal) => State::refusing(config, *call, refusal),
                    }
                }
                StateProjection::Locked { run, closes_if_lost } => {
                    let refusal = match run.poll_unpin(cx) {
                        Poll::Ready(Ok(answer)) => return Poll::Ready(answer.outcome),
                        Poll::Ready(Err(error)) => Refusal::of(error),
                        Poll::Pending => match run.unstarted() {
                            Some(call) => ready!(poll_waiter(config, call, cx)),
                            None => return Poll::Pending,
                        },
                    };
                    let Some(call) = run.unstarted().take() else {
                        let mut response = config.respond(refusal.in_protocol(*this.protocol));
                        if *closes_if_lost {
                            early::announce_close(&mut response);
                        }
                        return Poll::Ready(Ok(response));
                    };
                    State::refusing(config, *call, refusal)
                }
                StateProjection::Passing { call } => {
                    ready!(call.as_mut().expect(POLLED_AGAIN).inner.poll_ready(cx))?;
                    let (mut inner, request) = call.take().expect(POLLED_AGAIN).into_request();
                    State::Unlocked { handler: inner.call(request) }
                }
                StateProjection::Unlocked { handler } => {
                    return handler.poll(cx).map_ok(|response| response.map(Body::new));
                }
                StateProjection::Refusing { answer } => return answer.poll_unpin(cx).map(Ok),
            };
            this.state.set(next);
        }
    }
}

impl<S, B: http_body::Body + 'static, F, E> State<S, B, F, E> {
    fn refusing(config: &Config, call: Call<S, B>, refusal: Refusal) -> Self {
        let body_failed = refusal.cause().is_failure_of_body();
        let response = config.respond(refusal.answering(&call.head));
        let answer = early::answer_early(call.into_request().1, response);
        let answer = if body_failed { answer.without_reading() } else { answer };
        Self::Refusing { answer: Box::pin(answer) }
    }
}

/// Looks after a request that waits, and gives the reason for it to stop.
fn poll_waiter<S, B: http_body::Body + 'static>(
    config: &Config,
    call: &mut Call<S, B>,
    cx: &mut Context<'_>,
) -> Poll<Refusal> {
    // To an outer layer this wait is part of the handler, so it was not dropped with the request.
    let outer = call.head.extensions.get::<Hold>();
    if outer.is_some_and(|outer| scope::is_for(outer, Purpose::Finish)) {
        return Poll::Ready(Refusal::of(Error::Busy));
    }
    // What is sent and not read uses up the window that all of a connection's requests share.
    if !is_http1(call)
        && let Poll::Ready(Err(refusal)) = call.body.poll_rest(&config.read_ahead, cx)
    {
        return Poll::Ready(refusal);
    }
    Poll::Pending
}

fn is_http1<S, B>(call: &Call<S, B>) -> bool {
    call.head.version < Version::HTTP_2
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
