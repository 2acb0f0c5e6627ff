use std::{
    any::Any,
    collections::VecDeque,
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use tower::BoxError;

use super::read_ahead::Charge;

/// What polling a body yields before its end.
pub(super) type Item = Result<Frame<Bytes>, BoxError>;

/// The body of the layer's responses, and a request body that the layer can read ahead.
///
/// hyper's `Incoming` cannot be put together again once read, so a server on plain hyper wraps it:
/// `.map_request(|request: Request<Incoming>| request.map(Body::new))`. axum needs nothing,
/// and tonic the feature `tonic`. The default is an empty body.
#[derive(Default)]
pub struct Body(Option<Box<Frames>>);

/// Boxed, since a response is moved many times on its way out. An empty body has none.
struct Frames {
    /// Read ahead, and due first. Most bodies are no more than this.
    first: Bytes,
    /// Read ahead, and due next.
    more: VecDeque<Item>,
    unread: Option<UnsyncBoxBody<Bytes, BoxError>>,
    /// The source's own hint, less what was passed on. An exact size worked out from the frames
    /// would make an HTTP/1 server drop the trailers.
    hint: SizeHint,
    /// Counts `first` against a layer's buffer for request bodies.
    charge: Option<Charge>,
}

impl Body {
    /// Wraps another body, keeping its frames, size hint and errors.
    pub fn new<B>(mut body: B) -> Self
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        if let Some(body) = (&mut body as &mut dyn Any).downcast_mut::<Self>() {
            return mem::take(body);
        }
        Self::wrap(body)
    }

    fn wrap<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (hint, has_ended) = (body.size_hint(), body.is_end_stream());
        if has_ended && hint.exact() == Some(0) {
            return Self(None);
        }
        let unread = (!has_ended).then(|| body.map_err(Into::into).boxed_unsync());
        let (first, more) = Default::default();
        Self(Some(Box::new(Frames { first, more, unread, hint, charge: None })))
    }

    /// Reads one more frame from the source and keeps it. Returns its length.
    pub(super) fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        self.0.as_mut().map_or(Poll::Ready(0), |frames| frames.poll_ahead(cx))
    }

    /// Whether the source has ended, and been dropped.
    #[inline]
    pub(super) fn is_complete(&self) -> bool {
        self.0.as_ref().is_none_or(|frames| frames.unread.is_none())
    }

    /// What has not been read from the source yet.
    pub(super) fn into_unread(self) -> Option<UnsyncBoxBody<Bytes, BoxError>> {
        self.0?.unread
    }

    /// Prepares a request body for [`Self::poll_gather`], which is to count against `charge`.
    pub(super) fn for_gathering(self, charge: Charge) -> Self {
        let has_more = self.0.as_ref().is_some_and(|frames| !frames.more.is_empty());
        let mut body = if has_more { Self::wrap(self) } else { self };
        if let Some(frames) = &mut body.0 {
            frames.charge = Some(charge);
        }
        body
    }

    /// Reads one more frame from the source, and adds its data to what is [gathered](Self::gathered).
    pub(super) fn poll_gather(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.as_mut().map_or(Poll::Ready(Ok(())), |frames| frames.poll_gather(cx))
    }

    pub(super) fn gathered(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |frames| &frames.first)
    }

    /// Counts up to `most` of the gathered bytes, and returns the total in the layer's buffer.
    pub(super) fn charge_up_to(&mut self, most: usize) -> usize {
        let len = self.gathered().len().min(most);
        let charge = self.0.as_mut().and_then(|frames| frames.charge.as_mut());
        charge.map_or(0, |charge| charge.grow_to(len))
    }
}

impl Frames {
    fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        let Some(item) = ready!(self.poll_unread(cx)) else { return Poll::Ready(0) };
        let len = data_len(&item);
        match item.map(Frame::into_data) {
            Ok(Ok(data)) if self.first.is_empty() && self.more.is_empty() => self.first = data,
            Ok(Ok(data)) => self.more.push_back(Ok(Frame::data(data))),
            Ok(Err(trailers)) => self.more.push_back(Ok(trailers)),
            Err(error) => self.more.push_back(Err(error)),
        }
        Poll::Ready(len)
    }

    fn poll_gather(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        match ready!(self.poll_unread(cx)).transpose()?.map(Frame::into_data) {
            Some(Ok(chunk)) => self.first = append(mem::take(&mut self.first), chunk),
            Some(Err(trailers)) => self.more.push_back(Ok(trailers)),
            None => {}
        }
        Poll::Ready(Ok(()))
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let item = if !self.first.is_empty() {
            self.charge = None;
            Some(Ok(Frame::data(mem::take(&mut self.first))))
        } else if !self.more.is_empty() {
            self.more.pop_front()
        } else {
            ready!(self.poll_unread(cx))
        };
        if let Some(item) = &item {
            self.hint = hint_after(&self.hint, item);
        }
        Poll::Ready(item)
    }

    fn poll_unread(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        use http_body::Body;
        let Some(unread) = &mut self.unread else { return Poll::Ready(None) };
        let item = ready!(Pin::new(&mut *unread).poll_frame(cx));
        if !matches!(&item, Some(Ok(frame)) if frame.is_data()) || unread.is_end_stream() {
            self.unread = None;
        }
        Poll::Ready(item)
    }
}

/// A lone chunk, such as the one that an outer layer gathered, is not copied. Several are, since
/// each may keep a much larger buffer of the server's alive.
fn append(data: Bytes, chunk: Bytes) -> Bytes {
    if data.is_empty() {
        return chunk;
    }
    let mut data = BytesMut::from(data);
    data.extend_from_slice(&chunk);
    data.freeze()
}

pub(super) fn data_len(item: &Item) -> usize {
    item.as_ref().ok().and_then(Frame::data_ref).map_or(0, Bytes::len)
}

/// What is left of `hint` after `item`.
fn hint_after(hint: &SizeHint, item: &Item) -> SizeHint {
    let len = data_len(item) as u64;
    let mut left = SizeHint::new();
    left.set_lower(hint.lower().saturating_sub(len));
    if let Some(upper) = hint.upper() {
        left.set_upper(upper.saturating_sub(len));
    }
    left
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        self.0.as_mut().map_or(Poll::Ready(None), |frames| frames.poll_next(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|it| it.first.is_empty() && it.more.is_empty())
            && self.is_complete()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |frames| frames.hint)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body")
            .field("size_hint", &http_body::Body::size_hint(self))
            .finish_non_exhaustive()
    }
}
