//! Redis as it is run in production: with replicas, under sentinels, as a cluster, and with TLS.

use std::sync::Arc;

use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use super::{
    process::{eventually, free_port, temp_dir},
    redis::RedisServer,
};

/// The name under which sentinels know their primary.
pub const SERVICE: &str = "locks";

const SLOTS: usize = 16384;

/// A private certificate authority, and a certificate from it for 127.0.0.1.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        Self::for_host("127.0.0.1")
    }

    pub fn for_host(host: &str) -> Self {
        // The default curve takes an unoptimised build so long that leases run out meanwhile.
        let key =
            || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key is generated");
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(params, key()).expect("the CA signs itself");
        let (params, key) = (CertificateParams::new([host.to_owned()]), key());
        let cert = params.and_then(|params| params.signed_by(&key, &authority));
        let cert = cert.expect("the CA signs").pem();

        Self::write(authority.pem(), cert, key.serialize_pem())
    }

    /// One certificate that names no host and is its own authority, as `openssl req -x509` makes.
    pub fn self_signed() -> Self {
        let key =
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key is generated");
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let cert = params.self_signed(&key).expect("it signs itself").pem();
        Self::write(cert.clone(), cert, key.serialize_pem())
    }

    fn write(ca: String, cert: String, key: String) -> Self {
        let files = Self(temp_dir());
        for (name, pem) in [("ca", ca), ("cert", cert), ("key", key)] {
            std::fs::write(files.path(name), pem).expect("a PEM file is written");
        }
        files
    }

    /// The path of `ca`, `cert` or `key`.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}

/// What all the servers of one topology have in common.
#[derive(Clone, Default)]
pub struct Setup {
    pub tls: Option<Arc<Certificates>>,
    pub password: Option<&'static str>,
    pub sentinel_password: Option<&'static str>,
    /// More lines for the configuration of data nodes.
    pub config: String,
}

impl Setup {
    /// TLS with client certificates, and passwords that need percent-encoding.
    pub fn secured() -> Self {
        Self {
            tls: Some(Arc::new(Certificates::new())),
            password: Some("p@ss/w:rd,%#?"),
            sentinel_password: Some("other+&secret"),
            config: String::new(),
        }
    }

    /// With little memory, and this `maxmemory-policy`.
    pub fn evicting(mut self, policy: &str) -> Self {
        self.config += &format!("\nmaxmemory 8mb\nmaxmemory-policy {policy}");
        self
    }

    /// One server, with more lines of configuration.
    pub async fn node(&self, config: &str) -> Node {
        let auth = self.password.map(|password| format!("masterauth \"{password}\""));
        let (auth, shared) = (auth.unwrap_or_default(), &self.config);
        let config = format!("repl-diskless-sync-delay 0\n{auth}\n{shared}\n{config}");
        self.start(&config, self.password, &[]).await
    }

