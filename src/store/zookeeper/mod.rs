//! Claims as ephemeral sequential nodes. A round is one pipeline of requests.

mod claims;
mod connect;
mod owned;
mod paths;
mod session;
mod writes;

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{sync, task::JoinHandle, time::sleep};
use zookeeper_client::{AddWatchMode, CreateMode, EventType};

use self::{
    owned::Owned,
    session::{Session, failed, or_absent},
};
use super::{
    Credentials, InstanceId, Page, StoreError, async_trait,
    consensus::{Cluster, Lines, Node, Nodes, Report, Round, Standings, Step},
    plumbing::{Link, forward_store},
};

/// The session timeout until a locker has told its lease.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const REAP_INTERVAL: Duration = Duration::from_millis(100);

/// Locks in ZooKeeper 3.6 or later.
///
/// ```
/// use tower_lock::store::ZooKeeperStore;
///
/// let store = ZooKeeperStore::from_url("zookeeper://zk-1:2181,zk-2:2181/shop/locks")?;
/// # Ok::<(), tower_lock::store::StoreError>(())
/// ```
pub struct ZooKeeperStore(Lines<ZooKeeper>);

impl ZooKeeperStore {
    /// A store for `zookeeper://user:password@host:port,host:port/root?parameters`, which connects
    /// on first use. Only a host is required; the root is `/tower-lock` by default.
    ///
    /// | Parameter | Meaning |
    /// |---|---|
    /// | `tls_ca` | TLS, trusting this PEM file |
    /// | `tls_cert`, `tls_key` | The client's certificate and key, as PEM files |
    /// | `fence_floor` | A fence that all of this store's fences will exceed |
    ///
    /// TLS needs the cargo feature `zookeeper-tls`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed or has an unknown parameter.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        Cluster::parse(url, "zookeeper", 2181).map(Self::new)
    }

    /// Logs in with credentials that rotate. Default: those of the URL.
    ///
    /// To ZooKeeper another password is another user, whom the root's ACL has to admit.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        let mut cluster = self.0.nodes.cluster.clone();
        cluster.credentials = Some(credentials);
        Self::new(cluster)
    }

    fn new(cluster: Cluster) -> Self {
        let standings = Arc::<Mutex<Standings>>::default();
        let zookeeper = Arc::new_cyclic(|this| ZooKeeper {
            cluster,
            link: Link::new(),
            timeout: Mutex::new(DEFAULT_TIMEOUT),
            standings: standings.clone(),
            owned: sync::Mutex::default(),
            this: this.clone(),
            reaper: Mutex::default(),
        });
        Self(Lines::new(zookeeper, standings))
    }
}

forward_store!(for ZooKeeperStore, |this| this.0);

impl fmt::Debug for ZooKeeperStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ZooKeeperStore").field(&self.0.nodes.cluster).finish()
    }
}

struct ZooKeeper {
    cluster: Cluster,
    link: Link<Session>,
    /// The session timeout to ask for.
    timeout: Mutex<Duration>,
    standings: Arc<Mutex<Standings>>,
    /// Held for a whole round, so that no two rounds create a node for one claim.
    owned: sync::Mutex<Owned>,
    this: Weak<Self>,
    reaper: Mutex<Option<JoinHandle<()>>>,
}

impl ZooKeeper {
    /// The session. If it is known to be `unused`, one with an outdated timeout is replaced.
    async fn session(&self, unused: bool) -> Result<Arc<Session>, StoreError> {
        let timeout = *self.timeout.lock();
        let usable =
            |session: &Session| session.is_open() && (!unused || session.asked_for == timeout);
        let listeners = self.standings.lock().listeners.clone();
        let open = move |cluster| Session::open(cluster, timeout, listeners.clone());
        self.link.get(usable, &self.cluster, open).await
    }

    /// Starts it on first use, and again if it ended with its runtime.
    fn start_reaper(&self) {
        let mut reaper = self.reaper.lock();
        if reaper.as_ref().is_none_or(JoinHandle::is_finished) {
            *reaper = Some(tokio::spawn(keep_reaping(self.this.clone())));
        }
    }

    /// Removes the claims whose lease is over, which the session would keep for ever.
    async fn reap(&self) -> Result<(), StoreError> {
        let mut owned = self.owned.lock().await;
        let mut overdue = owned.claims.overdue();
        // A grant may have lengthened a waiting claim's lease.
        overdue.retain(|op| !self.standings.lock().is_promised(op.claim));
        for overdue in overdue.chunks(Self::MAX_STEPS) {
            let steps: Vec<_> = overdue.iter().map(Step::remove).collect();
            owned.run(&*self.session(false).await?, &steps).await?;
        }
        Ok(())
    }
}

