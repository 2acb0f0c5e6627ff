use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;
use http::request::Parts;

use super::Ids;
use crate::{Cause, Refusal, http::read_ahead::Content};

pub(super) type Found = Result<Ids, Refusal>;
type Read = dyn Fn(&mut Parts, &Content) -> Found + Send + Sync;
type LookUp = dyn Fn(Parts) -> BoxFuture<'static, Found> + Send + Sync;

/// Finds the id to lock in a request. Made by the functions of [this module](super).
#[derive(Clone)]
#[must_use]
pub struct Extractor {
    source: Source,
    optional: bool,
    reads_body: bool,
}

#[derive(Clone)]
enum Source {
    Read(Arc<Read>),
    LookUp(Arc<LookUp>),
    Pair(Box<Pair>),
}

#[derive(Clone)]
struct Pair {
    first: Extractor,
    second: Extractor,
    join: fn(Ids, Ids) -> Found,
}

impl Extractor {
    /// One id made of both, such as a tenant and its order: `acme:7`.
    ///
    /// A `:` or `%` within a part is percent-encoded, so parts cannot run together. Beside a list,
    /// the other part is combined with each of its ids. If either part skips, so does the whole.
    pub fn and(self, second: Self) -> Self {
        self.pair(second, Ids::and)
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
        self.pair(second, Ids::also)
    }

    /// Skips an id that the request does not have. One that is repeated or unparsable is still
    /// refused. Default: a missing id is a 400.
    ///
    /// A request with no id left runs unlocked, so its handler takes an `Option<Hold>`.
    pub fn optional(self) -> Self {
        match self.source {
            Source::Pair(pair) => pair.first.optional().pair(pair.second.optional(), pair.join),
            _ => Self { optional: true, ..self },
        }
    }

    pub(super) fn of_head(read: impl Fn(&mut Parts) -> Found + Send + Sync + 'static) -> Self {
        Self::new(Source::Read(Arc::new(move |head, _| read(head))), false)
    }

    pub(super) fn of_body(
        read: impl Fn(&Parts, &Content) -> Found + Send + Sync + 'static,
    ) -> Self {
        Self::new(Source::Read(Arc::new(move |head, content| read(head, content))), true)
    }

    pub(super) fn of_look_up(look_up: Arc<LookUp>) -> Self {
        Self::new(Source::LookUp(look_up), false)
    }

    fn pair(self, second: Self, join: fn(Ids, Ids) -> Found) -> Self {
        let reads_body = self.reads_body || second.reads_body;
        Self::new(Source::Pair(Box::new(Pair { first: self, second, join })), reads_body)
    }

    fn new(source: Source, reads_body: bool) -> Self {
        Self { source, optional: false, reads_body }
    }

    pub(in crate::http) fn reads_body(&self) -> bool {
        self.reads_body
    }

    pub(in crate::http) async fn extract(&self, head: &mut Parts, content: &Content) -> Found {
        let found = match &self.source {
            Source::Read(read) => read(head, content),
            Source::LookUp(look_up) => {
                let looking_up = look_up(head.clone());
                looking_up.await
            }
            Source::Pair(pair) => pair.extract(head, content).await,
        };
        match found {
            Err(refusal) if self.optional && refusal.cause() == Cause::KeyMissing => {
                Ok(Ids::skip())
            }
            found => found,
        }
    }
}

impl Pair {
    fn extract<'a>(&'a self, head: &'a mut Parts, content: &'a Content) -> BoxFuture<'a, Found> {
        Box::pin(async move {
            let first = self.first.extract(head, content).await?;
            (self.join)(first, self.second.extract(head, content).await?)
        })
    }
}

impl fmt::Debug for Extractor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extractor").finish_non_exhaustive()
    }
}