    /// The URL for these servers. It ends so that `&name=value` can follow.
    pub fn url(&self, topology: &str, addresses: &[String], path: &str) -> String {
        let encode =
            |text| percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC);
        let scheme = if self.tls.is_some() { "rediss" } else { "redis" };
        let credentials = self.password.map(|password| format!(":{}@", encode(password)));
        let (credentials, hosts) = (credentials.unwrap_or_default(), addresses.join(","));
        let mut url = format!("{scheme}{topology}://{credentials}{hosts}/{path}?");
        if let Some(tls) = &self.tls {
            url += &["ca", "cert", "key"]
                .map(|name| format!("tls_{name}={}", tls.path(name)))
                .join("&");
        }
        if let ("+sentinel", Some(password)) = (topology, self.sentinel_password) {
            url += &format!("&sentinel_password={}", encode(password));
        }
        url
    }

    async fn start(&self, config: &str, password: Option<&'static str>, args: &[&str]) -> Node {
        let port = free_port();
        let listen = match &self.tls {
            None => format!("port {port}"),
            Some(tls) => format!(
                "port 0\ntls-port {port}\ntls-replication yes\ntls-cluster yes\n\
                 tls-ca-cert-file {}\ntls-cert-file {}\ntls-key-file {}",
                tls.path("ca"),
                tls.path("cert"),
                tls.path("key"),
            ),
        };
        let auth = password.map(|password| format!("requirepass \"{password}\""));
        let config = format!("{listen}\n{}\n{config}", auth.unwrap_or_default());
        let setup = Self { password, ..self.clone() };
        Node { server: RedisServer::launch(port, &config, args, setup.client(port)).await, setup }
    }

    fn client(&self, port: u16) -> redis::Client {
        let url = self.url("", &[format!("127.0.0.1:{port}")], "");
        let client = match &self.tls {
            #[cfg(feature = "redis-tls")]
            Some(tls) => {
                let read = |name| std::fs::read(tls.path(name)).expect("a PEM file is read");
                let client_tls = Some(redis::ClientTlsConfig {
                    client_cert: read("cert"),
                    client_key: read("key"),
                });
                let certificates =
                    redis::TlsCertificates { client_tls, root_cert: Some(read("ca")) };
                redis::Client::build_with_tls(url + "#insecure", certificates)
            }
            _ => redis::Client::open(url),
        };
        client.expect("the URL and the certificates are valid")
    }
}

/// A data node or a sentinel. Dereferences to its [`RedisServer`].
pub struct Node {
    server: RedisServer,
    setup: Setup,
}

impl std::ops::Deref for Node {
    type Target = RedisServer;

    fn deref(&self) -> &RedisServer {
        &self.server
    }
}

impl Node {
    pub fn url(&self) -> String {
        self.setup.url("", &[self.address()], "")
    }

    /// Whether the server is up, and its reply to `command` holds `text`.
    pub async fn says(&self, command: &[&str], text: &str) -> bool {
        self.try_query::<String>(command).await.is_ok_and(|reply| reply.contains(text))
    }

    /// The path of `ca`, `cert` or `key`.
    pub fn certificate(&self, name: &str) -> String {
        self.setup.tls.as_ref().expect("the node has TLS").path(name)
    }

    /// Writes a megabyte of cache entries into the slot of `beside`. They expire after every lease.
    pub async fn fill(&self, beside: &str) {
        let (mut pipe, value) = (redis::pipe(), vec![b'x'; 16 * 1024]);
        let tag = beside.trim_start_matches('{').split('}').next().unwrap_or_default();
        for _ in 0..64 {
            let key = format!("cache:{{{tag}}}{}", fastrand::u64(..));
            pipe.cmd("SET").arg(key).arg(&value).arg("EX").arg(3600);
        }
        if let Ok(mut connection) = self.connection().await {
            let _ = pipe.exec_async(&mut connection).await;
        }
    }

    /// Fills the cache until the lock called `name` is evicted, and its line too.
    pub async fn fill_until_evicted(&self, name: &str) {
        eventually("the lock is evicted", async || {
            self.fill(name).await;
            let keys: Vec<String> = self.query(&["KEYS", &format!("*{name}")]).await;
            keys.is_empty()
        })
        .await;
    }

    pub async fn drop_filling(&self) {
        let keys: Vec<String> = self.try_query(&["KEYS", "cache:*"]).await.unwrap_or_default();
        let _ = self
            .try_query::<()>(&Vec::from_iter(
                ["DEL"].into_iter().chain(keys.iter().map(|key| &**key)),
            ))
            .await;
    }

    pub async fn is_primary(&self) -> bool {
        self.says(&["INFO", "replication"], "role:master").await
    }

    /// Whether this many replicas are online and acknowledge.
    pub async fn has_replicas(&self, replicas: usize) -> bool {
        let Ok(mut connection) = self.connection().await else { return false };
        let mut pipe = redis::pipe();
        pipe.cmd("INFO").arg("replication").cmd("WAIT").arg(replicas).arg(100);
        pipe.query_async::<(String, usize)>(&mut connection).await.is_ok_and(|(info, acks)| {
            acks >= replicas && info.matches("state=online").count() >= replicas
        })
    }