async fn keep_reaping(store: Weak<ZooKeeper>) {
    loop {
        sleep(REAP_INTERVAL).await;
        let Some(store) = store.upgrade() else { return };
        if let Err(error) = store.reap().await {
            tracing::debug!(%error, "could not yet remove claims whose lease is over");
        }
    }
}

#[async_trait]
impl Nodes for ZooKeeper {
    const MAX_STEPS: usize = 128;
    const MAX_IN_FLIGHT: usize = 1;

    async fn run(&self, steps: &[Step<'_>]) -> Result<Round, StoreError> {
        self.start_reaper();
        let mut owned = self.owned.lock().await;
        let session = self.session(owned.claims.is_empty()).await?;
        owned.run(&session, steps).await
    }

    async fn read(&self, name: &str) -> Result<Vec<Node>, StoreError> {
        let session = self.session(false).await?;
        let (quorum, line) = (session.reach_quorum(), session.line(&session.directory(name)));
        quorum.await?;
        line.await
    }

    async fn follow(&self, name: &str, report: Report<'_>) -> Result<(), StoreError> {
        let session = self.session(false).await?;
        let directory = session.directory(name);
        let watch = session.client.watch(&directory, AddWatchMode::PersistentRecursive);
        let line = session.line(&directory);
        let (mut changes, mut line) = (watch.await.map_err(failed)?, line.await?);
        loop {
            // Changes from before the read are here already. Only with all of them replayed is the
            // line in a state that it really had.
            let change = match changes.changed().now_or_never() {
                Some(change) => change,
                None => {
                    line.sort_by_key(|node| node.place);
                    report(&line);
                    changes.changed().await
                }
            };
            // What changes during a reconnection is never reported.
            if change.event_type == EventType::Session {
                return Ok(());
            }
            let child =
                change.path.strip_prefix(&directory).and_then(|path| path.strip_prefix('/'));
            if let Some(node) = child.and_then(paths::node) {
                line.retain(|other| *other != node);
                line.extend((change.event_type != EventType::NodeDeleted).then_some(node));
            }
        }
    }

    /// Each page reads all of the root's children, and the cursor is one of them.
    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        let (session, root) = (self.session(false).await?, &self.cluster.root);
        let (quorum, children) = (session.reach_quorum(), session.client.list_children(root));
        quorum.await?;
        let mut children = or_absent(children.await)?.unwrap_or_default();
        children.retain(|child| {
            let may_match = paths::name(child).is_none_or(|name| name.starts_with(prefix));
            child.ends_with(".lock") && Some(child.as_str()) > cursor && may_match
        });
        children.sort_unstable();
        children.truncate(limit);
        let name = async |child: &String| match paths::name(child) {
            Some(name) => Ok(Some(name)),
            None => {
                let read = or_absent(session.client.get_data(&format!("{root}/{child}")).await)?;
                Ok::<_, StoreError>(read.and_then(|(data, _)| String::from_utf8(data).ok()))
            }
        };
        let mut names = Vec::new();
        for child in &children {
            names.extend(name(child).await?.filter(|it| !it.is_empty() && it.starts_with(prefix)));
        }
        Ok(Page::new(names, Page::of_sorted(children, limit).next))
    }

    async fn write_note(&self, instance: InstanceId, note: String) -> Result<(), StoreError> {
        let (session, path) =
            (self.session(false).await?, paths::note(&self.cluster.root, instance));
        if or_absent(session.client.set_data(&path, note.as_bytes(), None).await)?.is_none() {
            let options = session.options(CreateMode::Ephemeral);
            session.client.create(&path, note.as_bytes(), &options).await.map_err(failed)?;
        }
        Ok(())
    }

    async fn read_note(&self, instance: InstanceId) -> Result<Option<Vec<u8>>, StoreError> {
        let (session, path) =
            (self.session(false).await?, paths::note(&self.cluster.root, instance));
        Ok(or_absent(session.client.get_data(&path).await)?.map(|(data, _)| data))
    }

    async fn members(&self) -> Result<usize, StoreError> {
        let (config, _) = self.session(false).await?.client.get_config().await.map_err(failed)?;
        // A lone server lists none.
        Ok(String::from_utf8_lossy(&config).matches(":participant").count().max(1))
    }

    fn note_lease(&self, lease: Duration) {
        *self.timeout.lock() = lease;
    }
}
