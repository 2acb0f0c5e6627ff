//! Drives a store one operation at a time, as one instance.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc::UnboundedReceiver, task::JoinSet, time::timeout};
use tower_lock::store::{
    Action, ClaimId, InstanceId, Listener, Mode, MySqlStore, Op, PostgresStore, Reply, Signal,
    Store,
};

pub use crate::support::op::with;
use crate::support::process::PATIENCE;

/// Outlasts every wait in a test, so that expiry cannot pass for anything else.
pub const LONG: Duration = Duration::from_mins(10);

pub struct Client {
    pub store: Arc<dyn Store>,
    instance: InstanceId,
    listening: JoinSet<()>,
}

impl Client {
    pub fn new(url: &str) -> Self {
        let store: Arc<dyn Store> = if url.starts_with("postgres") {
            Arc::new(PostgresStore::from_url(url).unwrap())
        } else {
            Arc::new(MySqlStore::from_url(url).unwrap())
        };
        Self { store, instance: InstanceId(fastrand::u64(..)), listening: JoinSet::new() }
    }

    /// Starts the store's background work, with a sweep about every `lease`.
    pub fn listen(&mut self, lease: Duration) -> Signals {
        let (listener, signals) = Listener::new(self.instance, lease);
        let store = Arc::clone(&self.store);
        self.listening.spawn(async move { store.listen(listener).await });
        Signals(signals)
    }

    /// An operation that places a new exclusive claim.
    pub fn claim(&self, name: &str) -> Op {
        let claim = ClaimId { instance: self.instance, serial: fastrand::u64(..) };
        Op::new(Action::Queue, name, claim, Mode::Exclusive, LONG)
    }

    pub async fn send(&self, action: Action, claim: &Op) -> Reply {
        self.store.apply(&[with(action, claim)]).await.unwrap().remove(0).unwrap()
    }

    /// Takes a free key.
    pub async fn hold(&self, name: &str) -> (Op, u64) {
        let claim = self.claim(name);
        let grant = grant_of(self.send(Action::Try, &claim).await);
        (claim, grant)
    }
}

pub struct Signals(UnboundedReceiver<Signal>);

impl Signals {
    pub async fn next(&mut self) -> Signal {
        timeout(PATIENCE, self.0.recv()).await.expect("a signal comes").expect("the store listens")
    }
}

#[track_caller]
pub fn grant_of(reply: Reply) -> u64 {
    match reply {
        Reply::Granted { grant, .. } => grant,
        other => panic!("not granted: {other:?}"),
    }
}
