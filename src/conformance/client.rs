//! An instance that sends single operations to its store, as a locker would.

use std::{cell::Cell, rc::Rc, slice, time::Duration};

use tokio::{
    sync::{Mutex, mpsc::UnboundedReceiver},
    time::{Instant, sleep, timeout},
};

use super::{
    PATIENCE,
    probe::Probe,
    world::{POLL, eventually, soon},
};
use crate::store::{
    Action, ClaimId, Inspection, InstanceId, Listener, Mode, Op, Reply, Signal, Store, StoreError,
};

#[derive(Clone)]
pub(super) struct Client {
    pub(super) probe: Probe,
    pub(super) id: InstanceId,
    lease: Duration,
    serial: Rc<Cell<u64>>,
    signals: Rc<Mutex<UnboundedReceiver<Signal>>>,
}

/// A granted claim.
pub(super) struct Held {
    pub(super) op: Op,
    pub(super) grant: u64,
    pub(super) valid_until: Instant,
}

impl Client {
    pub(super) async fn start(probe: Probe, lease: Duration) -> Self {
        let id = InstanceId(fastrand::u64(..));
        let (listener, signals) = Listener::new(id, lease);
        let listening = probe.clone();
        tokio::spawn(async move { listening.listen(listener).await });
        // A store may size its session by the listener's lease.
        tokio::task::yield_now().await;
        persist("check", async || probe.check().await).await;
        Self { probe, id, lease, serial: Rc::default(), signals: Rc::new(Mutex::new(signals)) }
    }

    pub(super) fn queues(&self) -> bool {
        self.probe.capabilities.queues
    }

    /// An operation on a new claim.
    pub(super) fn op(&self, action: Action, name: &str, mode: Mode) -> Op {
        self.serial.update(|serial| serial + 1);
        let claim = ClaimId { instance: self.id, serial: self.serial.get() };
        Op::new(action, name, claim, mode, self.lease)
    }

    pub(super) async fn send_all(&self, batch: &[Op]) -> Vec<Reply> {
        let replies: Vec<_> = persist("apply", async || {
            if self.probe.capabilities.immediate {
                batch.iter().map(|op| self.probe.apply_now(op)).collect()
            } else {
                self.probe.apply(batch).await?.into_iter().collect()
            }
        })
        .await;
        assert_eq!(replies.len(), batch.len(), "a batch gets one reply for each operation");
        replies
    }

    pub(super) async fn send(&self, op: &Op) -> Reply {
        self.send_all(slice::from_ref(op)).await[0]
    }

    pub(super) async fn renew(&self, op: &Op) -> Reply {
        self.send(&with_action(op, Action::Renew)).await
    }

    pub(super) async fn withdraw(&self, op: &Op) {
        let reply = self.send(&with_action(op, Action::Withdraw)).await;
        assert_eq!(reply, Reply::Absent, "a withdrawal is always answered as absent");
    }

    pub(super) async fn withdraw_all(&self) {
        for batch in self.probe.withdrawals().chunks(self.probe.capabilities.max_batch) {
            self.send_all(batch).await;
        }
    }

    pub(super) async fn try_take(&self, name: &str, mode: Mode) -> Option<Held> {
        let (op, sent) = (self.op(Action::Try, name, mode), Instant::now());
        match self.send(&op).await {
            Reply::Granted { grant, valid_for } => {
                Some(Held { op, grant, valid_until: sent + valid_for })
            }
            Reply::Absent => None,
            other => panic!("a try is granted or absent, not {other:?}"),
        }
    }

    /// Takes a key that has room. A store without queues may need more than one try, since its
    /// nodes can lag behind its replies.
    pub(super) async fn take(&self, name: &str, mode: Mode) -> Held {
        if self.queues() {
            let held = self.try_take(name, mode).await;
            held.unwrap_or_else(|| panic!("{name:?} has room for {mode:?}, yet a try was refused"))
        } else {
            self.take_eventually(name, mode).await
        }
    }

    pub(super) async fn take_eventually(&self, name: &str, mode: Mode) -> Held {
        let mut held = None;
        eventually("a try is granted", async || {
            held = self.try_take(name, mode).await;
            held.is_some()
        })
        .await;
        held.expect("the last try was granted")
    }

    pub(super) async fn is_refused(&self, name: &str, mode: Mode) -> bool {
        self.try_take(name, mode).await.is_none()
    }

    /// Places a claim that has to wait.
    pub(super) async fn queue(&self, name: &str, mode: Mode) -> Op {
        let op = self.op(Action::Queue, name, mode);
        let reply = self.send(&op).await;
        assert!(matches!(reply, Reply::Waiting { .. }), "{mode:?} has to wait, but got {reply:?}");
        op
    }

    /// Renews a claim that must be there, and gives its grant number unless it waits.
    pub(super) async fn grant_of(&self, op: &Op) -> Option<u64> {
        match self.renew(op).await {
            Reply::Granted { grant, .. } => Some(grant),
            Reply::Waiting { .. } => None,
            other => panic!("a live claim was answered with {other:?}"),
        }
    }

    pub(super) async fn holds(&self, op: &Op) -> bool {
        self.grant_of(op).await.is_some()
    }

    pub(super) async fn inspect(&self, name: &str) -> Inspection {
        persist("inspect", async || self.probe.inspect(name).await).await
    }

    pub(super) async fn force_release(&self, name: &str) -> usize {
        persist("force_release", async || self.probe.force_release(name).await).await
    }

    /// The next signal about one claim, if any comes in time.
    pub(super) async fn wake_up(&self, id: ClaimId, within: Duration) -> Option<Signal> {
        let mut signals = self.signals.lock().await;
        let about_the_claim = async {
            loop {
                let signal = signals.recv().await?;
                if let Signal::Granted { claim, .. }
                | Signal::Leased { claim, .. }
                | Signal::Check(claim) = signal
                    && claim == id
                {
                    return Some(signal);
                }
            }
        };
        timeout(within, about_the_claim).await.ok().flatten()
    }
}

pub(super) fn with_action(op: &Op, action: Action) -> Op {
    Op::new(action, op.name(), op.claim, op.mode, op.lease)
}

pub(super) fn renewal_as(op: &Op, mode: Mode) -> Op {
    Op::new(Action::Renew, op.name(), op.claim, mode, op.lease)
}

/// Repeats a call through transient failures, as the contract allows.
async fn persist<T>(name: &str, call: impl AsyncFn() -> Result<T, StoreError>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match soon("the store answers", call()).await {
            Ok(value) => return value,
            Err(error) if error.is_transient() && Instant::now() < deadline => sleep(POLL).await,
            Err(error) => panic!("`{name}` failed: {error}"),
        }
    }
}
