//! The page's rush: the same sale twice, with the lock and without, on throw-away shops.
//!
//! The crowd is made here because a browser opens only six connections to a host. Each sale gets
//! new books and keys of its own, so the unlocked one cannot reach the real shop's products.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};
use tower_lock::{Locker, Settings, store::MemoryStore};

use crate::rush::{self, Instance, Plan, Report};
use crate::{books::Books, problem::Problem, shop, shop::Shop};

const INSTANCES: [&str; 3] = ["A", "B", "C"];

pub struct Sandbox {
    store: String,
    settings: Settings,
    one_at_a_time: Semaphore,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Crowd {
    buyers: u16,
    stock: u16,
    work_ms: u16,
}

#[derive(Serialize)]
pub struct Comparison {
    locked: Report,
    unlocked: Report,
}

impl Sandbox {
    pub fn new(store: String, settings: Settings) -> Self {
        Self { store, settings, one_at_a_time: Semaphore::new(1) }
    }

    /// The store's kind alone: the rest of its URL may hold a password.
    pub fn scheme(&self) -> String {
        self.store.trim().split(':').next().unwrap_or_default().to_ascii_lowercase()
    }

    pub async fn compare(&self, crowd: Crowd) -> Result<Comparison, Problem> {
        within("buyers", crowd.buyers, 1..=1000)?;
        within("stock", crowd.stock, 1..=1000)?;
        within("work_ms", crowd.work_ms, 0..=50)?;
        let _running = self.one_at_a_time.try_acquire().map_err(|_| Problem::RushRunning)?;
        self.run_both(crowd).await.map_err(|error| Problem::Unavailable(error.to_string()))
    }

    async fn run_both(&self, crowd: Crowd) -> Result<Comparison, BoxError> {
        let lockers = self.lockers().await?;
        let locked = sale(&lockers, crowd, true).await;
        let unlocked = sale(&lockers, crowd, false).await;
        join_all(lockers.iter().map(Locker::shutdown)).await;
        Ok(Comparison { locked: locked?, unlocked: unlocked? })
    }

    /// One locker for each instance. They have only the store in common, as processes would.
    async fn lockers(&self) -> Result<Vec<Locker>, tower_lock::Error> {
        let prefix = format!("lock:sandbox-{:x}:", fastrand::u64(..));
        let settings = INSTANCES.map(|_| self.settings.clone().prefix(prefix.as_str()));
        if self.scheme() == "memory" {
            let store = MemoryStore::new();
            settings.into_iter().map(|settings| settings.build(store.clone())).collect()
        } else {
            try_join_all(settings.map(|settings| settings.connect(&self.store))).await
        }
    }
}

async fn sale(lockers: &[Locker], crowd: Crowd, locked: bool) -> Result<Report, BoxError> {
    let books = Arc::new(Books::open(None).await?);
    let work = Duration::from_millis(crowd.work_ms.into());
    let open = |(name, locker): (&str, &Locker)| {
        let shop = Arc::new(Shop { books: books.clone(), name: name.into(), work, locked });
        let routes = shop::routes(shop, locker).into_service();
        let service = BoxCloneSyncService::new(routes.map_err(BoxError::from));
        Instance { name: name.into(), origin: String::new(), service }
    };
    let instances: Vec<_> = INSTANCES.into_iter().zip(lockers).map(open).collect();
    let Crowd { buyers, stock, .. } = crowd;
    let plan = Plan { product: 1, stock: stock.into(), buyers: buyers.into(), concurrency: buyers };
    rush::run(&instances, plan, |_| {}).await
}

fn within(field: &str, value: u16, range: RangeInclusive<u16>) -> Result<(), Problem> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Problem::Invalid(format!("`{field}` must be from {} to {}", range.start(), range.end())))
}
