//! The primaries of a cluster, and the slots of each.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::select_ok;
use redis::Value;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{primary::Primary, shards::Shards};
use crate::store::{
    StoreError,
    plumbing::Link,
    redis::server::{Address, Context, Dialer, RedisUrl, Verdict, canvass},
};

/// How long one server has to describe the cluster before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);
const REFRESH_LIMIT: Duration = Duration::from_secs(5);
const REFRESH_INTERVAL: Duration = Duration::from_millis(50);
/// How long a redirected call waits for a new map.
const REDIRECTION_LIMIT: Duration = Duration::from_millis(400);

/// A view of the cluster, with a [`Primary`] for each of its primaries, in their order.
pub(super) struct Map {
    pub(super) shards: Shards,
    pub(super) primaries: Vec<Arc<Primary>>,
}

pub(super) struct Layout {
    pub(super) dialer: Dialer,
    pub(super) context: Arc<Context>,
    /// For good, since a shard that has just failed over lists none.
    pub(super) has_replicas: AtomicBool,
    seeds: Vec<Address>,
    map: watch::Sender<Option<Arc<Map>>>,
    is_doubted: AtomicBool,
    first_map: Link<()>,
    refreshing: Arc<tokio::sync::Mutex<()>>,
}

impl Layout {
    pub(super) fn new(url: &RedisUrl, context: Arc<Context>) -> Arc<Self> {
        let (has_replicas, map, is_doubted, refreshing) = Default::default();
        let (dialer, seeds, first_map) = (url.dialer.clone(), url.addresses.clone(), Link::new());
        Arc::new(Self {
            dialer,
            context,
            has_replicas,
            seeds,
            map,
            is_doubted,
            first_map,
            refreshing,
        })
    }

    /// The last known map. Only the first calls wait for one.
    pub(super) async fn map(self: &Arc<Self>) -> Result<Arc<Map>, StoreError> {
        loop {
            if let Some(map) = self.known() {
                return Ok(map);
            }
            let refresh = |layout: Arc<Self>| async move { layout.refresh().await.map(Arc::new) };
            self.first_map.get(|()| false, self, refresh).await?;
        }
    }

    pub(super) fn known(&self) -> Option<Arc<Map>> {
        self.map.borrow().clone()
    }

    /// Reads the map again, in the background so that healthy shards do not wait for it.
    pub(super) fn doubt(self: &Arc<Self>) {
        self.is_doubted.store(true, Relaxed);
        if let Ok(alone) = self.refreshing.clone().try_lock_owned() {
            let layout = self.clone();
            tokio::spawn(async move {
                while layout.is_doubted.swap(false, Relaxed) {
                    // Calls go on failing, and doubting, for as long as this does.
                    let _ = timeout(REFRESH_LIMIT, layout.refresh()).await;
                    sleep(REFRESH_INTERVAL).await;
                }
                drop(alone);
            });
        }
    }

    /// Doubts the map, and waits a little for the next.
    pub(super) async fn next_map(self: &Arc<Self>) {
        let mut maps = self.map.subscribe();
        self.doubt();
        let _ = timeout(REDIRECTION_LIMIT, maps.changed()).await;
    }

    /// Whether a majority of the primaries take the server at `address` for one of them.
    pub(super) async fn verdict(&self, address: &Address) -> Verdict {
        let Some(map) = self.known() else { return Verdict::Unknown };
        let voters = &map.shards.primaries;
        let views =
            canvass(voters.iter().map(|(voter, _)| self.ask(voter))).await.unwrap_or_default();
        match views.iter().filter(|view| view.index_of(address).is_some()).count() {
            // A failover reaches the nodes one by one, so a single dissent counts.
            naming if naming < views.len() => Verdict::Replaced,
            naming if naming > voters.len() / 2 => Verdict::Named,
            _ => Verdict::Unknown,
        }
    }

    async fn refresh(self: &Arc<Self>) -> Result<(), StoreError> {
        let mut servers = self.seeds.clone();
        if let Some(map) = self.known() {
            servers.extend(map.shards.primaries.iter().map(|(address, _)| address.clone()));
            servers.extend(map.shards.replicas.iter().cloned());
        }
        // A node that is cut off keeps an old view, so it must not be the first every time.
        fastrand::shuffle(&mut servers);
        let attempts = servers.iter().zip(0..).map(|(server, place)| {
            Box::pin(async move {
                sleep(HEAD_START * place).await;
                self.ask(server).await
            })
        });
        self.adopt(select_ok(attempts).await?.0);
        Ok(())
    }

    /// Asks on a connection of its own, which may be given up at no cost to any claim.
    async fn ask(&self, server: &Address) -> Result<Shards, StoreError> {
        let endpoint = self.dialer.at(server.clone());
        let reply: Vec<Value> = endpoint.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        Shards::read(&reply, server)
    }

    fn adopt(self: &Arc<Self>, shards: Shards) {
        self.has_replicas.fetch_or(!shards.replicas.is_empty(), Relaxed);
        let map = self.known();
        let before = map.as_ref().map_or(&[][..], |map| &map.primaries);
        for gone in before.iter().filter(|primary| shards.index_of(&primary.address).is_none()) {
            gone.node.current().inspect(|session| session.channel.ended.cancel());
            self.context.lockers.check_all();
        }
        let primaries = shards.primaries.iter().map(|(address, _)| {
            let known = before.iter().find(|primary| primary.address == *address).cloned();
            known.unwrap_or_else(|| Primary::new(address.clone(), self))
        });
        self.map.send_replace(Some(Arc::new(Map { primaries: primaries.collect(), shards })));
    }
}
