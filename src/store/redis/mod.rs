//! Locks on Redis or Valkey.
//!
//! A batch becomes one script [`Call`] (one for each slot, on a cluster). The [`Topology`] takes
//! it to the right [`Node`], which runs it and waits for replicas. [`History`] carries the last
//! counter value from each answer into the next call, where the script looks for a loss of data.

mod admin;
mod batch;
mod call;
#[cfg(feature = "redis-cluster")]
mod cluster;
mod connection;
mod error;
mod history;
mod node;
mod policy;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod tls;
mod topology;
mod url;
mod voting;
mod wakeups;
mod witness;

use std::{fmt, sync::Arc};

use bb8_redis::{RedisConnectionManager, bb8::Pool};
use redis::{Client, Value};

use self::{
    admin::Request,
    call::Call,
    connection::Dialer,
    history::History,
    node::{Answer, Node, Source},
    policy::Policy,
    topology::Topology,
    url::{Kind, RedisUrl},
    wakeups::Subscribed,
};
use super::{Inspection, Listener, Op, Reply, Store, StoreError, async_trait};

/// Locks on Redis or Valkey: one server, with or without replicas, Sentinel, or Cluster.
///
/// [`Locker::connect`](crate::Locker::connect) makes one from a URL. Name this type to use a pool
/// of your own. Clones share their connections.
#[derive(Clone)]
pub struct RedisStore {
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    history: Arc<History>,
    subscribed: Arc<Subscribed>,
    subscriber: Option<Client>,
}

impl RedisStore {
    /// A store for the servers that `url` names. It connects on first use.
    ///
    /// | Topology | URL |
    /// |---|---|
    /// | One primary | `redis://user:password@host:6379/0` |
    /// | Sentinel | `redis+sentinel://user:password@host:26379,host:26379/service/0` |
    /// | Cluster | `redis+cluster://user:password@host:6379,host:6379` |
    ///
    /// `rediss` in place of `redis` turns on TLS.
    ///
    /// | Parameter | Meaning | Default |
    /// |---|---|---|
    /// | `replicas` | How many replicas must acknowledge a grant | 1 if there are any |
    /// | `allow_eviction` | `true` accepts a server that may evict live locks | `false` |
    /// | `tls_ca` | A PEM file of certificate authorities | The system's |
    /// | `tls_cert`, `tls_key` | PEM files of a client certificate and its key | None |
    /// | `sentinel_username`, `sentinel_password` | Credentials for the sentinels | None |
    ///
    /// # Errors
    ///
    /// The URL is malformed, has an unknown parameter, needs a cargo feature that is off, or names
    /// a certificate file that cannot be read.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let url = RedisUrl::parse(url)?;
        let policy =
            Arc::new(Policy::new(url.replicas, url.allow_eviction, url.kind == Kind::Cluster));
        Ok(Self::new(Topology::new(&url, &policy)?, policy))
    }

    /// A store for the server behind a bb8-redis pool.
    ///
    /// The pool opens the store's connections, but they take none of its slots, so handlers that
    /// use up the pool cannot hold up a renewal. A pool cannot subscribe: waiters retry instead of
    /// being woken, unless you add [`subscribe_with`](Self::subscribe_with).
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// use bb8_redis::{RedisConnectionManager, bb8::Pool, redis::Client};
    /// use tower_lock::store::RedisStore;
    ///
    /// let url = "redis://127.0.0.1";
    /// let pool = Pool::builder().build(RedisConnectionManager::new(url)?).await?;
    /// let store = RedisStore::from_pool(pool).subscribe_with(Client::open(url)?);
    /// # Ok(()) }
    /// ```
    pub fn from_pool(pool: Pool<RedisConnectionManager>) -> Self {
        let policy = Arc::new(Policy::new(None, false, false));
        let node = Node::new(Source::Fixed(Dialer::Pool(pool)), policy.clone());
        Self::new(Topology::Primary(node), policy)
    }

    /// Receives wake-ups through this client, which must lead to the same server. Default: as the
    /// URL says, and no wake-ups for a pool.
    #[must_use]
    pub fn subscribe_with(mut self, client: Client) -> Self {
        self.subscriber = Some(client);
        self
    }

    /// Sets how many replicas must acknowledge a grant or renewal. Default: one, from the moment
    /// that the server is seen to have any.
    #[must_use]
    pub fn replicas(self, count: usize) -> Self {
        self.policy.fix_replicas(count);
        self
    }

    /// Accepts a server whose `maxmemory-policy` may evict a live lock. Default: it is refused.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        self.policy.allow_eviction();
        self
    }

    fn new(topology: Topology, policy: Arc<Policy>) -> Self {
        Self {
            history: Arc::new(History::new(topology.slot_count())),
            topology: Arc::new(topology),
            policy,
            subscribed: Arc::default(),
            subscriber: None,
        }
    }

    /// Takes note of the start of a script's reply, and returns the rest.
    fn read<'a>(&self, call: &Call, answer: &'a Answer) -> Result<&'a [Value], StoreError> {
        let items = match &answer.value {
            Value::ServerError(error) => return Err(error::explain(error.clone().into())),
            value => value.as_sequence(),
        };
        let Some([Value::Int(last), Value::Int(lost), rest @ ..]) = items else {
            return Err(error::malformed());
        };
        let lost = *lost != 0;
        if lost && self.history.note_loss(call.slot, |slot| self.topology.slots_beside(slot)) {
            tracing::warn!("Redis lost its data: no lock is granted until old leases have run out");
            self.policy.recheck_claims();
        }
        // A number that no replica has could vanish in a failover that loses no lease.
        if lost || (answer.is_durable() && !self.history.is_presumed_lost(call.slot)) {
            self.history.note_number(call.slot, *last as u64);
        }
        Ok(rest)
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn check(&self) -> Result<(), StoreError> {
        self.probe(Request::Check).await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        self.apply_batch(batch).await
    }

    async fn listen(&self, listener: Listener) {
        self.history.note_usual_lease(listener.lease());
        tokio::join!(self.pass_on_wakeups(&listener), self.pass_on_doubts(&listener), self.watch());
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.report(Request::Inspect, name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        Ok(self.report(Request::Release, name).await?.holders.len())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
