//! Locks on a majority of independent Redis servers.
//!
//! A batch becomes one [`Ballot`](ballot::Ballot), which a [`Round`] puts to every [`Voter`] at
//! once. The answer goes back as soon as the votes decide each step, and slower nodes finish in
//! the background. Nodes would order a queue differently, so there is none: `wants.lua` only says
//! whom to wake.

mod admin;
mod ballot;
mod batch;
mod claims;
mod round;
mod tally;
mod voter;

use std::{
    collections::HashSet,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};

use self::{claims::Claims, round::Round, voter::Voter};
use super::{
    Capabilities, Credentials, Inspection, KeyReport, Listener, Op, Page, Reply, Signal, Store,
    StoreError, async_trait,
    redis::server::{Context, FixedAddress, Kind, Node, RedisUrl, keep_watch, pass_on_wakeups},
};

const CATCH_UP_INTERVAL: Duration = Duration::from_millis(200);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Locks that a majority of independent Redis or Valkey servers must grant.
///
/// It goes on working while a minority of them is down. It keeps no queue, so it offers no strict
/// order. [`Locker::connect`](crate::Locker::connect) makes one from a URL.
pub struct RedlockStore {
    url: RedisUrl,
    voters: Vec<Arc<Voter>>,
    claims: Mutex<Claims>,
    /// The run ids of the nodes that need not wait for a lease after their start.
    founders: OnceLock<SmolStr>,
    last_number: AtomicU64,
    /// The locker's default lease, in milliseconds.
    usual_lease: AtomicU64,
}

impl RedlockStore {
    /// A store for `redlock://user:password@host:6379,host:6379,host:6379/0`. It connects on first
    /// use.
    ///
    /// `rediss+redlock://` turns on TLS. The credentials, the database and the parameters, which are
    /// those of [`RedisStore::from_url`](super::RedisStore::from_url), apply to every node.
    ///
    /// # Errors
    ///
    /// As for [`RedisStore::from_url`](super::RedisStore::from_url), or an address is given twice.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let url = RedisUrl::parse(url)?;
        if url.kind != Kind::Redlock {
            return Err(StoreError::permanent("a Redlock URL starts with `redlock://`"));
        }
        let mut addresses = HashSet::new();
        let mut names = url.addresses.iter().map(|address| address.to_string().to_lowercase());
        match names.find(|name| !addresses.insert(name.clone())) {
            Some(twice) => Err(StoreError::permanent(format!(
                "the Redlock node {twice} is given twice, and nodes must be independent"
            ))),
            None => Ok(Self::new(url)),
        }
    }

    /// Logs in to every node with credentials that rotate. Default: those in the URL.
    #[must_use]
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.url.dialer.credentials = Some(credentials);
        Self::new(self.url)
    }

    fn new(url: RedisUrl) -> Self {
        let voters = url.addresses.iter().map(|address| {
            let authority = FixedAddress(url.dialer.at(address.clone()));
            Voter::new(address.to_string(), Node::new(authority, Context::new(url.replicas)))
        });
        Self {
            voters: voters.collect(),
            url,
            claims: Mutex::new(Claims::new()),
            founders: OnceLock::new(),
            last_number: AtomicU64::new(0),
            usual_lease: AtomicU64::new(0),
        }
    }

    async fn attend(&self, node: &Arc<Node>, listener: &Listener) {
        let context = node.context();
        context.add_locker(listener);
        tokio::join!(
            pass_on_wakeups(context, listener, None, || node.session()),
            keep_watch(context, || vec![node.clone()], || !self.claims.lock().is_empty()),
        );
    }

    /// Passes on the nodes' signals, under the ids that the locker knows.
    async fn relay(&self, listener: &Listener) {
        let (inner, mut signals) = Listener::new(listener.instance(), listener.lease());
        let inner = inner.with_owner(listener.owner());
        let nodes = join_all(self.voters.iter().map(|voter| self.attend(&voter.node, &inner)));
        let relay = async {
            while let Some(signal) = signals.recv().await {
                let signal = match signal {
                    Signal::Check(attempt) => self.claims.lock().behind(attempt).map(Signal::Check),
                    // One node's word grants nothing.
                    Signal::Granted { .. } | Signal::Leased { .. } => None,
                    Signal::Freed(_) | Signal::CheckAll => Some(signal),
                };
                signal.into_iter().for_each(|signal| listener.send(signal));
            }
        };
        tokio::join!(nodes, relay);
    }

    /// Gets missed withdrawals to a node that is back, even when nothing else is sent.
    async fn catch_up(&self) {
        loop {
            sleep(CATCH_UP_INTERVAL).await;
            Round::start(&self.voters, |_, voter| {
                voter.has_missed().then(|| voter.vote(self.ballot(Vec::new())))
            });
        }
    }

    async fn sweep(&self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            self.claims.lock().sweep(Instant::now());
        }
    }
}

#[async_trait]
impl Store for RedlockStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities { queues: false, reports: true, ..Capabilities::default() }
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.require_voters().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        self.apply_batch(batch).await
    }

    async fn listen(&self, listener: Listener) {
        self.usual_lease.fetch_max(listener.lease().as_millis() as u64, Relaxed);
        tokio::join!(self.relay(&listener), self.catch_up(), self.sweep());
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.holders(name).await.map(Inspection::from)
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.remove_holders(name).await
    }

    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        self.holders(name).await
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        self.names(prefix, cursor, limit).await
    }

    async fn guarantees(&self) -> Result<Vec<String>, StoreError> {
        self.margins().await
    }
}

impl fmt::Debug for RedlockStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes: Vec<_> = self.voters.iter().map(|voter| &voter.address).collect();
        f.debug_struct("RedlockStore").field("nodes", &nodes).finish_non_exhaustive()
    }
}
