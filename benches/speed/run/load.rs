//! What the clients of a run ask for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::request::Shape;

pub const SHORT_HOLD: Duration = Duration::from_micros(100);

/// More ids than one run uses.
const IDS_PER_RUN: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Load {
    pub instances: usize,
    /// Over all the instances.
    pub clients: usize,
    pub arrivals: Arrivals,
    pub keys: Keys,
    pub kind: Kind,
    pub work: Work,
    pub shape: Shape,
    /// How long our requests wait, if not the default.
    pub wait: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Arrivals {
    /// Each client sends its next request as soon as it has an answer.
    InTurn,
    /// Whatever the answers.
    PerSecond(f64),
    /// From wrk, with each instance a server process.
    Wrk,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Keys {
    /// Each request has keys that none has had before.
    Fresh,
    /// Drawn evenly from so many.
    Among(u64),
    /// Drawn from so many, the nth in proportion to 1/n.
    Zipf(u64),
    /// Each set has the same first key, and fresh ones after it.
    HotAndFresh,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Kind {
    Exclusive,
    Shared,
    /// Nine reads to one write.
    ReadWrite,
    Permits(u32),
    Set(usize),
    StrictOrder,
    /// Two layers on one key.
    Reentrant,
}

/// What the handler does inside the lock. In a sale, it does so between its read and its write.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Work {
    Nothing,
    /// Exact, but takes a core: for holds that cannot overlap.
    Spin(Duration),
    Sleep(Duration),
}

impl Load {
    /// Four instances and 64 clients on one key.
    pub fn hot(work: Work) -> Self {
        Self { instances: 4, keys: Keys::Among(1), work, ..Self::free(64) }
    }

    /// One instance, and a handler that does nothing.
    pub fn free(clients: usize) -> Self {
        Self {
            instances: 1,
            clients,
            arrivals: Arrivals::InTurn,
            keys: Keys::Fresh,
            kind: Kind::Exclusive,
            work: Work::Nothing,
            shape: Shape::Segment,
            wait: None,
        }
    }

    pub fn with_sets_of(self, size: usize) -> Self {
        Self { kind: Kind::Set(size), shape: Shape::Closure, ..self }
    }
}

impl Keys {
    /// How many keys are used again and again.
    pub fn contended(self) -> u64 {
        match self {
            Self::Fresh => 0,
            Self::HotAndFresh => 1,
            Self::Among(count) | Self::Zipf(count) => count,
        }
    }
}

/// The first of a range of ids that no earlier run has used, so that none meets a leftover lock.
pub fn unused_ids() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(IDS_PER_RUN);
    NEXT.fetch_add(IDS_PER_RUN, Ordering::Relaxed)
}

/// What one request locks.
pub struct Order {
    pub ids: SmallVec<u64, 4>,
    pub shared: bool,
}

/// One client's sequence of orders. It is seeded, so every contender gets the same.
#[derive(Clone)]
pub struct Orders {
    load: Load,
    first_id: u64,
    next_fresh: u64,
    zipf_sums: Arc<[f64]>,
    random: fastrand::Rng,
}

impl Orders {
    pub fn new(load: &Load, first_id: u64) -> Self {
        let ranks = if let Keys::Zipf(count) = load.keys { count } else { 0 };
        let sums = (1..=ranks).scan(0.0, |sum, rank| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        });
        let random = fastrand::Rng::with_seed(0);
        Self { load: *load, first_id, next_fresh: 0, zipf_sums: sums.collect(), random }
    }

    pub fn of_client(&self, client: usize) -> Self {
        let client = client as u64;
        Self { next_fresh: client, random: fastrand::Rng::with_seed(client), ..self.clone() }
    }

    pub fn draw(&mut self) -> Order {
        let count = if let Kind::Set(count) = self.load.kind { count } else { 1 };
        let mut ids = SmallVec::new();
        ids.extend((self.load.keys == Keys::HotAndFresh).then_some(self.first_id));
        while ids.len() < count {
            let id = self.first_id + self.draw_offset();
            if self.load.keys == Keys::Fresh || !ids.contains(&id) {
                ids.push(id);
            }
        }
        let shared = match self.load.kind {
            Kind::ReadWrite => self.random.u8(..10) > 0,
            kind => kind == Kind::Shared,
        };
        Order { ids, shared }
    }

    fn draw_offset(&mut self) -> u64 {
        match self.load.keys {
            Keys::Fresh | Keys::HotAndFresh => {
                self.next_fresh += self.load.clients as u64;
                self.next_fresh
            }
            Keys::Among(count) => self.random.u64(..count),
            Keys::Zipf(count) => {
                let point = self.random.f64() * self.zipf_sums[count as usize - 1];
                self.zipf_sums.partition_point(|&sum| sum < point) as u64
            }
        }
    }
}
