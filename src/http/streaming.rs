//! A response body that is still being produced, and so keeps the lock.
//!
//! The reader polls the body itself. A reader that has stalled polls nothing, so a watchdog task
//! shares the body and its guard, and drops both when the lock is lost or a lease passes unread.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Response, header};
use http_body::{Body as _, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tower::BoxError;

use super::{
    Body,
    body::{Item, data_len},
    config::Config,
};
use crate::{Error, Guard, Hold};

const BLOCKED_RETRY: Duration = Duration::from_millis(5);

/// Empty once the body has ended or the watchdog has cut it.
type Slot = Mutex<Option<Producer>>;

struct Producer {
    // Fields drop in this order.
    body: Body,
    guard: Guard,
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

/// Makes the response's body keep `guard` until it ends, is dropped or stalls.
pub(super) fn keep_locked(response: &mut Response<Body>, guard: Guard, config: &Config) {
    let body = mem::take(response.body_mut());
    let (hint, hold) = (body.size_hint(), guard.hold());
    let content_length = response.headers().get(header::CONTENT_LENGTH);
    let declared = content_length.and_then(|len| len.to_str().ok()?.parse().ok()).or(hint.exact());
    let reader = Waker::noop().clone();
    let slot =
        Arc::new(Mutex::new(Some(Producer { body, guard, last_polled: Instant::now(), reader })));
    tokio::spawn(watchdog(Arc::downgrade(&slot), hold, config.options.lease.length()));
    *response.body_mut() = Body::new(Streaming {
        slot: Some(slot),
        confirms_release: config.confirms_release(),
        releasing: None,
        declared,
        tail: VecDeque::new(),
        hint,
    });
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
        let (now, stalls_at) = (Instant::now(), producer.last_polled + lease);
        if lost || now >= stalls_at {
            if !lost {
                tracing::warn!(parent: hold.span(), "cut a response that went unread for a lease");
            }
            *slot = None;
            return;
        }
        next_look = stalls_at.min(now + lease / 2);
    }
}

impl Producer {
    /// Gives the next item, and whether it is the last.
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<(Option<Item>, bool)> {
        if self.guard.is_held() {
            let polled = self.guard.span().in_scope(|| Pin::new(&mut self.body).poll_frame(cx));
            self.last_polled = Instant::now();
            self.reader.clone_from(cx.waker());
            if self.guard.is_held() {
                return polled.map(|item| (item, self.body.is_end_stream()));
            }
        }
        Poll::Ready((cut(), true))
    }

    fn into_guard(self) -> Guard {
        drop(self.body);
        self.guard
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
            let (item, last) = match &mut *slot {
                Some(producer) => ready!(producer.poll_item(cx)),
                None => (cut(), true),
            };
            let len = item.as_ref().map_or(0, data_len) as u64;
            // A body that overruns its length is the server's to refuse, and is not held back.
            this.declared = this.declared.and_then(|left| left.checked_sub(len));
            this.tail.extend(item);
            if last {
                let guard = slot.take().map(Producer::into_guard);
                drop(slot);
                this.slot = None;
                let confirmed = guard.filter(|guard| this.confirms_release && guard.is_held());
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
