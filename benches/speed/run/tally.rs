//! Counts answers, and turns them into figures.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use slab::Slab;

const LONGEST_NANOS: u64 = 1 << 37;

/// What one run showed. Times are in seconds, and are absent if no request was completed.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Figures {
    /// Completed requests per second.
    pub throughput: f64,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub longest_wait: Option<f64>,
    /// Per completed request.
    pub store_cpu: Option<f64>,
    pub refusals: f64,
    /// The refusals that say that a lease was lost.
    pub losses: f64,
}

impl Figures {
    /// Spreads the cores that the store kept busy over the completed requests.
    pub fn charge(&mut self, cores: Option<f64>) {
        self.store_cpu = cores.filter(|_| self.throughput > 0.0).map(|it| it / self.throughput);
    }

    /// The median of each figure.
    pub fn median(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> Option<f64>| median(runs.iter().filter_map(figure));
        Self {
            throughput: of(|run| Some(run.throughput)).unwrap_or_default(),
            p50: of(|run| run.p50),
            p99: of(|run| run.p99),
            longest_wait: of(|run| run.longest_wait),
            store_cpu: of(|run| run.store_cpu),
            refusals: runs.iter().map(|run| run.refusals).sum(),
            losses: runs.iter().map(|run| run.losses).sum(),
        }
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(values[(values.len() - 1) / 2].midpoint(*upper))
}

/// Aligned so that two clients' tallies never share a cache line.
#[repr(align(128))]
pub struct Tally {
    /// In the window or not.
    pub answers: usize,
    completed: Histogram<u64>,
    unanswered: Slab<Instant>,
    longest_wait: Duration,
    refusals: u64,
    losses: u64,
}

impl Tally {
    pub fn begin(&mut self, at: Instant) -> usize {
        self.unanswered.insert(at)
    }

    pub fn finish(
        &mut self,
        ticket: usize,
        status: StatusCode,
        now: Instant,
        window: Option<&Range<Instant>>,
    ) {
        let began = self.unanswered.remove(ticket);
        self.answers += 1;
        let Some(window) = window.filter(|window| now >= window.start) else { return };
        let waited = now.min(window.end).saturating_duration_since(began);
        self.longest_wait = self.longest_wait.max(waited);
        if now >= window.end {
            return;
        }
        if status.is_success() {
            self.completed.saturating_record(waited.as_nanos() as u64);
        } else {
            self.refusals += 1;
            self.losses += u64::from(status == StatusCode::INTERNAL_SERVER_ERROR);
        }
    }

    /// Adds another tally, whose unanswered requests have waited until the window's end.
    pub fn absorb(&mut self, other: &Self, window: &Range<Instant>) {
        self.completed.add(&other.completed).expect("the histograms have one range");
        let waits =
            other.unanswered.iter().map(|(_, &at)| window.end.saturating_duration_since(at));
        self.longest_wait = waits.fold(self.longest_wait.max(other.longest_wait), Duration::max);
        self.refusals += other.refusals;
        self.losses += other.losses;
    }

    pub fn figures(&self, window: &Range<Instant>) -> Figures {
        let completed = &self.completed;
        let quantile = |quantile| {
            let nanos = completed.median_equivalent(completed.value_at_quantile(quantile));
            (!completed.is_empty()).then_some(nanos as f64 / 1e9)
        };
        Figures {
            throughput: completed.len() as f64 / (window.end - window.start).as_secs_f64(),
            p50: quantile(0.5),
            p99: quantile(0.99),
            longest_wait: Some(self.longest_wait.as_secs_f64()),
            store_cpu: None,
            refusals: self.refusals as f64,
            losses: self.losses as f64,
        }
    }
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            answers: 0,
            completed: Histogram::new_with_max(LONGEST_NANOS, 2).expect("a valid range"),
            unanswered: Slab::new(),
            longest_wait: Duration::ZERO,
            refusals: 0,
            losses: 0,
        }
    }
}
