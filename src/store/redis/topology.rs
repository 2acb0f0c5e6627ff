//! Which primary a call goes to.

use std::sync::Arc;

#[cfg(feature = "redis-cluster")]
use super::cluster::{self, Cluster};
use super::{
    call::{Call, Slot},
    connection::{Dialer, Session},
    node::{Answer, Node, Source},
    policy::Policy,
    url::{Kind, RedisUrl},
};
use crate::store::StoreError;

pub(super) enum Topology {
    /// One primary at a time, at a fixed address or found through sentinels.
    Primary(Arc<Node>),
    #[cfg(feature = "redis-cluster")]
    Cluster(Cluster),
}

impl Topology {
    pub(super) fn new(url: &RedisUrl, policy: &Arc<Policy>) -> Result<Self, StoreError> {
        let source = match url.kind {
            Kind::Redlock => return Err(StoreError::permanent("this URL is for `RedlockStore`")),
            Kind::Single => Source::Fixed(Dialer::Client(url.client(&url.servers[0])?.into())),
            #[cfg(feature = "redis-sentinel")]
            Kind::Sentinel => {
                // Sentinels are there to promote a replica, even if none is up just now.
                policy.note_replicas();
                Source::Sentinels(super::sentinel::Sentinels::new(url)?.into())
            }
            #[cfg(not(feature = "redis-sentinel"))]
            Kind::Sentinel => return Err(super::url::missing_feature("redis-sentinel")),
            #[cfg(feature = "redis-cluster")]
            Kind::Cluster => return Cluster::new(url, policy.clone()).map(Self::Cluster),
            #[cfg(not(feature = "redis-cluster"))]
            Kind::Cluster => return Err(super::url::missing_feature("redis-cluster")),
        };
        Ok(Self::Primary(Node::new(source, policy.clone())))
    }

    pub(super) fn slot_count(&self) -> usize {
        match self {
            Self::Primary(_) => 1,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(_) => cluster::SLOT_COUNT.into(),
        }
    }

    #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))]
    pub(super) fn slot_of(&self, name: &str) -> Slot {
        match self {
            Self::Primary(_) => Slot::default(),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(_) => cluster::slot_of(name),
        }
    }

    /// One slot of each primary.
    pub(super) async fn sample_slots(&self) -> Result<Vec<Slot>, StoreError> {
        match self {
            Self::Primary(_) => Ok(vec![Slot::default()]),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.sample_slots().await,
        }
    }

    /// For each slot, the sample slot of its primary.
    pub(super) async fn samples_beside(
        &self,
        slots: impl Iterator<Item = Slot>,
    ) -> Result<Vec<Slot>, StoreError> {
        match self {
            Self::Primary(_) => Ok(slots.collect()),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.samples_beside(slots).await,
        }
    }

    /// All the slots of the primary that has this one.
    pub(super) fn slots_beside(&self, slot: Slot) -> Vec<Slot> {
        match self {
            Self::Primary(_) => vec![slot],
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.slots_beside(slot),
        }
    }

    /// Answers each call, in order.
    pub(super) async fn run(
        &self,
        calls: &[&Call],
    ) -> Result<Vec<Result<Answer, StoreError>>, StoreError> {
        match self {
            Self::Primary(node) => Ok(node.run(calls, false).await?.into_iter().map(Ok).collect()),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.run(calls).await,
        }
    }

    /// Vets the primary of a slot again.
    #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))]
    pub(super) async fn review(&self, slot: Slot) -> Result<(), StoreError> {
        match self {
            Self::Primary(node) => node.review().await,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.review(slot).await,
        }
    }

    /// A session with a server that hears every wake-up.
    pub(super) async fn any_session(&self) -> Result<Arc<Session>, StoreError> {
        match self {
            Self::Primary(node) => node.session().await,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.any_session().await,
        }
    }
}
