//! The servers that rows run on. Each is started when a row first needs it.

use std::{collections::HashMap, thread, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{books::Books, contender::Contender, network::Network, runtime};
#[cfg(all(feature = "mysql", feature = "postgres"))]
use crate::support::sql::{Database, Kind};
use crate::support::{
    process::Server,
    redis_topologies::{Certificates, Cluster, Node, Replicated, Sentinel, Setup},
};

const REDLOCK_NODES: usize = 5;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Store {
    Memory,
    Redis,
    Evicting,
    Replicated,
    Sentinel,
    Cluster {
        replicas: usize,
    },
    Tls,
    Redlock,
    Postgres,
    MySql,
    Etcd,
    ZooKeeper,
    /// One Redis for the locks, and PostgreSQL for the books.
    Sale,
}

#[derive(Clone, Copy)]
pub enum Link {
    Loopback,
    /// Not for Sentinel and Cluster, whose clients learn the nodes' own addresses.
    Network,
    /// A round trip of 20 ms, as between regions.
    Far,
}

impl Link {
    /// In each direction.
    pub fn delay(self) -> Option<Duration> {
        match self {
            Self::Loopback => None,
            // With the hops themselves, a round trip comes to about 0.75 ms.
            Self::Network => Some(Duration::from_micros(330)),
            Self::Far => Some(Duration::from_millis(10)),
        }
    }
}

/// The cargo features that a row needs.
#[derive(Debug)]
pub struct MissingFeature(pub &'static str);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Urls {
    pub ours: String,
    /// Each node, as a peer's client wants it.
    pub nodes: Vec<String>,
    /// The database of a sale.
    pub books: Option<String>,
}

impl Urls {
    pub async fn open_books(&self, contender: Contender, instances: usize) -> Option<Books> {
        Some(Books::open(self.books.as_ref()?, contender, instances).await)
    }
}

#[derive(Default)]
pub struct Stores(HashMap<Store, Running>);

impl Stores {
    /// Stops the others, which would take CPU time even when idle.
    pub fn keep_only(&mut self, needed: &[Store]) {
        self.0.retain(|store, _| needed.contains(store));
    }

    pub fn site(&mut self, store: Store, link: Link) -> Result<Site<'_>, MissingFeature> {
        if let std::collections::hash_map::Entry::Vacant(place) = self.0.entry(store) {
            place.insert(runtime().block_on(start(store))?);
        }
        Ok(Site::new(&self.0[&store], link))
    }
}

/// A store as one run reaches it.
pub struct Site<'a> {
    pub urls: Urls,
    running: &'a Running,
    _network: Option<Network>,
}

impl<'a> Site<'a> {
    fn new(running: &'a Running, link: Link) -> Self {
        let mut site = Self { urls: running.urls.clone(), running, _network: None };
        if let Some(delay) = link.delay() {
            let ports: Vec<_> = site.servers().iter().map(|server| server.port()).collect();
            let network = Network::start(&ports, delay).expect("the network starts");
            for (near, far) in ports.iter().zip(&network.ports) {
                let Urls { ours, nodes, books } = &mut site.urls;
                for url in nodes.iter_mut().chain([ours]).chain(books) {
                    *url = url.replace(&format!(":{near}"), &format!(":{far}"));
                }
            }
            site._network = Some(network);
        }
        site
    }

    pub fn servers(&self) -> Vec<&'a Server> {
        self.running.servers.iter().map(|hosted| hosted.server()).collect()
    }

    pub fn version(&self) -> String {
        self.running.version.clone()
    }

    /// Freezes a node, with its sockets open, until the result is dropped.
    pub fn silence_one_node(&self) -> Silence<'a> {
        let node = self.servers()[0];
        node.freeze();
        Silence(node)
    }
}

pub struct Silence<'a>(&'a Server);

impl Drop for Silence<'_> {
    fn drop(&mut self) {
        self.0.thaw();
        // The node works off what it was sent, which the next run should not pay for.
        thread::sleep(Duration::from_millis(200));
    }
}

struct Running {
    urls: Urls,
    servers: Vec<Box<dyn Hosted>>,
    /// Empty for Redis, whose version every group states.
    version: String,
}

impl Running {
    fn new(ours: String, nodes: Vec<String>, servers: Vec<impl Hosted + 'static>) -> Self {
        let servers = servers.into_iter().map(|server| Box::new(server) as _).collect();
        Self { urls: Urls { ours, nodes, books: None }, servers, version: String::new() }
    }

