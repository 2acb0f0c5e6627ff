//! Locks on Redis or Valkey.
//!
//! The [`Topology`] takes a batch to its primary, or each share of it to a primary of a cluster.
//! There it becomes one call of a script. All that concerns a single server is in [`server`].

mod batch;
mod cluster;
mod generations;
mod health;
mod holdings;
mod sentinel;
pub(super) mod server;
mod topology;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bb8_redis::{RedisConnectionManager, bb8::Pool};
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::Client;
use tokio::time::Instant;

use self::{
    batch::{Item, Replies},
    holdings::Holdings,
    server::{
        Context, Endpoint, Kind, RedisUrl, Request, keep_watch, next_cursor, pass_on_wakeups,
        read_cursor,
    },
    topology::{Route, Source, Topology},
};
use super::{
    Capabilities, Credentials, Inspection, KeyReport, Listener, Op, Page, Reply, Store, StoreError,
    async_trait,
};

/// Locks on Redis or Valkey: one server, with or without replicas, Sentinel, or Cluster.
///
/// [`Locker::connect`](crate::Locker::connect) makes one from a URL. Name this type to use a pool
/// of your own, or credentials that rotate. Clones share their connections. A setter gives a new
/// store, and changes no clone.
#[derive(Clone)]
pub struct RedisStore(Arc<Inner>);

#[derive(Clone)]
struct Settings {
    source: Source,
    replicas: Option<usize>,
    subscriber: Option<Client>,
}

struct Inner {
    settings: Settings,
    context: Arc<Context>,
    topology: Topology,
    holdings: Mutex<Holdings>,
    has_passed_check: AtomicBool,
}

impl RedisStore {
    /// A store for the servers that `url` names. It connects on first use.
    ///
    /// | Topology | URL |
    /// |---|---|
    /// | One primary, or any node of a cluster | `redis://user:password@host:6379/0` |
    /// | Sentinel | `redis+sentinel://user:password@host:26379,host:26379/service/0` |
    /// | Cluster | `redis+cluster://user:password@host:6379,host:6379` |
    ///
    /// `rediss` in place of `redis` turns on TLS. The redis crate's other URLs work too: `valkey`,
    /// `valkeys`, `unix`, and a final `#insecure`, which accepts any certificate.
    ///
    /// | Parameter | Meaning | Default |
    /// |---|---|---|
    /// | `replicas` | As in [`replicas`](Self::replicas) | As there |
    /// | `tls_ca` | A PEM file of authorities, or of the server's own certificate | The system's |
    /// | `tls_cert`, `tls_key` | PEM files of a client certificate and its key | None |
    /// | `sentinel_username`, `sentinel_password` | Credentials for the sentinels | None |
    ///
    /// # Errors
    ///
    /// The URL is malformed, has a misspelt parameter, needs a cargo feature that is off, or names
    /// a certificate file that cannot be read.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let url = RedisUrl::parse(url)?;
        if url.kind == Kind::Redlock {
            return Err(StoreError::permanent("this URL is for `RedlockStore`"));
        }
        let replicas = url.replicas;
        Ok(Self::new(Settings { source: Source::Url(url.into()), replicas, subscriber: None }))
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
        let source = Source::Pool(Endpoint::Pool(pool));
        Self::new(Settings { source, replicas: None, subscriber: None })
    }

    /// Receives wake-ups through this client, which must lead to the same server. Default: as the
    /// URL says, and no wake-ups for a pool.
    #[must_use]
    pub fn subscribe_with(self, client: Client) -> Self {
        Self::new(Settings { subscriber: Some(client), ..self.0.settings.clone() })
    }

    /// Sets how many replicas must acknowledge a grant or renewal, come what may. Default: one, or
    /// all under Sentinel, for as long as the server has them.
    #[must_use]
    pub fn replicas(self, count: usize) -> Self {
        Self::new(Settings { replicas: Some(count), ..self.0.settings.clone() })
    }

    /// Logs in to the data nodes with credentials that rotate. Default: those in the URL. A pool
    /// logs in by itself, and does not use these.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        let mut settings = self.0.settings.clone();
        if let Source::Url(url) = &mut settings.source {
            url.dialer.credentials = Some(credentials);
        }
        Self::new(settings)
    }

    fn new(settings: Settings) -> Self {
        let context = Context::new(settings.replicas);
        let topology = Topology::new(&settings.source, &context);
        let (holdings, has_passed_check) = Default::default();
        Self(Arc::new(Inner { settings, context, topology, holdings, has_passed_check }))
    }

    async fn send(&self, items: &mut [Item<'_>]) -> Result<Replies, StoreError> {
        match self.0.topology.route().await? {
            Route::Primary(node) => {
                if items.iter().any(Item::is_new) {
                    node.opened().await?;
                }
                batch::apply(node, items).await
            }
            Route::Cluster(cluster) => Box::pin(cluster.apply(items)).await,
        }
    }

    async fn report(&self, request: Request, name: &str) -> Result<KeyReport, StoreError> {
        match self.0.topology.route().await? {
            Route::Primary(node) => node.report(request, name).await,
            Route::Cluster(cluster) => cluster.report(request, name).await,
        }
    }
}