    pub async fn replicated_to(&self, replicas: usize) {
        eventually("the replicas are in step", async || self.has_replicas(replicas).await).await;
    }
}

/// A primary, which is the first node, and its replicas.
pub struct Replicated {
    pub nodes: Vec<Node>,
}

impl Replicated {
    pub async fn start(setup: &Setup, replicas: usize) -> Self {
        let mut nodes = vec![setup.node("").await];
        let follow = format!("replicaof 127.0.0.1 {}", nodes[0].port());
        nodes.extend(join_all((0..replicas).map(|_| setup.node(&follow))).await);
        nodes[0].replicated_to(replicas).await;
        Self { nodes }
    }

    pub fn url(&self) -> String {
        self.nodes[0].url()
    }
}

/// One primary, at first the first node, two replicas and three sentinels.
pub struct Sentinel {
    pub nodes: Vec<Node>,
    pub sentinels: Vec<Node>,
}

impl Sentinel {
    pub async fn start(setup: &Setup) -> Self {
        let Replicated { nodes } = Replicated::start(setup, 2).await;
        let mut config = format!(
            "sentinel monitor {SERVICE} 127.0.0.1 {} 2\n\
             sentinel down-after-milliseconds {SERVICE} 2000\n\
             sentinel failover-timeout {SERVICE} 4000\n",
            nodes[0].port(),
        );
        if let Some(password) = setup.password {
            config += &format!("sentinel auth-pass {SERVICE} \"{password}\"\n");
        }
        let start = |_| setup.start(&config, setup.sentinel_password, &["--sentinel"]);
        let sentinels = join_all((0..3).map(start)).await;
        for sentinel in &sentinels {
            let ready = async || sentinel.says(&["INFO"], "slaves=2,sentinels=3").await;
            eventually("the sentinels know each other and the replicas", ready).await;
        }
        Self { nodes, sentinels }
    }

    pub fn url(&self) -> String {
        let addresses: Vec<_> = self.sentinels.iter().map(|node| node.address()).collect();
        self.nodes[0].setup.url("+sentinel", &addresses, SERVICE)
    }

    /// The node that the first sentinel to answer takes for the primary.
    pub async fn primary(&self) -> &Node {
        for sentinel in &self.sentinels {
            let ask = ["SENTINEL", "get-master-addr-by-name", SERVICE];
            if let Ok((_, port)) = sentinel.try_query::<(String, u16)>(&ask).await {
                return self.nodes.iter().find(|node| node.port() == port).expect("a known node");
            }
        }
        panic!("no sentinel answers");
    }

    /// Has the first sentinel replace a primary that works.
    pub async fn fail_over(&self) {
        let old = self.primary().await.port();
        eventually("the primary is replaced", async || {
            let _ = self.sentinels[0].says(&["SENTINEL", "FAILOVER", SERVICE], "OK").await;
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            self.primary().await.port() != old
        })
        .await;
    }

    /// Waits until the last failover is over, and returns the primary.
    pub async fn settled(&self) -> &Node {
        eventually("both replicas follow the primary", async || {
            self.primary().await.has_replicas(2).await
        })
        .await;
        self.primary().await
    }
}

/// Three shards. The first three nodes start as their primaries, and node `n` is in shard `n % 3`.
pub struct Cluster {
    pub nodes: Vec<Node>,
}

impl Cluster {
    pub const SHARDS: usize = 3;

