//! The series that go to the `metrics` facade, looked up once for each resource.

use std::{sync::OnceLock, time::Duration};

use metrics::{Counter, Gauge, Histogram, Unit, counter, gauge, histogram};
use tokio::time::Instant;

use super::telemetry::{Outcome, Trouble};

const ACQUISITIONS: &str = "tower_lock_acquisitions_total";
const WAIT: &str = "tower_lock_wait_seconds";
const HOLD: &str = "tower_lock_hold_seconds";
const WAITERS: &str = "tower_lock_waiters";
const HOLDS: &str = "tower_lock_holds";
const BATCHES: &str = "tower_lock_batches_total";
const BATCH_ITEMS: &str = "tower_lock_batch_items_total";
const STORE_LATENCY: &str = "tower_lock_store_latency_seconds";

/// In the order of [`Trouble`].
const TROUBLES: [(&str, &str); 4] = [
    ("tower_lock_lost_leases_total", "Leases that ended while they were held"),
    ("tower_lock_long_holds_total", "Holds that lasted longer than expected"),
    ("tower_lock_renewal_failures_total", "Renewals that failed and were retried"),
    ("tower_lock_release_failures_total", "Releases whose first try failed"),
];

pub(super) struct Telemetry {
    /// A list that only grows, so that requests on different threads write no shared memory.
    first: OnceLock<Box<Meters>>,
    store_latency: Histogram,
}

pub(super) struct Meters {
    resource: &'static str,
    next: OnceLock<Box<Meters>>,
    acquisitions: [Counter; Outcome::LABELS.len()],
    troubles: [Counter; TROUBLES.len()],
    wait: Histogram,
    hold: Histogram,
    waiters: Gauge,
    holds: Gauge,
    batches: Counter,
    batch_items: Counter,
}

impl Telemetry {
    pub fn new() -> Self {
        metrics::describe_counter!(ACQUISITIONS, "Requests for a lock, by how they ended");
        metrics::describe_histogram!(WAIT, Unit::Seconds, "Time until a lock or a refusal");
        metrics::describe_histogram!(HOLD, Unit::Seconds, "Time inside a lock");
        metrics::describe_gauge!(WAITERS, "Requests that wait for a lock now");
        metrics::describe_gauge!(HOLDS, "Requests inside a lock now");
        metrics::describe_counter!(BATCHES, "Batches that were started");
        metrics::describe_counter!(BATCH_ITEMS, "Items in the batches that were started");
        metrics::describe_histogram!(STORE_LATENCY, Unit::Seconds, "Time of one call to the store");
        for (name, description) in TROUBLES {
            metrics::describe_counter!(name, description);
        }
        Self { first: OnceLock::new(), store_latency: histogram!(STORE_LATENCY) }
    }

    pub fn meters(&self, resource: &'static str) -> &Meters {
        let mut slot = &self.first;
        loop {
            let meters = slot.get_or_init(|| Box::new(Meters::new(resource)));
            if meters.resource == resource {
                return meters;
            }
            slot = &meters.next;
        }
    }

    pub fn store_answered(&self, sent_at: Instant) {
        self.store_latency.record(sent_at.elapsed());
    }
}

impl Meters {
    /// Registers every series at zero, so that a rate sees the first failure too.
    fn new(resource: &'static str) -> Self {
        Self {
            resource,
            next: OnceLock::new(),
            acquisitions: Outcome::LABELS.map(
                |outcome| counter!(ACQUISITIONS, "resource" => resource, "outcome" => outcome),
            ),
            troubles: TROUBLES.map(|(name, _)| counter!(name, "resource" => resource)),
            wait: histogram!(WAIT, "resource" => resource),
            hold: histogram!(HOLD, "resource" => resource),
            waiters: gauge!(WAITERS, "resource" => resource),
            holds: gauge!(HOLDS, "resource" => resource),
            batches: counter!(BATCHES, "resource" => resource),
            batch_items: counter!(BATCH_ITEMS, "resource" => resource),
        }
    }

    pub fn wait_began(&self) {
        self.waiters.increment(1);
    }

    /// `waited` is `None` for a request that was answered at once, and so never began to wait.
    pub fn wait_ended(&self, outcome: Outcome, waited: Option<Duration>) {
        self.acquisitions[outcome as usize].increment(1);
        self.wait.record(waited.unwrap_or_default());
        if waited.is_some() {
            self.waiters.decrement(1);
        }
    }

    pub fn hold_began(&self) {
        self.holds.increment(1);
    }

    pub fn hold_ended(&self, held: Duration) {
        self.holds.decrement(1);
        self.hold.record(held);
    }

    pub fn batch_began(&self, items: usize) {
        self.batches.increment(1);
        self.batch_items.increment(items as u64);
    }

    pub fn count(&self, trouble: Trouble) {
        self.troubles[trouble as usize].increment(1);
    }
}
