//! What a test needs of either kind of server.

use std::ops::Deref;

use etcd_client::GetOptions;
use tower_lock::store::{EtcdStore, Store, StoreError, ZooKeeperStore};

use crate::support::{
    etcd::EtcdServer,
    process::{Server, eventually},
    proxy::Proxy,
    sale::http_client,
    zookeeper::ZooKeeperServer,
};

pub trait Backend: Deref<Target = Server> + Sized + 'static {
    const SCHEME: &str;

    fn store(url: &str) -> Result<impl Store + std::fmt::Debug + use<Self>, StoreError>;
    async fn start() -> Self;
    async fn three() -> Vec<Self>;
    async fn is_leader(&self) -> bool;
    /// How many keys or nodes there are under the default root, but for owners.
    async fn entries(&self) -> usize;
    async fn watches(&self) -> usize;

    fn url(&self) -> String {
        Self::url_of([self.address()])
    }

    fn url_of(addresses: impl IntoIterator<Item = String>) -> String {
        format!("{}://{}", Self::SCHEME, Vec::from_iter(addresses).join(","))
    }

    fn proxied(&self) -> (Proxy, String) {
        let proxy = Proxy::start(self.port());
        let url = Self::url_of([proxy.address()]);
        (proxy, url)
    }
}

pub async fn leader<B: Backend>(members: &[B]) -> &B {
    let mut leader = None;
    eventually("there is a leader", async || {
        for member in members {
            if member.is_running() && member.is_leader().await {
                leader = Some(member);
            }
        }
        leader.is_some()
    })
    .await;
    leader.unwrap()
}

impl Backend for EtcdServer {
    const SCHEME: &str = "etcd";

    fn store(url: &str) -> Result<impl Store + std::fmt::Debug + use<>, StoreError> {
        EtcdStore::from_url(url)
    }

    async fn start() -> Self {
        Self::start().await
    }

    async fn three() -> Vec<Self> {
        Self::cluster(3).await
    }

    async fn is_leader(&self) -> bool {
        self.is_leader().await
    }

    async fn entries(&self) -> usize {
        let count = GetOptions::new().with_range("/tower-lock/owner/").with_count_only();
        self.client().await.get("/tower-lock/", Some(count)).await.unwrap().count() as usize
    }

    async fn watches(&self) -> usize {
        let metrics = http_client().get(format!("http://{}/metrics", self.address())).send().await;
        let metrics = metrics.unwrap().text().await.unwrap();
        let count =
            metrics.lines().find_map(|it| it.strip_prefix("etcd_debugging_mvcc_watcher_total "));
        count.unwrap().parse().unwrap()
    }
}

impl Backend for ZooKeeperServer {
    const SCHEME: &str = "zookeeper";

    fn store(url: &str) -> Result<impl Store + std::fmt::Debug + use<>, StoreError> {
        ZooKeeperStore::from_url(url)
    }

    async fn start() -> Self {
        Self::start().await
    }

    async fn three() -> Vec<Self> {
        Self::cluster(3).await
    }

    async fn is_leader(&self) -> bool {
        self.is_leader().await
    }

    async fn entries(&self) -> usize {
        let children = self.client().await.list_children("/tower-lock").await.unwrap();
        children.iter().filter(|child| !child.ends_with(".owner")).count()
    }

    async fn watches(&self) -> usize {
        // A persistent watch counts once for data and once for children.
        self.statistic("zk_watch_count").await.unwrap().parse::<usize>().unwrap().div_ceil(2)
    }
}