    /// Starts with this many replicas in each shard.
    pub async fn start(setup: &Setup, replicas: usize) -> Self {
        let config = "cluster-enabled yes\ncluster-node-timeout 3000\n\
                      cluster-require-full-coverage no\ncluster-migration-barrier 9\n\
                      cluster-replica-validity-factor 0\nrepl-ping-replica-period 1";
        let nodes = join_all((0..Self::SHARDS * (1 + replicas)).map(|_| setup.node(config))).await;
        for (index, node) in nodes.iter().enumerate() {
            node.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]).await;
        }
        let (primaries, others) = nodes.split_at(Self::SHARDS);
        for (shard, primary) in primaries.iter().enumerate() {
            let slots = (0..SLOTS).filter(|&slot| Self::first_shard_of(slot) == shard);
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            let command =
                ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(|slot| &**slot));
            primary.run(&command.collect::<Vec<_>>()).await;
        }
        // Each meets each, which is quicker than gossip.
        for (index, node) in nodes.iter().enumerate() {
            for other in &nodes[..index] {
                node.run(&["CLUSTER", "MEET", "127.0.0.1", &other.port().to_string()]).await;
            }
        }
        for (replica, primary) in others.iter().zip(primaries.iter().cycle()) {
            let id: String = primary.query(&["CLUSTER", "MYID"]).await;
            let follows = async || replica.says(&["CLUSTER", "REPLICATE", &id], "OK").await;
            eventually("the replica knows its primary", follows).await;
        }
        for primary in primaries {
            primary.replicated_to(replicas).await;
        }
        for node in &nodes {
            eventually("every node knows the whole cluster", async || {
                let view: String = node.query(&["CLUSTER", "NODES"]).await;
                view.matches("slave").count() == others.len()
                    && node.says(&["CLUSTER", "INFO"], "cluster_slots_ok:16384").await
                    && node.says(&["CLUSTER", "INFO"], "cluster_state:ok").await
            })
            .await;
        }
        Self { nodes }
    }

    pub fn url(&self) -> String {
        let seeds: Vec<_> = self.nodes[..Self::SHARDS].iter().map(|node| node.address()).collect();
        self.nodes[0].setup.url("+cluster", &seeds, "")
    }

    /// Waits until the last failover is over, and returns a shard's primary and its one replica.
    pub async fn settled(&self, shard: usize) -> [&Node; 2] {
        let mut pair = [&self.nodes[shard], &self.nodes[shard + Self::SHARDS]];
        eventually("the shard has a primary and a replica", async || {
            pair.reverse();
            pair[0].has_replicas(1).await
        })
        .await;
        for node in &self.nodes {
            eventually("every node has heard of it", async || {
                let view: String = node.try_query(&["CLUSTER", "NODES"]).await.unwrap_or_default();
                !view.contains("fail")
                    && view.matches("slave").count() == Self::SHARDS
                    // A primary that has just come back refuses writes for a while.
                    && node.says(&["CLUSTER", "INFO"], "cluster_state:ok").await
            })
            .await;
        }
        pair
    }

    /// Moves the slot of `key`, one key at a time with `meanwhile` after each.
    pub async fn move_slot(&self, key: &str, from: &Node, to: &Node, meanwhile: impl AsyncFn()) {
        let slot = &from.query::<usize>(&["CLUSTER", "KEYSLOT", key]).await.to_string();
        let from_id: String = from.query(&["CLUSTER", "MYID"]).await;
        let to_id: String = to.query(&["CLUSTER", "MYID"]).await;
        to.run(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &from_id]).await;
        from.run(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &to_id]).await;
        let next = ["CLUSTER", "GETKEYSINSLOT", slot, "1"];
        while let Some(key) = from.query::<Vec<String>>(&next).await.pop() {
            from.run(&["MIGRATE", "127.0.0.1", &to.port().to_string(), &key, "0", "20000"]).await;
            meanwhile().await;
        }
        for node in [to, from] {
            node.run(&["CLUSTER", "SETSLOT", slot, "NODE", &to_id]).await;
        }
        for node in &self.nodes {
            eventually("every node has heard of it", async || {
                let moved = node.try_query::<bool>(&["EXISTS", key]).await.err();
                moved.is_none_or(|moved| moved.to_string().ends_with(&to.address()))
            })
            .await;
        }
    }

    pub async fn first_shard_of_key(&self, key: &str) -> usize {
        Self::first_shard_of(self.nodes[0].query(&["CLUSTER", "KEYSLOT", key]).await)
    }

    /// The shard that a slot starts in.
    pub fn first_shard_of(slot: usize) -> usize {
        slot * Self::SHARDS / SLOTS
    }
}
