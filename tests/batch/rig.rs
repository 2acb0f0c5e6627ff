//! A function that takes 100 ms, answers each item with ten times itself, and keeps a record.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::sleep};
use tower_lock::{Batch, BatchError, Batched, Hold, Locker};

use crate::world::ms;

pub const KEY: (&str, u64) = ("product", 7);
/// Items that make their batch go wrong.
pub const FAILS: u32 = 900;
pub const PANICS: u32 = 901;

pub type Answer = Result<u32, BatchError<&'static str>>;

#[derive(Clone)]
pub struct Rig {
    pub batched: Batched<u64, u32, u32, &'static str>,
    record: Arc<Mutex<Record>>,
}

#[derive(Default)]
struct Record {
    started: Vec<Vec<u32>>,
    fences: Vec<i64>,
    finished: usize,
}

impl Rig {
    pub fn new(locker: &Locker) -> Self {
        let record = Arc::<Mutex<Record>>::default();
        let shared = record.clone();
        let batched = locker.batched(KEY.0, async move |hold: Hold, id: u64, items: Batch<u32>| {
            assert_eq!(hold.key().as_str(), format!("product:{id}"));
            shared.lock().started.push(items.to_vec());
            shared.lock().fences.push(hold.fence());
            sleep(ms(100)).await;
            shared.lock().finished += 1;
            assert!(!items.contains(&PANICS), "as the test asked");
            items.try_map(|item| if item == FAILS { Err("no database") } else { Ok(item * 10) })
        });
        Self { batched, record }
    }

    /// Submits each item from a task of its own, 1 ms apart.
    pub async fn submit<const N: usize>(&self, items: [u32; N]) -> [JoinHandle<Answer>; N] {
        let mut callers = Vec::new();
        for item in items {
            let batched = self.batched.clone();
            callers.push(tokio::spawn(async move { batched.submit(KEY.1, item).await }));
            sleep(ms(1)).await;
        }
        callers.try_into().unwrap()
    }

    pub fn started(&self) -> Vec<Vec<u32>> {
        self.record.lock().started.clone()
    }

    pub fn fences(&self) -> Vec<i64> {
        self.record.lock().fences.clone()
    }

    pub fn finished(&self) -> usize {
        self.record.lock().finished
    }
}

pub async fn answers(callers: impl IntoIterator<Item = JoinHandle<Answer>>) -> Vec<Answer> {
    futures_util::future::try_join_all(callers).await.unwrap()
}

pub async fn results(callers: impl IntoIterator<Item = JoinHandle<Answer>>) -> Vec<u32> {
    answers(callers).await.into_iter().map(Result::unwrap).collect()
}
