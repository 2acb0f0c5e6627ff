//! Debian's ZooKeeper on a small JVM, alone or as an ensemble.

use std::{fs, ops::Deref, path::Path, process::Command, time::Duration};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use zookeeper_client::Client;

use super::process::{Server, eventually, free_port, temp_dir};

const JAR: &str = "/usr/share/java/zookeeper.jar";
/// A logger, and what TLS needs but Debian's manifest leaves out.
const MORE_JARS: &str = "/usr/share/java/slf4j-simple.jar:/usr/share/java/netty-codec.jar";

/// A short tick allows sessions from 1 s.
const CONFIG: &str = "tickTime=500\ninitLimit=60\nsyncLimit=5\nmaxSessionTimeout=120000\n\
    dataDir=data\npreAllocSize=1024\nmaxClientCnxns=0\nadmin.enableServer=false\n\
    4lw.commands.whitelist=mntr\nclientPortAddress=127.0.0.1";

/// Dereferences to its [`Server`], which can be killed, frozen and restarted.
pub struct ZooKeeperServer(Server);

impl ZooKeeperServer {
    pub async fn start() -> Self {
        Self::start_configured("").await
    }

    /// Starts with more lines in its configuration.
    pub async fn start_configured(config: &str) -> Self {
        let server = Self::spawn(1, config);
        server.serving().await;
        server
    }

    /// Starts the members, and waits until each of them serves.
    pub async fn cluster(size: usize) -> Vec<Self> {
        let member = |id| format!("server.{id}=127.0.0.1:{}:{}\n", free_port(), free_port());
        let config: String = (1..=size).map(member).collect();
        let members: Vec<_> = (1..=size).map(|id| Self::spawn(id, &config)).collect();
        join_all(members.iter().map(Self::serving)).await;
        members
    }

    fn spawn(id: usize, config: &str) -> Self {
        assert!(Path::new(JAR).exists(), "no {JAR}, which scripts/test installs");
        let (dir, port) = (temp_dir(), free_port());
        let config = format!("{CONFIG}\nclientPort={port}\n{config}\n");
        fs::create_dir(dir.path().join("data"))
            .and_then(|()| fs::write(dir.path().join("data/myid"), id.to_string()))
            .and_then(|()| fs::write(dir.path().join("zoo.cfg"), config))
            .expect("the configuration is written");
        let mut command = Command::new("java");
        command.args([
            "-Xmx128m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-XX:-UsePerfData",
        ]);
        command.args([
            "-Dzookeeper.jmx.log4j.disable=true",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        ]);
        command.args(["-cp", &format!("{JAR}:{MORE_JARS}")]);
        command.args(["org.apache.zookeeper.server.quorum.QuorumPeerMain", "zoo.cfg"]);
        Self(Server::spawn(command, dir, port))
    }

    /// Waits until the member is part of a quorum.
    pub async fn serving(&self) {
        self.listening().await;
        eventually("ZooKeeper serves", async || self.statistic("zk_server_state").await.is_some())
            .await;
    }

    pub fn url(&self) -> String {
        format!("zookeeper://{}", self.address())
    }

    pub async fn client(&self) -> Client {
        let connector = Client::connector().with_session_timeout(Duration::from_secs(30));
        connector.connect(&self.address()).await.expect("ZooKeeper gives a session")
    }

    pub async fn is_leader(&self) -> bool {
        self.statistic("zk_server_state").await.is_some_and(|state| state == "leader")
    }

    /// One line of `mntr`, such as `zk_watch_count`.
    pub async fn statistic(&self, name: &str) -> Option<String> {
        let mut report = String::new();
        let ask = async {
            let mut stream = TcpStream::connect(self.address()).await?;
            stream.write_all(b"mntr").await?;
            stream.read_to_string(&mut report).await
        };
        timeout(Duration::from_secs(5), ask).await.ok()?.ok()?;
        report
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('\t')?.to_owned()))
    }
}

impl Deref for ZooKeeperServer {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}
