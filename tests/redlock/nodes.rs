//! Five independent servers.

use std::{ops::Deref, time::Duration};

use futures_util::future::join_all;
use tower_lock::{Locker, Settings};

use crate::support::{
    process::{PATIENCE, eventually},
    proxy::Proxy,
    redis::RedisServer,
};

/// Outlasts a test's patience, so that expiry cannot pass for a release.
pub const LONG: Duration = Duration::from_mins(2);

pub struct Nodes(Vec<RedisServer>);

impl Nodes {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(args: &[&str]) -> Self {
        Self(join_all([args; 5].map(RedisServer::start_with)).await)
    }

    pub fn url(&self) -> String {
        url_of(self.iter().map(|node| node.address()))
    }

    /// A new proxy in front of each node, and the URL that leads through them.
    pub fn proxied(&self) -> (Vec<Proxy>, String) {
        let proxies: Vec<_> = self.iter().map(|node| node.proxied().0).collect();
        let url = url_of(proxies.iter().map(Proxy::address));
        (proxies, url)
    }

    /// How many nodes have a key of this name.
    pub async fn count_with(&self, name: &str) -> usize {
        let found = self.iter().map(async |node| node.query::<usize>(&["EXISTS", name]).await);
        join_all(found).await.into_iter().sum()
    }

    pub async fn until_count_with(&self, name: &str, count: usize) {
        let what = format!("{count} nodes have {name}");
        eventually(&what, async || self.count_with(name).await == count).await;
    }
}

impl Deref for Nodes {
    type Target = [RedisServer];

    fn deref(&self) -> &[RedisServer] {
        &self.0
    }
}

pub fn url_of(addresses: impl IntoIterator<Item = String>) -> String {
    format!("redlock://{}", addresses.into_iter().collect::<Vec<_>>().join(","))
}

pub async fn connect(url: &str, lease: Duration) -> Locker {
    let locker = Settings::new().lease(lease).wait(PATIENCE).connect_lazy(url).unwrap();
    eventually("a majority answers", async || locker.health().await.is_ok()).await;
    locker
}
