use std::{sync::Arc, time::Duration};

use tokio::sync::mpsc;

use super::{ClaimId, InstanceId};

/// News from a store that spares a locker the wait for its next retry or renewal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// A waiting claim was granted, as surely as a reply would say it, and keeps its waiting lease.
    /// Unless that is still half of its full lease, the locker renews it before anyone enters. In
    /// any doubt, send [`Signal::Check`].
    Granted {
        /// The claim.
        claim: ClaimId,
        /// As in [`Reply::Granted`](super::Reply::Granted).
        grant: u64,
    },
    /// As [`Signal::Granted`], from a store that lengthened the claim's lease as it granted it. Its
    /// request enters without asking again.
    Leased {
        /// The claim.
        claim: ClaimId,
        /// As in [`Reply::Granted`](super::Reply::Granted).
        grant: u64,
        /// How long the claim lasts, counted from the grant.
        valid_for: Duration,
    },
    /// This claim may have been granted, or removed.
    Check(ClaimId),
    /// The key of this name may be free. For stores that keep no queue.
    Freed(String),
    /// Signals may have been missed, or claims lost, as after a reconnection.
    CheckAll,
}

/// The locker's end of [`Store::listen`](super::Store::listen).
#[derive(Clone, Debug)]
pub struct Listener {
    instance: InstanceId,
    lease: Duration,
    owner: Arc<str>,
    signals: mpsc::UnboundedSender<Signal>,
}

impl Listener {
    /// A listener for `instance`, and the receiver of its signals.
    pub fn new(instance: InstanceId, lease: Duration) -> (Self, mpsc::UnboundedReceiver<Signal>) {
        let (signals, receiver) = mpsc::unbounded_channel();
        (Self { instance, lease, owner: instance.to_string().into(), signals }, receiver)
    }

    /// Sets the [`owner`](Self::owner). Default: the instance's id.
    #[must_use]
    pub fn with_owner(self, owner: &str) -> Self {
        Self { owner: owner.into(), ..self }
    }

    /// What people call that locker, for [`Store::describe`](super::Store::describe) to show. Any
    /// text of up to 128 bytes.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// The locker whose claims are of interest.
    pub fn instance(&self) -> InstanceId {
        self.instance
    }

    /// That locker's default lease.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    /// Passes on a signal. Never blocks.
    pub fn send(&self, signal: Signal) {
        // A locker that has stopped needs no news.
        let _ = self.signals.send(signal);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.signals.is_closed()
    }
}
