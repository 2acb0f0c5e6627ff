use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Buf;
use pin_project_lite::pin_project;
use tokio::task::coop;

/// Past this many bytes, reading on for nobody costs more than it saves.
pub(super) const MAX_DISCARDED: usize = 2 << 20;

pin_project! {
    /// Reads a body that nobody wants, and says whether it came to its end.
    pub(super) struct Discard<B> {
        #[pin]
        body: B,
        discarded: usize,
    }
}

impl<B> Discard<B> {
    pub fn new(body: B) -> Self {
        Self { body, discarded: 0 }
    }
}

impl<B: http_body::Body> Future for Discard<B> {
    type Output = bool;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<bool> {
        let mut this = self.project();
        while !this.body.is_end_stream() && *this.discarded <= MAX_DISCARDED {
            let budget = ready!(coop::poll_proceed(cx));
            let frame = match ready!(this.body.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) => frame,
                ended => return Poll::Ready(ended.is_none()),
            };
            budget.made_progress();
            *this.discarded += frame.data_ref().map_or(0, Buf::remaining).max(1);
        }
        Poll::Ready(this.body.is_end_stream())
    }
}
