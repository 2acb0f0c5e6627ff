//! A response body that is still being produced, and so keeps the lock.
//!
//! The reader polls the body itself. A reader that has stalled polls nothing, so a watchdog task
//! shares the body and its guard, and takes them away when the lock is lost or a lease passes
//! unread. A body is its handler's work, so it is finished even when its reader has gone.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Response, header};
use http_body::{Body as _, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tower::BoxError;

use super::{
    Body,
    body::{Item, data_len},
    discard::Discard,
};
use crate::{
    Error, Guard, Hold,
    locker::run::{
        Ending, Fallback, cancel,
        scope::{self, Purpose},
    },
};

/// A body that keeps yielding past this many frames, or bytes, is a stream even if it never waits.
const MAX_READY_FRAMES: usize = 32;
const MAX_READY_BYTES: usize = 256 << 10;
/// A message, its trailers and the end count as ready whatever their size.
const MIN_READY_FRAMES: usize = 3;

const BLOCKED_RETRY: Duration = Duration::from_millis(5);

/// How a layer keeps its lock for a body.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub lease_millis: u32,
    pub ending: Ending,
}

/// Empty once the body has ended or the watchdog has cut it.
type Slot = Mutex<Option<Producer>>;

struct Producer {
    // Fields drop in this order.
    body: Body,
    guard: Guard,
    /// Absent if the body is to be dropped when its reader leaves.
    fallback: Option<Fallback>,
    last_polled: Instant,
    reader: Waker,
}

struct Streaming {
    /// `None` once the producer has ended.
    slot: Option<Arc<Slot>>,
    confirms_release: bool,
    releasing: Option<BoxFuture<'static, Result<(), Error>>>,
    /// What is left of a declared length. A client takes the last of these bytes for the end.
    declared: Option<u64>,
    /// The frames that tell the client of the end, which wait for the release.
    tail: VecDeque<Item>,
    hint: SizeHint,
}

/// Gives the guard back if the whole body is ready. Otherwise the body keeps it until it ends.
pub(super) fn keep_locked(
    response: &mut Response<Body>,
    guard: Guard,
    terms: Terms,
    cx: &mut Context<'_>,
) -> Result<Option<Guard>, Error> {
    let mut body = mem::take(response.body_mut());
    if !scope::enter(&guard, Purpose::Serve, || read_ready(&mut body, &guard, cx)) {
        cancel(body, guard);
        return Err(Error::Lost);
    }
    if body.is_complete() {
        *response.body_mut() = body;
        return Ok(Some(guard));
    }
    let (hint, hold) = (body.size_hint(), guard.hold());
    let content_length = response.headers().get(header::CONTENT_LENGTH);
    let declared = content_length.and_then(|len| len.to_str().ok()?.parse().ok()).or(hint.exact());
    let slot = Arc::new(Mutex::new(Some(Producer {
        body,
        guard,
        fallback: (!terms.ending.cancels_on_drop).then(|| Fallback::here(&hold)),
        last_polled: Instant::now(),
        reader: Waker::noop().clone(),
    })));
    let lease = Duration::from_millis(terms.lease_millis.into());
    tokio::spawn(watchdog(Arc::downgrade(&slot), hold, lease));
    *response.body_mut() = Body::new(Streaming {
        slot: Some(slot),
        confirms_release: terms.ending.confirms_release,
        releasing: None,
        declared,
        tail: VecDeque::new(),
        hint,
    });
    Ok(None)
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

async fn watchdog(slot: Weak<Slot>, hold: Hold, lease: Duration) {
    let mut next_look = Instant::now() + lease / 2;
    loop {
        let lost = timeout_at(next_look, hold.lost()).await.is_ok();
        let Some(slot) = slot.upgrade() else { return };
        // The body may be blocking its thread, and must not block this one too.
        let Some(mut slot) = slot.try_lock() else {
            sleep(BLOCKED_RETRY).await;
            continue;
        };
        let Some(producer) = &*slot else { return };
        // A reader that only waits for a quiet producer answers this with a poll.
        producer.reader.wake_by_ref();
        let now = Instant::now();
        // If this task could not run, nor could the reader.
        let was_blocked = now > next_look + lease / 4;
        let stalls_at = if was_blocked { now } else { producer.last_polled } + lease;
        if lost || now >= stalls_at {
            if !lost {
                tracing::warn!(parent: hold.span(), "cut a response that went unread for a lease");
            }
            return slot.take().map_or((), Producer::finish_unread);
        }
        next_look = stalls_at.min(now + lease / 2);
    }
}

impl Producer {
    /// Gives the next item, and whether it is the last.
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<(Option<Item>, bool)> {
        if self.guard.is_held() {
            let polled = scope::enter(&self.guard, Purpose::Serve, || {
                Pin::new(&mut self.body).poll_frame(cx)
            });
            self.last_polled = Instant::now();
            self.reader.clone_from(cx.waker());
            if self.guard.is_held() {
                return polled.map(|item| (item, self.body.is_end_stream()));
            }
        }
        Poll::Ready((cut(), true))
    }

    /// Gives the guard of a body that has ended, unless its lock was lost.
    fn into_guard(self) -> Option<Guard> {
        if !self.guard.is_held() {
            cancel(self.body, self.guard);
            return None;
        }
        drop(self.body);
        Some(self.guard)
    }

    fn finish_unread(self) {
        match (self.fallback, self.body.into_unread()) {
            (Some(fallback), Some(rest)) => {
                fallback.finish(Box::pin(Discard::new(rest).map(drop)), self.guard);
            }
            (_, rest) => cancel(rest, self.guard),
        }
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        if let Some(producer) = self.slot.take().and_then(|slot| slot.lock().take()) {
            producer.finish_unread();
        }
    }
}

fn cut() -> Option<Item> {
    Some(Err(Error::Lost.into()))
}

impl http_body::Body for Streaming {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let this = self.get_mut();
        while let Some(shared) = &this.slot {
            let mut slot = shared.lock();
            // On the stack while it is polled, so that a panic releases as it unwinds.
            let mut producer = slot.take();
            let polled = producer.as_mut().map(|producer| producer.poll_item(cx));
            *slot = producer;
            let (item, last) = ready!(polled.unwrap_or_else(|| Poll::Ready((cut(), true))));
            let len = item.as_ref().map_or(0, data_len) as u64;
            // A body that overruns its length is the server's to refuse, and is not held back.
            this.declared = this.declared.and_then(|left| left.checked_sub(len));
            this.tail.extend(item);
            if last {
                let guard = slot.take().and_then(Producer::into_guard);
                drop(slot);
                this.slot = None;
                let confirmed = guard.filter(|_| this.confirms_release);
                this.releasing = confirmed.map(|guard| Box::pin(guard.release()) as _);
            } else if !this.confirms_release || this.declared != Some(0) {
                break;
            }
        }
        if let Some(releasing) = &mut this.releasing {
            let _ = ready!(releasing.as_mut().poll(cx));
            this.releasing = None;
        }
        Poll::Ready(this.tail.pop_front())
    }

    fn is_end_stream(&self) -> bool {
        self.slot.is_none() && self.releasing.is_none() && self.tail.is_empty()
    }

    /// Read once, by the [`Body`] around this one, which counts it down.
    fn size_hint(&self) -> SizeHint {
        self.hint
    }
}
