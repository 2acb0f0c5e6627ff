use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::future::BoxFuture;
use http::request::Parts;
use smallvec::SmallVec;

use super::Ids;
use crate::{
    Cause, Refusal,
    http::read_ahead::{Content, Intake, ReadAhead},
};

pub(super) type Found = Result<Ids, Refusal>;
type ReadHead = dyn Fn(&mut Parts) -> Found + Send + Sync;
type ReadBody = dyn Fn(&Parts, Content<'_>) -> Found + Send + Sync;
type LookUp = dyn Fn(Parts) -> BoxFuture<'static, Found> + Send + Sync;

/// Finds the id to lock in a request. Made by the functions of [this module](super).
#[derive(Clone)]
#[must_use]
pub struct Extractor {
    /// In postfix order, so that an extraction can pause at any step without a box for the rest.
    steps: Vec<Step>,
}

#[derive(Clone)]
enum Step {
    Find {
        source: Source,
        optional: bool,
    },
    /// Makes one result of the last two.
    Join(fn(Ids, Ids) -> Found),
}

#[derive(Clone)]
enum Source {
    Head(Arc<ReadHead>),
    Body(Arc<ReadBody>),
    LookUp(Arc<LookUp>),
}

/// How far an extractor has come with one request.
#[derive(Default)]
pub(in crate::http) struct Progress {
    steps_done: usize,
    results: SmallVec<Ids, 1>,
    look_up: Option<BoxFuture<'static, Found>>,
}

impl Extractor {
    /// One id made of both, such as a tenant and its order: `acme:7`. Elsewhere that key is written
    /// `("order", "acme", 7)`.
    ///
    /// A `:` or `%` within a part is percent-encoded, so parts cannot run together. Beside a list,
    /// the other part is combined with each of its ids. If either part skips, so does the whole.
    pub fn and(self, second: Self) -> Self {
        self.join(second, Ids::and)
    }

    /// The ids of both, locked together or not at all, such as the two accounts of a transfer.
    ///
    /// For ids of another resource, see [`LockLayer::also`](crate::LockLayer::also).
    ///
    /// ```
    /// use tower_lock::key;
    ///
    /// let accounts = key::json::<u64>("from").also(key::json::<u64>("to"));
    /// ```
    pub fn also(self, second: Self) -> Self {
        self.join(second, Ids::also)
    }

    /// Skips an id that the request does not have, or leaves empty. One that is repeated or
    /// unparsable is still refused. Default: a missing id is a 400.
    ///
    /// A request with no id left runs unlocked, so its handler takes an `Option<Hold>`.
    pub fn optional(mut self) -> Self {
        for step in &mut self.steps {
            if let Step::Find { optional, .. } = step {
                *optional = true;
            }
        }
        self
    }

    pub(super) fn of_head(read: impl Fn(&mut Parts) -> Found + Send + Sync + 'static) -> Self {
        Self::new(Source::Head(Arc::new(read)))
    }

    pub(super) fn of_body(
        read: impl Fn(&Parts, Content<'_>) -> Found + Send + Sync + 'static,
    ) -> Self {
        Self::new(Source::Body(Arc::new(read)))
    }

    pub(super) fn of_look_up(look_up: Arc<LookUp>) -> Self {
        Self::new(Source::LookUp(look_up))
    }

    fn new(source: Source) -> Self {
        Self { steps: vec![Step::Find { source, optional: false }] }
    }

    fn join(mut self, second: Self, join: fn(Ids, Ids) -> Found) -> Self {
        self.steps.extend(second.steps);
        self.steps.push(Step::Join(join));
        self
    }

    /// Leaves `progress` ready for another extractor if it succeeds.
    pub(in crate::http) fn poll_ids<B: http_body::Body + 'static>(
        &self,
        progress: &mut Progress,
        head: &mut Parts,
        body: &mut Intake<B>,
        limits: &ReadAhead,
        cx: &mut Context<'_>,
    ) -> Poll<Found> {
        loop {
            let ids = match &self.steps[progress.steps_done] {
                Step::Find { source, optional } => {
                    let found = match source {
                        Source::Head(read) => read(head),
                        Source::Body(read) => read(head, ready!(body.poll_content(limits, cx))?),
                        Source::LookUp(start) => ready!(progress.poll_look_up(&**start, head, cx)),
                    };
                    if *optional && is_absent(&found) { Ids::skip() } else { found? }
                }
                Step::Join(join) => {
                    let mut last = || progress.results.pop().expect("a join follows its two parts");
                    let second = last();
                    join(last(), second)?
                }
            };
            if progress.steps_done + 1 == self.steps.len() {
                progress.steps_done = 0;
                return Poll::Ready(Ok(ids));
            }
            progress.results.push(ids);
            progress.steps_done += 1;
        }
    }
}

impl Progress {
    fn poll_look_up(&mut self, start: &LookUp, head: &Parts, cx: &mut Context<'_>) -> Poll<Found> {
        let look_up = self.look_up.get_or_insert_with(|| start(head.clone()));
        let found = ready!(look_up.as_mut().poll(cx));
        self.look_up = None;
        Poll::Ready(found)
    }
}

fn is_absent(found: &Found) -> bool {
    match found {
        Ok(ids) => ids.iter().eq([""]),
        Err(refusal) => refusal.cause() == Cause::KeyMissing,
    }
}

impl fmt::Debug for Extractor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extractor").finish_non_exhaustive()
    }
}
