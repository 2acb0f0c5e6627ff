//! Logs and metrics. Keys' names may go into logs, but only resource names into labels.

use std::time::Duration;

use smol_str::SmolStr;
#[cfg(not(feature = "metrics"))]
use tokio::time::Instant;
use tracing::{Span, field::Empty, level_filters::LevelFilter};

use super::Error;
use crate::store::StoreError;

/// Something that the table wants the operator to know.
pub(super) enum Event {
    Lost { resource: &'static str, name: SmolStr, why: &'static str },
    LongHold { resource: &'static str, name: SmolStr, expected: Duration },
    Crowded { resource: &'static str, name: SmolStr, waiters: usize, is_refusing: bool },
    RenewalFailed(&'static str),
    ReleaseFailed(&'static str),
    StoreFailing(StoreError),
    StoreRecovered,
}

pub(super) fn wait_span(resource: &'static str, key: &str) -> Span {
    if_traced(|| tracing::info_span!("lock.wait", resource, key, outcome = Empty))
}

pub(super) fn hold_span(resource: &'static str, key: &str, fence: i64) -> Span {
    if_traced(|| tracing::info_span!("lock.hold", resource, key, fence))
}

/// With no subscriber, a span would offer each of its steps to the `log` crate.
fn if_traced(span: impl FnOnce() -> Span) -> Span {
    if LevelFilter::current() >= LevelFilter::INFO { span() } else { Span::none() }
}

/// How a wait ended.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Acquired,
    Busy,
    Overloaded,
    Unavailable,
    ShuttingDown,
    Cancelled,
    Invalid,
}

impl Outcome {
    pub const LABELS: [&str; 7] =
        ["acquired", "busy", "overloaded", "unavailable", "shutting_down", "cancelled", "invalid"];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

impl From<&Error> for Outcome {
    fn from(error: &Error) -> Self {
        match error {
            Error::Busy => Outcome::Busy,
            Error::Overloaded => Outcome::Overloaded,
            Error::Unavailable(_) => Outcome::Unavailable,
            Error::ShuttingDown => Outcome::ShuttingDown,
            _ => Outcome::Invalid,
        }
    }
}

/// The troubles that are counted for each resource.
#[derive(Clone, Copy)]
pub(super) enum Trouble {
    LostLease,
    LongHold,
    RenewalFailure,
    ReleaseFailure,
}

#[cfg(feature = "metrics")]
pub(super) use super::meters::Telemetry;

#[cfg(not(feature = "metrics"))]
pub(super) struct Telemetry;

#[cfg(not(feature = "metrics"))]
pub(super) struct Meters;

#[cfg(not(feature = "metrics"))]
impl Telemetry {
    pub fn new() -> Self {
        Self
    }
    pub fn meters(&self, _resource: &'static str) -> &Meters {
        &Meters
    }
    pub fn store_answered(&self, _sent_at: Instant) {}
}

#[cfg(not(feature = "metrics"))]
impl Meters {
    pub fn wait_began(&self) {}
    pub fn wait_ended(&self, _outcome: Outcome, _waited: Option<Duration>) {}
    pub fn hold_began(&self) {}
    pub fn hold_ended(&self, _held: Duration) {}
    pub fn batch_began(&self, _items: usize) {}
    pub fn count(&self, _trouble: Trouble) {}
}

impl Telemetry {
    pub fn report(&self, event: Event) {
        let (resource, trouble) = match event {
            Event::Lost { resource, name, why } => {
                tracing::warn!(resource, key = ?name, "a lock was lost: {why}");
                (resource, Trouble::LostLease)
            }
            Event::LongHold { resource, name, expected } => {
                tracing::warn!(resource, key = ?name, "a lock is held for over {expected:?}");
                (resource, Trouble::LongHold)
            }
            Event::Crowded { resource, name, waiters, is_refusing } => {
                let state = if is_refusing { "refuses requests" } else { "has a long queue" };
                return tracing::warn!(resource, key = ?name, waiters, "a lock {state}");
            }
            Event::RenewalFailed(resource) => (resource, Trouble::RenewalFailure),
            Event::ReleaseFailed(resource) => (resource, Trouble::ReleaseFailure),
            Event::StoreFailing(error) => return tracing::error!("the lock store fails: {error}"),
            Event::StoreRecovered => return tracing::info!("the lock store has recovered"),
        };
        self.meters(resource).count(trouble);
    }
}
