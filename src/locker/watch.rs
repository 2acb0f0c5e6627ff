//! How a task hears that a hold has been lost, or is over.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
};

use super::{Hold, validity::Watcher};

/// The waker that is on record with each key of a hold.
#[derive(Default)]
pub(super) struct Watch(Option<Waker>);

impl Watch {
    /// `own` tells this watch from the hold's others, and has to stay the same.
    pub fn poll(&mut self, hold: &Hold, own: usize, cx: &mut Context<'_>) -> Poll<()> {
        if !self.0.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
            record(hold, own, Some(cx.waker()));
            self.0 = Some(cx.waker().clone());
        }
        if hold.is_held() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub fn stop(&mut self, hold: &Hold, own: usize) {
        if self.0.take().is_some() {
            record(hold, own, None);
        }
    }
}

fn record(hold: &Hold, own: usize, waker: Option<&Waker>) {
    for held in hold.held_keys() {
        held.access.validity.wake_on_loss(Watcher { hold: hold.identity(), own }, waker);
    }
}

/// The future of [`Hold::lost`]. It is known by its address, so it must not move once polled.
pub(super) struct Lost<'a> {
    pub hold: &'a Hold,
    pub watch: Watch,
}

impl Lost<'_> {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Future for Lost<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let (hold, own) = (self.hold, self.address());
        self.watch.poll(hold, own, cx)
    }
}

impl Drop for Lost<'_> {
    fn drop(&mut self) {
        self.watch.stop(self.hold, self.address());
    }
}