    fn redis(ours: String, nodes: Vec<Node>) -> Self {
        Self::new(ours, nodes.iter().map(Node::url).collect(), nodes)
    }
}

trait Hosted {
    fn server(&self) -> &Server;
}

macro_rules! hosted {
    ($owner:ty, $this:ident => $server:expr) => {
        impl Hosted for $owner {
            fn server(&self) -> &Server {
                let $this = self;
                $server
            }
        }
    };
}

hosted!(Node, node => node);
#[cfg(all(feature = "mysql", feature = "postgres"))]
hosted!(Database, database => &database.server);
#[cfg(feature = "etcd")]
hosted!(crate::support::etcd::EtcdServer, etcd => etcd);
#[cfg(feature = "zookeeper")]
hosted!(crate::support::zookeeper::ZooKeeperServer, zookeeper => zookeeper);

async fn start(store: Store) -> Result<Running, MissingFeature> {
    let needs = |features, present: bool| present.then_some(()).ok_or(MissingFeature(features));
    let plain = Setup::default();
    Ok(match store {
        Store::Memory => Running::redis("memory://".to_owned(), Vec::new()),
        Store::Redis => single(&plain).await,
        Store::Evicting => {
            let config = "maxmemory 512mb\nmaxmemory-policy allkeys-lru".to_owned();
            single(&Setup { config, ..plain }).await
        }
        Store::Replicated => {
            let replicated = Replicated::start(&plain, 1).await;
            Running::redis(replicated.url(), replicated.nodes)
        }
        Store::Sentinel => {
            let sentinel = Sentinel::start(&plain).await;
            let url = sentinel.url();
            Running::redis(url, sentinel.nodes.into_iter().chain(sentinel.sentinels).collect())
        }
        Store::Cluster { replicas } => {
            let cluster = Cluster::start(&plain, replicas).await;
            Running::redis(cluster.url(), cluster.nodes)
        }
        Store::Tls => {
            needs("redis-tls", cfg!(feature = "redis-tls"))?;
            single(&Setup { tls: Some(Certificates::new().into()), ..plain }).await
        }
        Store::Redlock => {
            let nodes = join_all((0..REDLOCK_NODES).map(|_| plain.node(""))).await;
            let addresses: Vec<_> = nodes.iter().map(|node| node.address()).collect();
            Running::redis(format!("redlock://{}", addresses.join(",")), nodes)
        }
        #[cfg(all(feature = "mysql", feature = "postgres"))]
        Store::Postgres | Store::MySql => {
            let kind = if store == Store::Postgres { Kind::Postgres } else { Kind::MySql };
            let database = Database::start(kind).await;
            let version = database.run("SELECT version()").await.concat();
            let version = version.split(" on ").next().unwrap_or_default().to_owned();
            Running {
                version,
                ..Running::new(database.url(), vec![database.url()], vec![database])
            }
        }
        #[cfg(all(feature = "mysql", feature = "postgres"))]
        Store::Sale => {
            let (mut redis, database) =
                (single(&plain).await, Box::pin(start(Store::Postgres)).await?);
            (redis.urls.books, redis.version) = (Some(database.urls.ours), database.version);
            redis.servers.extend(database.servers);
            redis
        }
        #[cfg(not(all(feature = "mysql", feature = "postgres")))]
        Store::Postgres | Store::MySql | Store::Sale => {
            return Err(MissingFeature("mysql,postgres"));
        }
        #[cfg(feature = "etcd")]
        Store::Etcd => {
            let etcd = crate::support::etcd::EtcdServer::start().await;
            let status = etcd.client().await.status().await.expect("etcd answers");
            let version = status.version().to_owned();
            Running { version, ..Running::new(etcd.url(), vec![etcd.address()], vec![etcd]) }
        }
        #[cfg(not(feature = "etcd"))]
        Store::Etcd => return Err(MissingFeature("etcd")),
        #[cfg(feature = "zookeeper")]
        Store::ZooKeeper => {
            let zookeeper = crate::support::zookeeper::ZooKeeperServer::start().await;
            let version = zookeeper.statistic("zk_version").await.unwrap_or_default();
            let version = version.split('-').next().unwrap_or_default().to_owned();
            let running = Running::new(zookeeper.url(), vec![zookeeper.address()], vec![zookeeper]);
            Running { version, ..running }
        }
        #[cfg(not(feature = "zookeeper"))]
        Store::ZooKeeper => return Err(MissingFeature("zookeeper")),
    })
}

async fn single(setup: &Setup) -> Running {
    let node = setup.node("").await;
    Running::redis(node.url(), vec![node])
}
