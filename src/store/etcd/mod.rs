//! Claims as etcd keys, ordered by the revision that created them. A round is one transaction.

mod connection;
mod keys;
mod leases;
mod reports;
mod writes;

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use etcd_client::{EventType, GetOptions, Txn, TxnOp, TxnOpResponse, WatchOptions};
use futures_util::future::try_join;
use tokio::time::Instant;

use self::{
    connection::{Connection, failed},
    leases::Leases,
};
use super::{
    ClaimId, Credentials, InstanceId, Page, StoreError, async_trait,
    consensus::{Change, Cluster, Kept, Lines, Node, Nodes, Report, Round, Step},
    plumbing::{Link, forward_store},
};

/// Locks in etcd.
///
/// ```
/// use tower_lock::store::EtcdStore;
///
/// let store = EtcdStore::from_url("etcd://app:secret@etcd-1:2379,etcd-2:2379?tls=true")?;
/// # Ok::<(), tower_lock::store::StoreError>(())
/// ```
pub struct EtcdStore(Lines<Etcd>);

impl EtcdStore {
    /// A store for `etcd://user:password@host:port,host:port/root?parameters`, which connects on
    /// first use. Only a host is required; the root is `/tower-lock` by default.
    ///
    /// | Parameter | Meaning |
    /// |---|---|
    /// | `tls=true` | TLS, trusting the system's certificate authorities |
    /// | `tls_ca` | TLS, trusting only this PEM file |
    /// | `tls_cert`, `tls_key` | The client's certificate and key, as PEM files |
    /// | `fence_floor` | A fence that all of this store's fences will exceed |
    ///
    /// # Errors
    ///
    /// If the URL is malformed or has an unknown parameter.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        Cluster::parse(url, "etcd", 2379).map(Self::new)
    }

    /// Logs in with credentials that rotate. Default: those of the URL.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        let mut cluster = self.0.nodes.cluster.clone();
        cluster.credentials = Some(credentials);
        Self::new(cluster)
    }

    fn new(cluster: Cluster) -> Self {
        let etcd = Etcd { cluster, link: Link::new(), leases: Leases::new() };
        Self(Lines::new(Arc::new(etcd), Arc::default()))
    }
}

forward_store!(for EtcdStore, |this| this.0);

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EtcdStore").field(&self.0.nodes.cluster).finish()
    }
}

struct Etcd {
    cluster: Cluster,
    link: Link<Connection>,
    leases: Arc<Leases>,
}

impl Etcd {
    async fn connection(&self) -> Result<Arc<Connection>, StoreError> {
        self.link.get(Connection::is_usable, &self.cluster, Connection::open).await
    }

    fn prefix(&self, name: &str) -> String {
        keys::prefix(&self.cluster.root, name)
    }

    /// A lease for each length that the steps may need.
    async fn leases_for(
        &self,
        connection: &Arc<Connection>,
        steps: &[Step<'_>],
        now: Instant,
    ) -> Result<HashMap<Duration, i64>, StoreError> {
        let lengths: BTreeSet<_> =
            steps.iter().flat_map(|step| writes::leases(step, now)).collect();
        let ready = |&length| Some((length, self.leases.ready(connection, length, now)?));
        if let Some(leases) = lengths.iter().map(ready).collect() {
            return Ok(leases);
        }
        let grants = async {
            let mut leases = HashMap::new();
            for &length in &lengths {
                leases.insert(length, self.leases.obtain(connection, length, now).await?);
            }
            Ok(leases)
        };
        // Whoever is next in line does not wait for our leases.
        let removals = async {
            let removals: Vec<_> =
                steps.iter().copied().filter(|step| step.change == Change::Remove).collect();
            if !removals.is_empty() {
                let writes = writes::of(&self.cluster.root, &removals, &HashMap::new(), now);
                connection.txn(Txn::new().and_then(writes)).await?;
            }
            Ok(())
        };
        Ok(try_join(grants, removals).await?.0)
    }
}

#[async_trait]
impl Nodes for Etcd {
    /// A step counts as two of the 128 operations that etcd allows a transaction by default.
    const MAX_STEPS: usize = 60;
    const MAX_IN_FLIGHT: usize = 8;

