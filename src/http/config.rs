//! What a layer was told, and what follows from it for one request.

use std::{fmt, sync::Arc};

use http::{Method, Response, Version, header, request::Parts};
use smallvec::SmallVec;

use super::{
    Body, Refusal,
    key::Extractor,
    read_ahead::{Content, ReadAhead},
};
use crate::{Acquire, Hold, Key, Locker, Mode, Options};

type Keys = SmallVec<[Key; 1]>;
type ExactName = dyn Fn(&str, &str) -> String + Send + Sync;
type OnRefusal = dyn Fn(&Refusal) -> Response<Body> + Send + Sync;

#[derive(Clone)]
pub(super) struct Config {
    pub locker: Locker,
    pub resources: Vec<(&'static str, Extractor)>,
    pub options: Options,
    pub locks_method: Option<fn(&Method) -> bool>,
    pub shared_reads: bool,
    pub cancel_on_drop: bool,
    pub release_at_head: bool,
    pub read_ahead: ReadAhead,
    pub exact_name: Option<Arc<ExactName>>,
    pub on_refusal: Option<Arc<OnRefusal>>,
}

impl Config {
    pub fn new(locker: &Locker) -> Self {
        Self {
            locker: locker.clone(),
            resources: Vec::new(),
            options: locker.options(),
            locks_method: None,
            shared_reads: false,
            cancel_on_drop: false,
            release_at_head: false,
            read_ahead: ReadAhead::default(),
            exact_name: None,
            on_refusal: None,
        }
    }

    /// Finds the request's keys and receives its body. No keys means that it goes unlocked.
    pub async fn prepare<B>(
        &self,
        head: &mut Parts,
        body: &mut B,
        grpc: bool,
    ) -> Result<Keys, Refusal>
    where
        B: http_body::Body + 'static,
    {
        let mut keys = Keys::new();
        if is_preflight(head) || self.locks_method.is_some_and(|locks| !locks(&head.method)) {
            return Ok(keys);
        }
        // A gRPC call may stream for as long as it lasts. Over HTTP/1 it is none, whatever it says.
        let streams = grpc && head.version >= Version::HTTP_2;
        let mut unread = !streams && !body.is_end_stream();
        let mut content = if streams { Content::Grpc } else { Content::EMPTY };
        for (resource, extractor) in &self.resources {
            if unread && extractor.reads_body() {
                content = Box::pin(self.read_ahead.read(body, true)).await?;
                unread = false;
            }
            let ids = extractor.extract(head, &content).await?;
            keys.extend(ids.iter().map(|id| self.key(resource, id)));
        }
        if unread && !keys.is_empty() {
            Box::pin(self.read_ahead.read(body, false)).await?;
        }
        Ok(keys)
    }

    fn key(&self, resource: &'static str, id: &str) -> Key {
        match &self.exact_name {
            None => Key::new(resource, id),
            Some(name) => Key::exact(resource, name(resource, id)),
        }
    }

    pub fn acquire(&self, keys: Keys, head: &Parts) -> Acquire {
        let mut options = self.options;
        if self.shared_reads && matches!(head.method, Method::GET | Method::HEAD) {
            options.mode = Mode::Shared;
        }
        let acquire = self.locker.lock_all(keys).options(options);
        match head.extensions.get::<Hold>() {
            Some(outer) => acquire.within(outer),
            None => acquire,
        }
    }

    /// Without a wait, a client's next request would be refused by a release still on its way.
    pub fn confirms_release(&self) -> bool {
        self.options.wait.is_never()
    }

    pub fn refuse(&self, refusal: impl Into<Refusal>, grpc: bool) -> Response<Body> {
        let refusal = refusal.into().with_grpc(grpc);
        let mut response = match &self.on_refusal {
            Some(respond) => respond(&refusal),
            None => refusal.to_response().map(Body::new),
        };
        response.extensions_mut().insert(refusal);
        response
    }
}

fn is_preflight(head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(header::ORIGIN)
        && head.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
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
