//! The conformance suite accepts the memory store, and rejects stores that break the contract.
#![cfg(feature = "conformance")]

use std::{future::ready, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use tower_lock::{
    conformance::Suite,
    store::{
        Action, Capabilities, Inspection, Listener, MemoryStore, Mode, Op, Reply, Signal, Store,
        StoreError, async_trait,
    },
};

/// The memory store behind I/O, with a hook between it and each operation.
#[derive(Clone)]
struct Remote {
    memory: MemoryStore,
    queues: bool,
    listens: bool,
    /// Says that each grant came with the full lease, which none does.
    boasts: bool,
    apply: Apply,
}

type Apply = fn(&MemoryStore, Op) -> Result<Reply, StoreError>;

const ONE_WAY: Duration = Duration::from_millis(2);

impl Remote {
    fn new() -> Self {
        let apply: Apply = |memory, op| memory.apply_now(&op);
        Self { memory: MemoryStore::new(), queues: true, listens: true, boasts: false, apply }
    }

    fn suite(self) -> Suite {
        Suite::new(move || self.clone())
    }
}

#[async_trait]
impl Store for Remote {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.queues = self.queues;
        capabilities
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.memory.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        assert!(self.queues || batch.iter().all(|op| op.action != Action::Queue));
        tokio::time::sleep(ONE_WAY).await;
        let replies = batch.iter().map(|op| (self.apply)(&self.memory, op.clone())).collect();
        tokio::time::sleep(ONE_WAY).await;
        Ok(replies)
    }

    async fn listen(&self, listener: Listener) {
        let (inner, mut signals) = Listener::new(listener.instance(), listener.lease());
        self.memory.listen(inner).await;
        while let Some(signal) = signals.recv().await.filter(|_| self.listens) {
            listener.send(match signal {
                Signal::Granted { claim, grant } if self.boasts => {
                    Signal::Leased { claim, grant, valid_for: listener.lease() }
                }
                signal => signal,
            });
        }
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.memory.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.memory.force_release(name).await
    }
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_conforms() {
    let memory = MemoryStore::new();
    let counted = memory.clone();
    Suite::new(move || memory.clone()).leftovers(move || ready(counted.keys_in_use())).run().await;
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_conforms_behind_io() {
    Remote::new().suite().run().await;
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_conforms_without_its_queues() {
    Remote { queues: false, ..Remote::new() }.suite().run().await;
}

async fn assert_fails(store: Remote, case: &str) {
    let run = AssertUnwindSafe(store.suite().only(case).run()).catch_unwind().await;
    let report = run.err().unwrap_or_else(|| panic!("{case} passed a broken store"));
    let report = report.downcast::<String>().unwrap();
    assert!(report.starts_with("1 cases failed") && report.contains(case), "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_store_that_breaks_the_contract_fails_the_case_for_it() {
    let broken: [(&str, Apply); 9] = [
        ("a_renewal_never_creates_a_claim", |memory, mut op| {
            if op.action == Action::Renew {
                op.action = Action::Try;
            }
            memory.apply_now(&op)
        }),
        ("a_wrong_id_neither_renews_nor_releases", |memory, mut op| {
            op.claim.serial = 0;
            memory.apply_now(&op)
        }),
        ("similar_names_are_distinct", |memory, op| {
            memory.apply_now(&Op::new(op.action, op.name().trim_end(), op.claim, op.mode, op.lease))
        }),
        ("a_claim_lasts_as_long_as_reported", |memory, op| match memory.apply_now(&op)? {
            Reply::Granted { grant, valid_for } => {
                Ok(Reply::Granted { grant, valid_for: valid_for + Duration::from_millis(200) })
            }
            other => Ok(other),
        }),
        ("grants_rise_although_the_key_was_idle", |memory, op| match memory.apply_now(&op)? {
            Reply::Granted { valid_for, .. } => Ok(Reply::Granted { grant: 1, valid_for }),
            other => Ok(other),
        }),
        ("a_repeated_claim_keeps_its_place", |memory, op| {
            if op.action == Action::Queue {
                memory.apply_now(&withdrawal(&op))?;
            }
            memory.apply_now(&op)
        }),
        ("no_operation_shortens_a_lease", |memory, mut op| {
            if op.action == Action::Renew {
                memory.apply_now(&withdrawal(&op))?;
                op.action = Action::Try;
            }
            memory.apply_now(&op)
        }),
        ("contending_holds_never_overlap", |memory, mut op| {
            op.mode = Mode::Shared;
            memory.apply_now(&op)
        }),
        ("a_semaphore_fills_but_never_overflows", |memory, mut op| {
            op.mode = Mode::Permits(4);
            memory.apply_now(&op)
        }),
    ];
    for (case, apply) in broken {
        assert_fails(Remote { apply, ..Remote::new() }, case).await;
    }
    assert_fails(Remote { listens: false, ..Remote::new() }, "a_promised_wake_up").await;
    assert_fails(Remote { boasts: true, ..Remote::new() }, "only_as_its_signal_says").await;
}

fn withdrawal(op: &Op) -> Op {
    Op::new(Action::Withdraw, op.name(), op.claim, op.mode, op.lease)
}
