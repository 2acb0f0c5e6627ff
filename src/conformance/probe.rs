//! A wrapper that notes what a store promised, and that can cut its instance off.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::client::with_action;
use crate::store::{
    Action, Capabilities, ClaimId, Inspection, KeyReport, Listener, Op, Page, Reply, Store,
    StoreError, async_trait,
};

#[derive(Clone)]
pub(super) struct Probe {
    pub(super) capabilities: Capabilities,
    state: Arc<Mutex<State>>,
    death: CancellationToken,
}

#[derive(Default)]
struct State {
    store: Option<Arc<dyn Store>>,
    severed: bool,
    deaf: bool,
    /// Each live claim, with the moment until which the store promised to keep it.
    promises: HashMap<ClaimId, (Op, Instant)>,
    lapsed: bool,
    renewed_too_late: bool,
    names: Vec<String>,
}

impl Probe {
    pub(super) fn new(store: Box<dyn Store>) -> Self {
        Self {
            capabilities: store.capabilities(),
            state: Arc::new(Mutex::new(State { store: Some(store.into()), ..State::default() })),
            death: CancellationToken::new(),
        }
    }

    /// Loses every signal from now on.
    pub(super) fn deafen(&self) {
        self.state.lock().deaf = true;
    }

    /// Fails every call from now on, but keeps the store and its session.
    pub(super) fn sever(&self) {
        let mut state = self.state.lock();
        (state.severed, state.deaf) = (true, true);
        state.lapsed |= state.is_overdue();
        state.promises.clear();
    }

    /// Drops the store without withdrawing anything.
    pub(super) fn kill(&self) {
        self.sever();
        self.state.lock().store = None;
        self.death.cancel();
    }

    /// Whether a claim has gone without renewal for longer than the store promised to keep it.
    pub(super) fn a_lease_lapsed(&self) -> bool {
        let state = self.state.lock();
        state.lapsed || state.is_overdue()
    }

    /// Whether a claim was lost because its renewal came after the promised time.
    pub(super) fn renewed_too_late(&self) -> bool {
        self.state.lock().renewed_too_late
    }

    /// The operations that would remove this instance's claims.
    pub(super) fn withdrawals(&self) -> Vec<Op> {
        self.state
            .lock()
            .promises
            .values()
            .map(|(op, _)| with_action(op, Action::Withdraw))
            .collect()
    }

    /// The keys on which this instance has tried to place a claim.
    pub(super) fn names(&self) -> Vec<String> {
        self.state.lock().names.clone()
    }

    fn store(&self) -> Result<Arc<dyn Store>, StoreError> {
        let state = self.state.lock();
        state.store.clone().filter(|_| !state.severed).ok_or_else(cut_off)
    }

    fn note(&self, op: &Op, reply: &Result<Reply, StoreError>, sent: Instant) {
        let mut state = self.state.lock();
        state.lapsed |= state.is_overdue();
        if !state.names.iter().any(|name| name == op.name()) {
            state.names.push(op.name().to_owned());
        }
        match *reply {
            Ok(Reply::Granted { valid_for, .. } | Reply::Waiting { valid_for, .. }) => {
                let (_, until) = state.promises.entry(op.claim).or_insert((op.clone(), sent));
                *until = (*until).max(sent + valid_for);
            }
            Ok(Reply::Absent | Reply::Mismatch { .. }) => {
                let was_over = state
                    .promises
                    .remove(&op.claim)
                    .is_some_and(|(_, until)| until <= Instant::now());
                state.renewed_too_late |= was_over && op.action == Action::Renew;
            }
            Err(_) => {}
        }
    }
}

impl State {
    fn is_overdue(&self) -> bool {
        let now = Instant::now();
        self.promises.values().any(|&(_, until)| until <= now)
    }
}

fn cut_off() -> StoreError {
    StoreError::transient("the conformance suite has cut this instance off")
}

#[async_trait]
impl Store for Probe {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.store()?.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        let (store, sent) = (self.store()?, Instant::now());
        let replies = self.death.run_until_cancelled(store.apply(batch)).await;
        let replies = replies.ok_or_else(cut_off)??;
        batch.iter().zip(&replies).for_each(|(op, reply)| self.note(op, reply, sent));
        Ok(replies)
    }

    fn apply_now(&self, op: &Op) -> Result<Reply, StoreError> {
        let sent = Instant::now();
        let reply = self.store()?.apply_now(op);
        self.note(op, &reply, sent);
        reply
    }

    async fn listen(&self, listener: Listener) {
        let Ok(store) = self.store() else { return };
        let (inner, mut signals) = Listener::new(listener.instance(), listener.lease());
        let inner = inner.with_owner(listener.owner());
        let forward = async {
            while let Some(signal) = signals.recv().await {
                if !self.state.lock().deaf {
                    listener.send(signal);
                }
            }
        };
        self.death.run_until_cancelled(async { tokio::join!(store.listen(inner), forward) }).await;
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.store()?.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.store()?.force_release(name).await
    }

    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        self.store()?.describe(name).await
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        self.store()?.list(prefix, cursor, limit).await
    }
}
