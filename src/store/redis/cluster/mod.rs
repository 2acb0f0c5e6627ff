//! Redis Cluster: one script for each slot, and one pipeline for each primary.
//!
//! The redis crate's client finds the topology, but the pipelines go to this store's own nodes.
//! That client sends a whole pipeline after the redirection of one command in it, sends ASKING
//! apart from the command that it is for, and holds up all shards while one is being looked for.

mod discovery;
mod layout;
mod slots;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use redis::{ErrorKind, RedisError, ServerErrorKind, Value, cluster::NodeAddress};
use tokio::time::sleep;

use self::layout::{Layout, Primary, sample_at, sample_of};
pub(super) use self::slots::{SLOT_COUNT, slot_of};
use super::{
    call::{Call, Slot},
    connection::Session,
    error,
    node::Answer,
    policy::Policy,
    url::RedisUrl,
};
use crate::store::StoreError;

/// How often a call is sent before its failure is left to the locker's retries.
const ROUNDS: u32 = 8;
/// Grows with each round, for calls whose slot is on the move.
const PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Cluster {
    layout: Arc<Layout>,
}

/// The calls, by index, that go to one primary in one pipeline.
struct Trip {
    primary: Arc<Primary>,
    asking: bool,
    calls: Vec<usize>,
}

impl Cluster {
    pub(super) fn new(url: &RedisUrl, policy: Arc<Policy>) -> Result<Self, StoreError> {
        // Unusable certificates show here rather than at the first lock.
        url.client(&url.servers[0])?;
        slots::prepare();
        Ok(Self { layout: Layout::new(url.clone(), policy) })
    }

    /// Answers each call, following redirections.
    pub(super) async fn run(
        &self,
        calls: &[&Call],
    ) -> Result<Vec<Result<Answer, StoreError>>, StoreError> {
        let topology = self.layout.topology().await?;
        let moving = StoreError::transient("the key's slot is moving to another Redis node");
        let mut answers: Vec<_> = calls.iter().map(|_| Err(moving.clone())).collect();
        let mut trips = Vec::new();
        for (index, call) in calls.iter().enumerate() {
            match self.doubting(self.layout.owner(&topology, call.slot)) {
                Ok(primary) => book(&mut trips, primary, false, index),
                Err(error) => answers[index] = Err(error),
            }
        }

        for round in 1..=ROUNDS {
            let outcomes = join_all(trips.iter().map(|trip| self.travel(trip, calls))).await;
            let mut pause = false;
            for (trip, outcome) in std::mem::take(&mut trips).into_iter().zip(outcomes) {
                let detour = (round > 1).then(|| sample_at(&topology, &trip.primary)).flatten();
                for (index, answer) in trip.calls.into_iter().zip(outcome) {
                    let Some(refusal) = answer.as_ref().ok().and_then(cluster_error) else {
                        answers[index] = answer.map(|answer| answer.after_detour(detour));
                        continue;
                    };
                    let kind = refusal.kind();
                    pause |= kind == ServerErrorKind::TryAgain.into();
                    match self.next_stop(&trip.primary, &refusal) {
                        Ok(next) => {
                            book(&mut trips, next, kind == ServerErrorKind::Ask.into(), index)
                        }
                        Err(error) => answers[index] = Err(error),
                    }
                }
            }
            if trips.is_empty() {
                break;
            } else if pause {
                sleep(PAUSE * round).await;
            }
        }
        Ok(answers)
    }

    /// One slot of each shard.
    pub(super) async fn sample_slots(&self) -> Result<Vec<Slot>, StoreError> {
        let topology = self.layout.topology().await?;
        Ok(topology.shards().filter_map(sample_of).collect())
    }

    /// For each slot, the sample slot of its shard.
    pub(super) async fn samples_beside(
        &self,
        slots: impl Iterator<Item = Slot>,
    ) -> Result<Vec<Slot>, StoreError> {
        let topology = self.layout.topology().await?;
        let sample = |slot: Slot| sample_of(topology.shard_for_slot(slot.number)?);
        Ok(slots.map(|slot| sample(slot).unwrap_or(slot)).collect())
    }

    /// All the slots of the shard that has this one.
    pub(super) fn slots_beside(&self, slot: Slot) -> Vec<Slot> {
        let Some(topology) = self.layout.known() else { return Vec::new() };
        let Some(shard) = topology.shard_for_slot(slot.number) else { return Vec::new() };
        let numbers = shard.slot_ranges().iter().flat_map(|&(first, last)| first..=last);
        numbers.map(slots::numbered).collect()
    }

    pub(super) async fn review(&self, slot: Slot) -> Result<(), StoreError> {
        let primary = self.layout.owner(&*self.layout.topology().await?, slot)?;
        self.doubting(primary.within_limit(primary.node.review()).await)
    }

    /// Any node will do for a subscription, since the cluster passes messages on to all.
    pub(super) async fn any_session(&self) -> Result<Arc<Session>, StoreError> {
        let slot = slots::numbered(fastrand::u16(..SLOT_COUNT));
        let primary = self.layout.owner(&*self.layout.topology().await?, slot)?;
        self.doubting(primary.within_limit(primary.node.session()).await)
    }

    async fn travel(&self, trip: &Trip, calls: &[&Call]) -> Vec<Result<Answer, StoreError>> {
        let calls: Vec<_> = trip.calls.iter().map(|&index| calls[index]).collect();
        let answers = trip.primary.within_limit(trip.primary.node.run(&calls, trip.asking)).await;
        match self.doubting(answers) {
            Ok(answers) => {
                // A primary without its replicas may have been replaced by one of them.
                if answers.first().is_some_and(|answer| answer.acknowledged().is_err()) {
                    self.layout.doubt();
                }
                answers.into_iter().map(Ok).collect()
            }
            Err(error) => calls.iter().map(|_| Err(error.clone())).collect(),
        }
    }

    fn next_stop(
        &self,
        from: &Arc<Primary>,
        refusal: &RedisError,
    ) -> Result<Arc<Primary>, StoreError> {
        if !matches!(refusal.kind(), ErrorKind::Server(ServerErrorKind::TryAgain)) {
            self.layout.doubt();
        }
        match refusal.redirect_node() {
            Some((address, _)) => {
                let (host, port) = address.rsplit_once(':').ok_or_else(error::malformed)?;
                // A node that does not know its own name leaves the host out.
                let host = if host.is_empty() { from.address.host() } else { host };
                let port = port.parse().map_err(|_| error::malformed())?;
                self.layout.primary_at(&NodeAddress::new(host, port))
            }
            None if refusal.kind() == ServerErrorKind::TryAgain.into() => Ok(from.clone()),
            None => Err(error::explain(refusal.clone())),
        }
    }

    fn doubting<T>(&self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        outcome.inspect_err(|_| self.layout.doubt())
    }
}

fn book(trips: &mut Vec<Trip>, primary: Arc<Primary>, asking: bool, call: usize) {
    let same = |trip: &&mut Trip| Arc::ptr_eq(&trip.primary, &primary) && trip.asking == asking;
    match trips.iter_mut().find(same) {
        Some(trip) => trip.calls.push(call),
        None => trips.push(Trip { primary, asking, calls: vec![call] }),
    }
}

/// MOVED, ASK, TRYAGAIN or CLUSTERDOWN, with which a node has run nothing.
fn cluster_error(answer: &Answer) -> Option<RedisError> {
    match &answer.value {
        Value::ServerError(error) => {
            Some(error.clone().into()).filter(RedisError::is_cluster_error)
        }
        _ => None,
    }
}
