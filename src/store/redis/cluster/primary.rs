//! One primary of a cluster.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::Semaphore, time::timeout};

use super::layout::{Layout, Map};
use crate::store::{
    StoreError, async_trait,
    redis::server::{Address, Authority, Endpoint, Node, Oversight, Session, Slot, Verdict, error},
};

/// Below the locker's usual limit, so that a silent shard does not fail the others' operations.
const TIME_LIMIT: Duration = Duration::from_millis(1500);

pub(super) struct Primary {
    pub(super) address: Address,
    pub(super) node: Arc<Node>,
    silent: AtomicBool,
    trial: Semaphore,
}

impl Primary {
    pub(super) fn new(address: Address, layout: &Arc<Layout>) -> Arc<Self> {
        let membership = Membership { address: address.clone(), layout: Arc::downgrade(layout) };
        let node = Node::new(membership, layout.context.clone());
        Arc::new(Self { address, node, silent: false.into(), trial: Semaphore::new(1) })
    }

    /// Bounds the time of `work`. While the node is silent, only one caller at a time waits for it.
    pub(super) async fn within_limit<T>(
        &self,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let silence = || StoreError::transient(format!("Redis at {} is silent", self.address));
        let trial = self.silent.load(Relaxed).then(|| self.trial.try_acquire());
        let _permit = trial.transpose().map_err(|_| silence())?;
        let outcome = timeout(TIME_LIMIT, work).await;
        self.silent.store(outcome.is_err(), Relaxed);
        outcome.map_err(|_| silence())?
    }
}

/// The cluster, as the authority over one of its primaries.
struct Membership {
    address: Address,
    layout: Weak<Layout>,
}

impl Membership {
    fn place(&self) -> Option<(Arc<Map>, usize)> {
        let map = self.layout.upgrade()?.known()?;
        map.shards.index_of(&self.address).map(|index| (map, index))
    }
}

#[async_trait]
impl Authority for Membership {
    async fn locate(&self) -> Result<Endpoint, StoreError> {
        let layout = self.place().and(self.layout.upgrade()).ok_or_else(error::moving)?;
        Ok(layout.dialer.at(self.address.clone()))
    }

    async fn verdict(&self, _: &Session) -> Verdict {
        match self.layout.upgrade() {
            Some(layout) => layout.verdict(&self.address).await,
            None => Verdict::Unknown,
        }
    }

    fn oversight(&self) -> Oversight {
        let has_replicas = self.layout.upgrade().is_some_and(|it| it.has_replicas.load(Relaxed));
        if has_replicas { Oversight::Cluster } else { Oversight::None }
    }

    fn first_slot(&self) -> Option<Slot> {
        let slot = self.place().map(|(map, index)| map.shards.primaries[index].1);
        // A node that has just lost its place refuses every slot.
        Some(slot.unwrap_or(Slot::numbered(0)))
    }

    fn some_slots(&self) -> Vec<Slot> {
        let slots = self.place().map(|(map, index)| map.shards.some_slots(index));
        slots.unwrap_or_else(|| vec![Slot::numbered(0)])
    }

    fn doubt(&self) {
        self.layout.upgrade().inspect(Layout::doubt);
    }
}