#[async_trait]
impl Store for RedisStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities { lasting_claims: true, reports: true, ..Capabilities::default() }
    }

    async fn check(&self) -> Result<(), StoreError> {
        let Inner { topology, has_passed_check, .. } = &*self.0;
        let (nodes, thorough) = (topology.nodes().await?, !has_passed_check.load(Relaxed));
        let checks = join_all(nodes.iter().map(|node| health::check(node, thorough))).await;
        checks.into_iter().collect::<Result<(), _>>().inspect_err(|_| topology.doubt())?;
        has_passed_check.store(true, Relaxed);
        Ok(())
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        let Inner { context, holdings, .. } = &*self.0;
        let Some(longest) = batch.iter().map(|op| op.lease).max() else { return Ok(Vec::new()) };
        context.note_lease(longest);
        let (closure, sent) = (context.closure(), Instant::now());
        let mut items = {
            let holdings = holdings.lock();
            Vec::from_iter(batch.iter().map(|op| holdings.item(op, closure, sent)))
        };
        let outcome = self.send(&mut items).await;
        holdings.lock().note(batch, outcome.as_deref().unwrap_or_default(), sent);
        outcome
    }

    async fn listen(&self, listener: Listener) {
        let Inner { settings, context, topology, holdings, .. } = &*self.0;
        context.add_locker(&listener);
        holdings.lock().add_locker(listener.instance());
        let subscriber = settings.subscriber.as_ref();
        tokio::join!(
            pass_on_wakeups(context, &listener, subscriber, || topology.any_session()),
            keep_watch(
                context,
                || topology.known_nodes(),
                || holdings.lock().has_any(Instant::now())
            ),
        );
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.report(Request::Inspect, name).await.map(Inspection::from)
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        Ok(self.report(Request::Release, name).await?.holders.len())
    }

    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        let mut report = self.report(Request::Inspect, name).await?;
        // An instance tells every primary who it is.
        let node = match self.0.topology.route().await? {
            Route::Primary(node) => Some(node.clone()),
            Route::Cluster(cluster) => cluster.node_of(name).await?,
        };
        if let Some(node) = node {
            node.add_owners(&mut report).await?;
        }
        Ok(report)
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        let (nodes, (index, own)) = (self.0.topology.nodes().await?, read_cursor(cursor)?);
        let Some(node) = nodes.get(index) else { return Ok(Page::new(Vec::new(), None)) };
        let page = node.list(prefix, own, limit).await?;
        Ok(Page::new(page.items, next_cursor(index, nodes.len(), page.next)))
    }

    async fn guarantees(&self) -> Result<Vec<String>, StoreError> {
        let mut sentences = Vec::new();
        for node in self.0.topology.nodes().await? {
            for sentence in node.guarantees().await? {
                if !sentences.contains(&sentence) {
                    sentences.push(sentence);
                }
            }
        }
        Ok(sentences)
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
