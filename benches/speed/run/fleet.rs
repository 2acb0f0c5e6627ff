//! The instances of one contender, around one handler.

use std::time::Duration;

use futures_util::future::join_all;
use smallvec::SmallVec;
use tokio::time::timeout;
use tower::ServiceExt;
use tower_lock::Locker;

use super::{
    books::Books,
    contender::{Contender, Endpoint, Lock},
    handler::Handler,
    load::{Load, Order, unused_ids},
    stores::Urls,
};
use crate::support::process::{PATIENCE, eventually};

pub struct Fleet {
    pub endpoints: Vec<Endpoint>,
    pub first_id: u64,
    pub lockers: Vec<Locker>,
    handler: Handler,
}

impl Fleet {
    pub async fn connect(contender: Contender, load: &Load, urls: &Urls) -> Self {
        let connecting = join_all((0..load.instances).map(|_| contender.connect(load, urls)));
        let locks = timeout(PATIENCE, connecting).await.expect("the instances connect in time");
        let fleet = Self::selling(&locks, load, urls.open_books(contender, load.instances).await);
        join_all(locks.iter().map(|lock| prime(lock, load))).await;
        fleet
    }

    /// Instances that share their lockers with this fleet's, under another load.
    pub fn beside(&self, load: &Load) -> Self {
        let locks = self.lockers.iter().map(|locker| Lock::ours(locker.clone(), load));
        Self::of(&locks.collect::<Vec<_>>(), load)
    }

    pub fn of(locks: &[Lock], load: &Load) -> Self {
        Self::selling(locks, load, None)
    }

    fn selling(locks: &[Lock], load: &Load, books: Option<Books>) -> Self {
        let first_id = unused_ids();
        let handler = Handler::new(load, first_id, None, books);
        let endpoints = locks.iter().map(|lock| lock.endpoint(load, handler.clone())).collect();
        let lockers = locks.iter().filter_map(Lock::locker).cloned().collect();
        Self { endpoints, first_id, lockers, handler }
    }

    pub fn overlaps(&self) -> u64 {
        self.handler.overlaps()
    }

    pub async fn shut_down(self) {
        let limit = Duration::from_secs(2);
        join_all(self.lockers.iter().map(|locker| locker.shutdown_within(limit))).await;
    }
}

/// Takes one lock, so that no run pays for connecting, loading scripts or a store's start-up.
pub async fn prime(lock: &Lock, load: &Load) {
    let endpoint = lock.endpoint(load, Handler::new(&Load::free(1), 0, None, None));
    let order = Order { ids: SmallVec::from([fastrand::u64(..1 << 26)]), shared: false };
    eventually("a first lock is granted", async || {
        let answer = timeout(PATIENCE, endpoint.clone().oneshot(load.shape.request(&order))).await;
        answer.is_ok_and(|Ok(status)| status.is_success())
    })
    .await;
}
