//! An `etcd` from `PATH`, alone or as a cluster.

use std::{ops::Deref, process::Command, time::Duration};

use etcd_client::Client;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::process::{Server, eventually, free_port, temp_dir};

/// Dereferences to its [`Server`], which can be killed, frozen and restarted.
pub struct EtcdServer(Server);

impl EtcdServer {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts with more arguments.
    pub async fn start_with(args: &[String]) -> Self {
        let server = Self::spawn(&[free_port()], 0, "http", args);
        server.serving().await;
        server
    }

    /// Starts the members, and waits until each of them serves.
    pub async fn cluster(size: usize) -> Vec<Self> {
        let peers: Vec<_> = (0..size).map(|_| free_port()).collect();
        let members: Vec<_> =
            (0..size).map(|index| Self::spawn(&peers, index, "http", &[])).collect();
        join_all(members.iter().map(Self::serving)).await;
        members
    }

    /// Starts with TLS for clients, set up by `args`.
    pub async fn start_tls(args: &[String]) -> Self {
        let server = Self::spawn(&[free_port()], 0, "https", args);
        eventually("etcd serves", async || server.log().contains("serving client")).await;
        server
    }

    fn spawn(peers: &[u16], index: usize, scheme: &str, args: &[String]) -> Self {
        let port = free_port();
        let peer = |port: &u16| format!("http://127.0.0.1:{port}");
        let all: Vec<_> = peers.iter().map(|port| format!("m{port}={}", peer(port))).collect();
        let mut command = Command::new("etcd");
        command.args(["--name", &format!("m{}", peers[index]), "--data-dir", "data"]);
        for flag in ["--listen-client-urls", "--advertise-client-urls"] {
            command.args([flag, &format!("{scheme}://127.0.0.1:{port}")]);
        }
        for flag in ["--listen-peer-urls", "--initial-advertise-peer-urls"] {
            command.args([flag, &peer(&peers[index])]);
        }
        command.args(["--initial-cluster", &all.join(","), "--bcrypt-cost", "4"]).args(args);
        Self(Server::spawn(command, temp_dir(), port))
    }

    /// Waits until the member answers for a quorum.
    pub async fn serving(&self) {
        self.listening().await;
        eventually("etcd serves", async || {
            let read = async { self.client().await.get("ready", None).await };
            timeout(Duration::from_secs(2), read).await.is_ok_and(|read| read.is_ok())
        })
        .await;
    }

    pub fn url(&self) -> String {
        format!("etcd://{}", self.address())
    }

    pub async fn client(&self) -> Client {
        Client::connect([self.address()], None).await.expect("the address is valid")
    }

    pub async fn is_leader(&self) -> bool {
        let status = self.client().await.status().await;
        status.is_ok_and(|it| it.header().is_some_and(|header| header.member_id() == it.leader()))
    }
}

impl Deref for EtcdServer {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}