    async fn run(&self, steps: &[Step<'_>]) -> Result<Round, StoreError> {
        let connection = self.connection().await?;
        let now = Instant::now();
        // Over its quota etcd refuses new leases, and goes on serving the old ones for a moment.
        let leases = self.leases_for(&connection, steps, now).await;
        let leases = leases.inspect_err(|_| self.leases.forget())?;

        let staying = steps.iter().filter(|step| step.change != Change::Remove);
        let names: BTreeSet<_> = staying.map(|step| step.op.name()).collect();
        let mut ops = writes::of(&self.cluster.root, steps, &leases, now);
        ops.extend(names.iter().map(|name| TxnOp::get(self.prefix(name), whole_line())));
        let outcome = connection.txn(Txn::new().and_then(ops)).await;
        let responses = outcome.inspect_err(|_| self.leases.forget())?.op_responses();

        let reads = responses.into_iter().filter_map(|response| match response {
            TxnOpResponse::Get(read) => Some(read),
            _ => None,
        });
        let (mut lines, mut stored) = (HashMap::new(), HashMap::new());
        for (name, read) in names.into_iter().zip(reads) {
            let leased = read.kvs().iter().filter_map(|kv| Some((keys::node(kv)?, kv.lease())));
            stored.extend(leased.map(|(node, lease)| ((name, node.claim), (node, lease))));
            lines.insert(name.to_owned(), keys::line(read.kvs()));
        }
        let kept = |step: &Step| {
            let &(node, lease) = stored.get(&(step.op.name(), step.op.claim))?;
            let until = self.leases.end_of(lease)?;
            let grant = connection.floor + node.place;
            let lease = until.saturating_duration_since(now);
            Some(Kept { node, grant, lease, until, until_if_granted: until })
        };
        let kept = steps.iter().map(kept).collect();
        Ok(Round { lines, kept, declined: HashMap::new() })
    }

    async fn read(&self, name: &str) -> Result<Vec<Node>, StoreError> {
        let read = self.connection().await?.get(self.prefix(name), whole_line()).await?;
        Ok(keys::line(read.kvs()))
    }

    async fn follow(&self, name: &str, report: Report<'_>) -> Result<(), StoreError> {
        let connection = self.connection().await?;
        let following = async {
            // A watch from a past revision waits for etcd's catch-up loop, which takes 100 ms. So
            // this one starts at the present, and a read then gives the state to start from.
            let options = Some(WatchOptions::new().with_prefix());
            let mut changes =
                connection.client.watch_client().watch(self.prefix(name), options).await?;
            if changes.message().await?.is_none_or(|started| started.canceled()) {
                return Ok(());
            }
            let read = connection.kv().get(self.prefix(name), whole_line()).await?;
            let read_at = read.header().map_or(i64::MAX, |header| header.revision());
            let mut line = keys::line(read.kvs());
            report(&line);
            while let Some(change) = changes.message().await?.filter(|change| !change.canceled()) {
                for event in change.events() {
                    let Some(kv) = event.kv().filter(|kv| kv.mod_revision() > read_at) else {
                        continue;
                    };
                    let claim = keys::claim(kv);
                    line.retain(|node| Some(node.claim) != claim);
                    line.extend(keys::node(kv).filter(|_| event.event_type() == EventType::Put));
                }
                line.sort_by_key(|node| node.place);
                report(&line);
            }
            Ok(())
        };
        connection.abandoned.run_until_cancelled(following).await.unwrap_or(Ok(())).map_err(failed)
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        self.list_names(prefix, cursor, limit).await
    }

    async fn write_note(&self, instance: InstanceId, note: String) -> Result<(), StoreError> {
        self.put_note(instance, note).await
    }

    async fn read_note(&self, instance: InstanceId) -> Result<Option<Vec<u8>>, StoreError> {
        let read =
            self.connection().await?.get(keys::note(&self.cluster.root, instance), None).await?;
        Ok(read.kvs().first().map(|kv| kv.value().to_vec()))
    }

    async fn members(&self) -> Result<usize, StoreError> {
        let connection = self.connection().await?;
        let list = connection.call(connection.client.cluster_client().member_list()).await?;
        Ok(list.members().iter().filter(|member| !member.is_learner()).count())
    }

    async fn lease_left(&self, name: &str, claim: ClaimId) -> Result<Option<Duration>, StoreError> {
        let connection = self.connection().await?;
        let read = connection.get(keys::key(&self.prefix(name), claim), None).await?;
        let Some(kv) = read.kvs().first() else { return Ok(Some(Duration::ZERO)) };
        let lease = connection
            .call(connection.client.lease_client().time_to_live(kv.lease(), None))
            .await?;
        Ok(Some(Duration::from_secs(lease.ttl().try_into().unwrap_or(0))))
    }
}

fn whole_line() -> Option<GetOptions> {
    Some(GetOptions::new().with_prefix())
}
