//! A store that is sent operations directly, as a locker would send them.

use std::{cell::Cell, slice, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::mpsc::UnboundedReceiver, time::timeout};
use tower_lock::store::{Action, ClaimId, InstanceId, Listener, Mode, Op, Reply, Signal, Store};

pub use crate::support::op::with;
use crate::{backend::Backend, support::process::eventually};

/// Outlasts the wait for any condition, so that expiry cannot pass for something else.
pub const LONG: Duration = Duration::from_mins(2);

pub struct Instance {
    pub store: Box<dyn Store>,
    pub signals: UnboundedReceiver<Signal>,
    id: InstanceId,
    serial: Cell<u64>,
}

impl Instance {
    pub async fn start<B: Backend>(url: &str) -> Self {
        Self::with_default_lease::<B>(url, LONG).await
    }

    pub async fn with_default_lease<B: Backend>(url: &str, lease: Duration) -> Self {
        let (store, id) = (B::store(url).unwrap(), InstanceId(fastrand::u64(..)));
        let (listener, signals) = Listener::new(id, lease);
        // It signals from its first poll on. The rest writes notes for operators.
        store.listen(listener).now_or_never();
        eventually("the store is healthy", async || match store.check().await {
            Err(error) if !error.is_transient() => panic!("{error}"),
            outcome => outcome.is_ok(),
        })
        .await;
        Self { store: Box::new(store), signals, id, serial: Cell::new(0) }
    }

    /// An operation on a new claim.
    pub fn op(&self, action: Action, name: &str, mode: Mode) -> Op {
        self.serial.update(|serial| serial + 1);
        Op::new(action, name, ClaimId { instance: self.id, serial: self.serial.get() }, mode, LONG)
    }

    pub fn queue(&self, name: &str) -> Op {
        self.op(Action::Queue, name, Mode::Exclusive)
    }

    /// The replies, if they come within the time that a locker allows.
    pub async fn send_once(&self, batch: &[Op]) -> Option<Vec<Reply>> {
        let replies = timeout(Duration::from_secs(2), self.store.apply(batch)).await.ok()?.ok()?;
        replies.into_iter().map(Result::ok).collect()
    }

    pub async fn send_all(&self, batch: &[Op]) -> Vec<Reply> {
        let mut replies = None;
        eventually("the store answers", async || {
            replies = self.send_once(batch).await;
            replies.is_some()
        })
        .await;
        replies.unwrap()
    }

    pub async fn send(&self, op: &Op) -> Reply {
        self.send_all(slice::from_ref(op)).await[0]
    }

    /// Takes a free key, and gives the claim with its grant number.
    pub async fn take(&self, name: &str) -> (Op, u64) {
        let op = self.queue(name);
        match self.send(&op).await {
            Reply::Granted { grant, .. } => (op, grant),
            other => panic!("{name} is free, but the reply is {other:?}"),
        }
    }

    pub async fn renew(&self, op: &Op) -> Reply {
        self.send(&with(Action::Renew, op)).await
    }

    pub async fn withdraw(&self, op: &Op) {
        self.send(&with(Action::Withdraw, op)).await;
    }

    /// How many claims on the key are granted, and how many wait.
    pub async fn claims(&self, name: &str) -> (usize, usize) {
        let seen = self.store.inspect(name).await.unwrap();
        (seen.holders.len(), seen.waiting)
    }

    pub async fn sees(&self, name: &str, claims: (usize, usize)) {
        let what = format!("{name} has {claims:?} granted and waiting claims");
        eventually(&what, async || self.claims(name).await == claims).await;
    }
}

pub fn grant_in(reply: Reply) -> Option<u64> {
    match reply {
        Reply::Granted { grant, .. } => Some(grant),
        _ => None,
    }
}
