//! What a layer was told, and what follows from it for one request.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Method, Response, request::Parts};

use super::{
    Body, Refusal,
    key::{Extractor, Progress},
    read_ahead::{Intake, ReadAhead},
    refusal::InDefaultFormat,
    streaming::Terms,
};
use crate::{Acquire, Hold, Key, Locker, Mode, Options, locker::run::Ending};

type ExactName = dyn Fn(&str, &str) -> String + Send + Sync;
type OnRefusal = dyn Fn(&Refusal) -> Response<Body> + Send + Sync;

#[derive(Clone)]
pub(super) struct Config {
    pub locker: Locker,
    pub resources: Vec<(&'static str, Extractor)>,
    pub options: Options,
    pub locks_method: Option<fn(&Method) -> bool>,
    pub shared_reads: bool,
    pub ending: Ending,
    pub release_at_head: bool,
    pub read_ahead: ReadAhead,
    pub exact_name: Option<Arc<ExactName>>,
    pub on_refusal: Option<Arc<OnRefusal>>,
}

/// How far the search for one request's keys has come.
#[derive(Default)]
pub(super) struct Search {
    resources_done: usize,
    progress: Progress,
    /// Begun with the first key.
    acquire: Option<Acquire>,
}

impl Config {
    pub fn new(locker: &Locker) -> Self {
        Self {
            locker: locker.clone(),
            resources: Vec::new(),
            options: locker.options(),
            locks_method: None,
            shared_reads: false,
            ending: Ending::default(),
            release_at_head: false,
            read_ahead: ReadAhead::default(),
            exact_name: None,
            on_refusal: None,
        }
    }

    /// Finds the request's keys and receives its body. With no keys, it goes unlocked.
    pub fn poll_keys<B: http_body::Body + 'static>(
        &self,
        search: &mut Search,
        head: &mut Parts,
        body: &mut Intake<B>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Acquire>, Refusal>> {
        if self.locks_method.is_some_and(|locks| !locks(&head.method)) {
            return Poll::Ready(Ok(None));
        }
        while let Some((resource, id)) = self.resources.get(search.resources_done) {
            let ids = ready!(id.poll_ids(&mut search.progress, head, body, &self.read_ahead, cx))?;
            for id in ids.iter() {
                let acquire = search.acquire.get_or_insert_with(|| self.acquire(head));
                match &self.exact_name {
                    None => acquire.add_id(resource, id),
                    Some(name) => acquire.add(&Key::exact(resource, name(resource, id))),
                }
            }
            search.resources_done += 1;
        }
        if search.acquire.is_some() {
            ready!(body.poll_ahead(&self.read_ahead, cx))?;
        }
        Poll::Ready(Ok(search.acquire.take()))
    }

    fn acquire(&self, head: &Parts) -> Acquire {
        let mut options = self.options;
        if self.shared_reads && matches!(head.method, Method::GET | Method::HEAD) {
            options.mode = Mode::Shared;
        }
        let acquire = Acquire::new(&self.locker, options);
        match head.extensions.get::<Hold>() {
            Some(outer) => acquire.within(outer),
            None => acquire,
        }
    }

    pub fn streaming_terms(&self) -> Option<Terms> {
        let confirms_release = self.ending.confirms_release || self.options.wait.is_never();
        let ending = Ending { confirms_release, ..self.ending };
        let lease_millis = self.options.lease.length().as_millis() as u32;
        (!self.release_at_head).then_some(Terms { lease_millis, ending })
    }

    pub fn respond(&self, refusal: Refusal) -> Response<Body> {
        let mut response = match &self.on_refusal {
            Some(respond) => {
                let mut response = respond(&refusal);
                response.extensions_mut().remove::<InDefaultFormat>();
                response
            }
            None => refusal.to_response().map(Body::new),
        };
        response.extensions_mut().insert(refusal);
        response
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resources: Vec<_> = self.resources.iter().map(|(resource, _)| resource).collect();
        f.debug_struct("Config")
            .field("resources", &resources)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
