//! Redis Cluster: each primary gets its share of a batch.
//!
//! The redis crate's client is not used. It sends a whole pipeline after the redirection of one
//! command in it, and holds up all shards while one is being looked for.

mod layout;
mod primary;
mod shards;

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::sleep_until;

use self::{layout::Layout, primary::Primary};
use super::{
    batch::{self, Item, Replies},
    server::{Context, Node, RedisUrl, Request, Slot, error},
};
use crate::store::{KeyReport, StoreError};

/// How often a slot on the move is tried before its failure is left to the locker's retries.
const ROUNDS: u32 = 4;

pub(super) struct Cluster {
    layout: Arc<Layout>,
}

impl Cluster {
    pub(super) fn new(url: &RedisUrl, context: Arc<Context>) -> Self {
        Self { layout: Layout::new(url, context) }
    }

    pub(super) async fn apply(&self, items: &mut [Item<'_>]) -> Result<Replies, StoreError> {
        items.iter_mut().for_each(Item::find_slot);
        let items = &*items;
        let mut replies = vec![Err(error::moving()); items.len()];
        let mut open = Vec::from_iter(0..items.len());
        for _ in 0..ROUNDS {
            let map = self.layout.map().await?;
            let mut shares = vec![Vec::new(); map.primaries.len()];
            for &index in &open {
                if let Some(owner) = map.shards.owner(items[index].slot) {
                    shares[owner].push(index);
                }
            }
            let trips = map.primaries.iter().zip(&shares).filter(|(_, share)| !share.is_empty());
            let trips = trips.map(|(primary, share)| async move {
                let own = Vec::from_iter(share.iter().map(|&index| items[index]));
                let outcome = apply_share(primary, &own).await;
                share.iter().zip(outcome.unwrap_or_else(|error| vec![Err(error); share.len()]))
            });
            for (&index, reply) in join_all(trips).await.into_iter().flatten() {
                replies[index] = reply;
            }

            if open.iter().any(|&index| replies[index].is_err()) {
                self.layout.doubt();
            }
            open.retain(|&index| replies[index].as_ref().is_err_and(error::is_moving));
            if open.is_empty() {
                break;
            }
            self.layout.next_map().await;
        }
        Ok(replies)
    }

    pub(super) async fn report(
        &self,
        request: Request,
        name: &str,
    ) -> Result<KeyReport, StoreError> {
        for _ in 0..ROUNDS {
            if let Some(node) = self.node_of(name).await? {
                match node.report(request, name).await {
                    Err(error) if error::is_moving(&error) => {}
                    outcome => return outcome,
                }
            }
            self.layout.next_map().await;
        }
        Err(error::moving())
    }

    pub(super) async fn node_of(&self, name: &str) -> Result<Option<Arc<Node>>, StoreError> {
        let map = self.layout.map().await?;
        Ok(map.shards.owner(Slot::of(name)).map(|owner| map.primaries[owner].node.clone()))
    }

    pub(super) async fn nodes(&self) -> Result<Vec<Arc<Node>>, StoreError> {
        self.layout.map().await.map(|_| self.known_nodes())
    }

    pub(super) fn known_nodes(&self) -> Vec<Arc<Node>> {
        let map = self.layout.known();
        map.iter().flat_map(|map| &map.primaries).map(|primary| primary.node.clone()).collect()
    }

    pub(super) fn doubt(&self) {
        self.layout.doubt();
    }
}

async fn apply_share(primary: &Primary, items: &[Item<'_>]) -> Result<Replies, StoreError> {
    if !primary.node.is_open() && items.iter().any(Item::is_new) {
        sleep_until(primary.within_limit(primary.node.opens_at()).await?).await;
    }
    primary.within_limit(batch::apply(&primary.node, items)).await
}
