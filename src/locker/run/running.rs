//! Work that has started: never polled once its lock is lost, dropped before its lock is released,
//! and finished on a task if its caller leaves.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::runtime::Handle;

use super::scope::{self, Purpose};
use crate::{Error, Guard, Hold};

/// What the work returned, with the guard unless that has passed into it.
pub(crate) type Concluded<T> = Result<(T, Option<Guard>), Error>;
pub(super) type Conclude<T> = fn(T, Guard, &mut Context<'_>) -> Concluded<T>;

/// Empty once the work has ended.
pub(super) struct Running<T: 'static>(Option<Started<T>>);

struct Started<T> {
    // Fields drop in this order.
    work: BoxFuture<'static, T>,
    guard: Guard,
    conclude: Conclude<T>,
    on_drop: OnDrop,
}

enum OnDrop {
    /// The work goes on. Where is noted when it first waits, which much work never does.
    Finish(Option<Fallback>),
    Cancel(Purpose),
}

/// Where work goes on if its caller leaves, from whichever thread.
pub(crate) struct Fallback {
    runtime: Option<Handle>,
    /// The work counts on these too, and their own work may end without it.
    enclosing: Box<[Hold]>,
}

impl<T> Running<T> {
    /// Polls the work for the first time. The caller has just seen that the lock is held.
    pub fn start(
        work: BoxFuture<'static, T>,
        guard: Guard,
        conclude: Conclude<T>,
        cancels_on_drop: bool,
        cx: &mut Context<'_>,
    ) -> (Self, Poll<Concluded<T>>) {
        let on_drop =
            if cancels_on_drop { OnDrop::Cancel(Purpose::Serve) } else { OnDrop::Finish(None) };
        let mut running = Self(None);
        let polled = running.poll_held(Started { work, guard, conclude, on_drop }, cx);
        (running, polled)
    }

    /// Has the work on the stack while it is polled, so that a panic releases as it unwinds.
    fn poll_held(&mut self, mut started: Started<T>, cx: &mut Context<'_>) -> Poll<Concluded<T>> {
        let Started { work, guard, on_drop, .. } = &mut started;
        let purpose = if let OnDrop::Cancel(purpose) = on_drop { *purpose } else { Purpose::Serve };
        match scope::enter(guard, purpose, || work.as_mut().poll(cx)) {
            Poll::Ready(output) if guard.is_held() => {
                drop(started.work);
                return Poll::Ready((started.conclude)(output, started.guard, cx));
            }
            Poll::Ready(late) => cancel((late, started.work), started.guard),
            Poll::Pending if guard.poll_lost(cx).is_ready() => cancel(started.work, started.guard),
            Poll::Pending => {
                if let OnDrop::Finish(fallback @ None) = on_drop {
                    *fallback = Some(Fallback::here(guard));
                }
                self.0 = Some(started);
                return Poll::Pending;
            }
        }
        Poll::Ready(Err(Error::Lost))
    }
}

impl<T> Future for Running<T> {
    type Output = Concluded<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Concluded<T>> {
        let started = self.0.take().expect("work under a lock was polled after it ended");
        if started.guard.is_held() {
            return self.poll_held(started, cx);
        }
        cancel(started.work, started.guard);
        Poll::Ready(Err(Error::Lost))
    }
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        let Some(Started { work, guard, conclude, on_drop }) = self.0.take() else { return };
        match on_drop {
            OnDrop::Finish(Some(fallback)) => fallback.spawn(work, guard, conclude),
            _ => cancel(work, guard),
        }
    }
}

impl Fallback {
    pub fn here(hold: &Hold) -> Self {
        Self { runtime: Handle::try_current().ok(), enclosing: scope::around(hold) }
    }

    /// Runs `work` to its end under `guard`, since dropping it would not recall a write that it has
    /// already sent.
    pub fn finish(self, work: BoxFuture<'static, ()>, guard: Guard) {
        self.spawn(work, guard, keep_guard);
    }

    fn spawn<T: 'static>(self, work: BoxFuture<'static, T>, guard: Guard, conclude: Conclude<T>) {
        let Some(runtime) = self.runtime.filter(|_| !scope::is_for(&guard, Purpose::Cancel)) else {
            return cancel(work, guard);
        };
        let outer_guards = self.enclosing.iter().filter_map(reenter);
        let task = unattended(work, guard, conclude);
        runtime.spawn(outer_guards.fold(task, |task, outer| unattended(task, outer, keep_guard)));
    }
}

fn unattended<T: 'static>(
    work: BoxFuture<'static, T>,
    guard: Guard,
    conclude: Conclude<T>,
) -> BoxFuture<'static, ()> {
    let on_drop = OnDrop::Cancel(Purpose::Finish);
    Box::pin(Running(Some(Started { work, guard, conclude, on_drop })).map(drop))
}

fn reenter(hold: &Hold) -> Option<Guard> {
    hold.lock_all(hold.keys()).mode(hold.mode()).into_future().now_or_never()?.ok()
}

pub(super) fn keep_guard<T>(output: T, guard: Guard, _: &mut Context<'_>) -> Concluded<T> {
    Ok((output, Some(guard)))
}

/// Drops unfinished work, and then releases its lock.
pub(crate) fn cancel<W>(work: W, guard: Guard) {
    scope::enter(&guard, Purpose::Cancel, || drop(work));
}
