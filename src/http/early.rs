//! Answers a request whose body may still be on its way.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderValue, Request, Response, Version, header};
use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep};

use super::discard::{Discard, MAX_DISCARDED};

/// How long an answer is held back for the sake of the connection.
const PATIENCE: Duration = Duration::from_secs(1);

/// Gives `response` to a request whose body has not been read, and keeps its connection usable.
///
/// An HTTP/1 server closes the connection of such a request without a word, and the client's next
/// request fails. This first reads and discards a body of up to 2 MiB that arrives within a second,
/// and otherwise adds `Connection: close`. The layer sends its own refusals this way.
///
/// ```
/// use axum::{extract::Request, http::StatusCode, middleware::Next};
/// use axum::response::{IntoResponse, Response};
/// # fn is_sold_out() -> bool { true }
///
/// async fn unless_sold_out(request: Request, next: Next) -> Response {
///     if is_sold_out() {
///         return tower_lock::answer_early(request, StatusCode::GONE.into_response()).await;
///     }
///     next.run(request).await
/// }
/// ```
pub fn answer_early<B: http_body::Body, R>(
    request: Request<B>,
    response: Response<R>,
) -> AnswerEarly<B, R> {
    let (head, body) = request.into_parts();
    let is_in_the_way = head.version < Version::HTTP_2 && !body.is_end_stream();
    // Reading would invite a client that asked first to send what is not wanted.
    let is_worth_reading = !head.headers.contains_key(header::EXPECT)
        && body.size_hint().lower() <= MAX_DISCARDED as u64;
    let discard = is_in_the_way.then(|| Discard::new(body));
    let answer = AnswerEarly { discard, patience: None, response: Some(response) };
    if is_worth_reading { answer } else { answer.without_reading() }
}

pin_project! {
    /// The future of [`answer_early`].
    #[must_use = "futures do nothing unless they are polled"]
    pub struct AnswerEarly<B, R> {
        #[pin]
        discard: Option<Discard<B>>,
        patience: Option<Pin<Box<Sleep>>>,
        response: Option<Response<R>>,
    }
}

impl<B, R> AnswerEarly<B, R> {
    pub(super) fn without_reading(mut self) -> Self {
        if let (Some(_), Some(response)) = (self.discard.take(), &mut self.response) {
            announce_close(response);
        }
        self
    }
}

impl<B: http_body::Body, R> Future for AnswerEarly<B, R> {
    type Output = Response<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Response<R>> {
        let this = self.project();
        let is_clear = match this.discard.as_pin_mut().map(|discard| discard.poll(cx)) {
            None => true,
            Some(Poll::Ready(ended)) => ended,
            Some(Poll::Pending) => {
                let patience = this.patience.get_or_insert_with(|| Box::pin(sleep(PATIENCE)));
                ready!(patience.as_mut().poll(cx));
                false
            }
        };
        let mut response =
            this.response.take().expect("`AnswerEarly` was polled after it finished");
        if !is_clear {
            announce_close(&mut response);
        }
        Poll::Ready(response)
    }
}

pub(super) fn announce_close<R>(response: &mut Response<R>) {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
}

impl<B, R> fmt::Debug for AnswerEarly<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnswerEarly").finish_non_exhaustive()
    }
}
