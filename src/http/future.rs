use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::Response;

use super::{
    Body,
    running::{Handler, Running},
};
use crate::Guard;

pub(super) type Outcome<E> = Result<Response<Body>, E>;

/// The response of a [`LockService`](super::LockService) whose inner error is `E`.
///
/// # Cancel safety
///
/// Dropped before the handler has started, it gives up its place. Dropped later, it leaves the
/// handler to finish on a task of its own, for at most one lease, and the lock is released after
/// that: see [`LockLayer::cancel_on_drop`](super::LockLayer::cancel_on_drop).
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<E: 'static> {
    state: State<E>,
}

pub(super) enum State<E> {
    /// Finds the keys, takes the lock and calls the inner service. Goes to `Running`, or to
    /// `Answering` with a refusal or an unlocked call. Its box, which has the request in it, is
    /// freed before the hold starts.
    Entering(BoxFuture<'static, State<E>>),
    /// Polls the handler under the lock. Goes to `Answering` if the release must be confirmed.
    Running(Running<E>),
    /// Has nothing to look after if it is dropped.
    Answering(Handler<E>),
    Done,
}

impl<E: Send + 'static> State<E> {
    pub fn answer(outcome: Outcome<E>) -> Self {
        Self::Answering(Box::pin(std::future::ready(outcome)))
    }

    /// Answers after the release, whose failure changes nothing about work done under the lock.
    pub fn confirm(guard: Guard, outcome: Outcome<E>) -> Self {
        Self::Answering(Box::pin(async move {
            let _ = guard.release().await;
            outcome
        }))
    }
}

impl<E> ResponseFuture<E> {
    pub(super) fn new(entering: BoxFuture<'static, State<E>>) -> Self {
        Self { state: State::Entering(entering) }
    }
}

impl<E: Send> Future for ResponseFuture<E> {
    type Output = Outcome<E>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome<E>> {
        // The state is on the stack while it is polled, so that a panic releases as it unwinds.
        let mut state = mem::replace(&mut self.state, State::Done);
        self.state = loop {
            state = match state {
                State::Entering(mut entering) => match entering.as_mut().poll(cx) {
                    Poll::Pending => break State::Entering(entering),
                    Poll::Ready(next) => next,
                },
                State::Running(mut running) => match running.poll_handler(cx) {
                    Poll::Pending => break State::Running(running),
                    Poll::Ready(returned) => match running.finish(returned, cx) {
                        (outcome, None) => return Poll::Ready(outcome),
                        (outcome, Some(guard)) => State::confirm(guard, outcome),
                    },
                },
                State::Answering(mut answer) => match answer.as_mut().poll(cx) {
                    Poll::Pending => break State::Answering(answer),
                    ready => return ready,
                },
                State::Done => panic!("`ResponseFuture` polled after completion"),
            };
        };
        Poll::Pending
    }
}

impl<E> Drop for ResponseFuture<E> {
    fn drop(&mut self) {
        if let State::Running(running) = mem::replace(&mut self.state, State::Done) {
            running.abandon();
        }
    }
}

impl<E> fmt::Debug for ResponseFuture<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
