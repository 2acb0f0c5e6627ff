//! Batches: each item runs once or never, its caller is told the truth, and gets its own result.

use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use tower_lock::{Batch, BatchError, Batched, Hold, Locker, Mode};

use crate::{
    Client, Phase,
    referee::Referee,
    work::{Job, patience},
};

/// An item's result is the item itself. A batch that fails gives its fence.
pub type Batches = Batched<u8, Arc<Item>, Arc<Item>, i64>;

pub struct Item {
    phase: Phase,
    /// The fence of the batch that it ran in.
    ran_under: OnceLock<i64>,
    /// When its caller hung up, or was told that it had not run.
    given_up_at: OnceLock<Instant>,
}

pub fn batches(locker: &Locker, referee: &Referee) -> Batches {
    let referee = referee.clone();
    let function = move |hold: Hold, id: u8, items: Batch<Arc<Item>>| async move {
        assert_eq!(hold.key().as_str(), format!("key:{id}"));
        assert_eq!(hold.mode(), Mode::Exclusive);
        referee.enter(&hold);
        let fence = hold.fence();
        for item in &items {
            assert!(item.ran_under.set(fence).is_ok(), "an item ran twice");
            let is_late = item.given_up_at.get().is_some_and(|&then| then < Instant::now());
            assert!(!is_late, "an item ran after it was given up");
        }
        Job::run(referee, hold, items[0].phase).await;
        if fastrand::u8(..8) == 0 { Err(fence) } else { Ok(items) }
    };
    locker.batched("key", function).max_items(fastrand::choice([1, 2, 1000]).unwrap())
}

impl Client {
    pub async fn submit_items(&self, phase: Phase) {
        let id = fastrand::u8(..self.keys);
        join_all((0..fastrand::u8(1..=4)).map(|_| self.submit(id, phase))).await;
    }

    async fn submit(&self, id: u8, phase: Phase) {
        let item =
            Arc::new(Item { phase, ran_under: OnceLock::new(), given_up_at: OnceLock::new() });
        let batches = self.batches.clone().wait(phase.wait());
        let outcome = timeout(patience(), batches.submit(id, item.clone())).await;
        let ran_under = item.ran_under.get();
        match outcome {
            Ok(Ok(result)) => assert!(Arc::ptr_eq(&result, &item), "an item got another's result"),
            Ok(Err(BatchError::Failed(fence))) => assert_eq!(ran_under, Some(&*fence)),
            Ok(Err(BatchError::NotRun(error))) => {
                phase.excuse(&error);
                assert_eq!(ran_under, None, "an item that ran was reported as not run");
            }
            Ok(Err(BatchError::Lost)) if phase == Phase::Storm => {}
            Ok(Err(error)) => panic!("unexpected: {error:?}"),
            Err(_hung_up) => {}
        }
        item.given_up_at.set(Instant::now()).unwrap();
    }
}
