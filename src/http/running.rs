//! A handler under its lock: never polled once the lock is lost, and dropped before it is released.

use std::{
    future::poll_fn,
    iter,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Extensions, Response, StatusCode};
use tokio::runtime::Handle;

use super::{Body, config::Config, future::Outcome, streaming};
use crate::{Error, Guard, Hold};

/// A body that keeps yielding past this many frames, or bytes, is a stream even if it never waits.
const MAX_READY_FRAMES: usize = 32;
const MAX_READY_BYTES: usize = 256 << 10;
/// A message, its trailers and the end count as ready whatever their size.
const MIN_READY_FRAMES: usize = 3;

tokio::task_local! {
    /// Set on the task that finishes the handler of a dropped request.
    static ABANDONED: ();
    /// Set while a layer drops its handler, and with it any inner layer's.
    static CANCELLING: ();
}

pub(super) type Handler<E> = BoxFuture<'static, Outcome<E>>;

/// What has to be remembered of the request.
pub(super) struct Call {
    pub grpc: bool,
    pub head_only: bool,
    pub outer: Option<Arc<Outer>>,
}

/// The holds of the lock layers around this one, innermost first.
pub(super) struct Outer {
    hold: Hold,
    next: Option<Arc<Outer>>,
}

pub(super) struct Running<E> {
    // Fields drop in this order.
    handler: Handler<E>,
    guard: Guard,
    config: Arc<Config>,
    call: Call,
    /// Where the handler finishes if the request is dropped, from whichever thread.
    runtime: Option<Handle>,
}

impl<E: 'static> Running<E> {
    pub fn new(handler: Handler<E>, guard: Guard, config: Arc<Config>, call: Call) -> Self {
        Self { handler, guard, config, call, runtime: None }
    }

    /// Gives `None` if the lock was lost before the handler returned.
    pub fn poll_handler(&mut self, cx: &mut Context<'_>) -> Poll<Option<Outcome<E>>> {
        let hold: &Hold = &self.guard;
        if !hold.is_held() {
            return Poll::Ready(None);
        }
        if let Poll::Ready(outcome) = hold.span().in_scope(|| self.handler.as_mut().poll(cx)) {
            return Poll::Ready(hold.is_held().then_some(outcome));
        }
        if self.runtime.is_none() {
            self.runtime = Handle::try_current().ok();
        }
        ready!(self.guard.poll_lost(cx));
        Poll::Ready(None)
    }

    /// Gives the answer, with the guard if its release must be confirmed first. Otherwise the lock
    /// is released here, or has passed to a streaming body.
    pub fn finish(
        self,
        returned: Option<Outcome<E>>,
        cx: &mut Context<'_>,
    ) -> (Outcome<E>, Option<Guard>) {
        // Bound first, so that it is dropped last if anything below panics.
        let guard = self.guard;
        let (config, call) = (self.config, self.call);
        drop(self.handler);
        let lost = || (Ok(config.refuse(Error::Lost, call.grpc)), None);
        let Some(mut outcome) = returned else { return lost() };
        if let Ok(response) = &mut outcome
            && !config.release_at_head
            && !response.body().is_complete()
            && sends_body(response, &call)
        {
            if !guard.span().in_scope(|| read_ready(response.body_mut(), &guard, cx)) {
                drop(outcome);
                return lost();
            }
            if !response.body().is_complete() {
                streaming::keep_locked(response, guard, &config);
                return (outcome, None);
            }
        }
        (outcome, config.confirms_release().then_some(guard))
    }

    /// Lets the handler of a dropped request finish, since dropping it would not recall a write
    /// that it has already sent.
    pub fn abandon(mut self) {
        let cancelled_from_outside = self.call.outer.is_some() && CANCELLING.try_get().is_ok();
        if self.config.cancel_on_drop || cancelled_from_outside {
            return self.cancel();
        }
        // If this is an inner layer, the outer ones are about to let go of their keys.
        let outer = self.call.outer.as_deref().map_or(Some(Vec::new()), Outer::reenter);
        let (Some(runtime), Some(mut outer)) = (self.runtime.take(), outer) else {
            return self.cancel();
        };
        let lease = self.config.options.lease.length();
        runtime.spawn(ABANDONED.scope((), async move {
            let finished = poll_fn(|cx| match outer.iter_mut().any(|o| o.poll_lost(cx).is_ready()) {
                true => Poll::Ready(()),
                false => self.poll_handler(cx).map(drop),
            });
            if tokio::time::timeout(lease, finished).await.is_err() {
                let span = self.guard.span();
                tracing::warn!(parent: span, "cancelled a handler one lease after its request ended");
            }
            self.cancel();
        }));
    }

    fn cancel(self) {
        CANCELLING.sync_scope((), || drop(self));
    }
}

impl Outer {
    /// Notes that the request already had `hold` from an outer layer.
    pub fn push(hold: Hold, extensions: &mut Extensions) -> Arc<Self> {
        let outer = Arc::new(Self { hold, next: extensions.remove() });
        extensions.insert(outer.clone());
        outer
    }

    fn reenter(&self) -> Option<Vec<Guard>> {
        let holds = iter::successors(Some(self), |outer| outer.next.as_deref());
        let again = |hold: &Hold| hold.lock_all(hold.keys()).mode(hold.mode()).into_future();
        holds.map(|outer| again(&outer.hold).now_or_never()?.ok()).collect()
    }
}

/// Whether an outer layer is polling the caller on behalf of a request that was dropped.
pub(super) fn is_abandoned() -> bool {
    ABANDONED.try_with(|()| ()).is_ok()
}

/// If not, the server drops the body unread, perhaps after the client has its answer.
fn sends_body(response: &Response<Body>, call: &Call) -> bool {
    let status = response.status();
    let bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    !(call.head_only || bodiless || status.is_informational())
}

/// Reads what the body has ready. Returns whether the lock is still held.
fn read_ready(body: &mut Body, hold: &Hold, cx: &mut Context<'_>) -> bool {
    let mut bytes = 0;
    for frames in 1..=MAX_READY_FRAMES {
        let polled = body.poll_ahead(cx);
        if !hold.is_held() {
            return false;
        }
        let Poll::Ready(len) = polled else { break };
        bytes += len;
        if body.is_complete() || (frames >= MIN_READY_FRAMES && bytes > MAX_READY_BYTES) {
            break;
        }
    }
    true
}
