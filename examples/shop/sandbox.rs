//! The same sale three times on throw-away shops: with no lock, locked and batched.
//!
//! The crowd is made here because a browser opens only six connections to a host. Each sale gets
//! new books and keys of its own, so the unlocked one cannot reach the real shop's products.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use serde::Serialize;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};
use tower_lock::{Locker, Settings, store::MemoryStore};

use crate::books::Books;
use crate::rush::{self, Instance, Plan, Report};
use crate::shop::{self, Locking, Shop};

const INSTANCES: [&str; 3] = ["A", "B", "C"];

pub struct Sandbox {
    store: String,
    settings: Settings,
}

#[derive(Serialize)]
pub struct Comparison {
    pub unlocked: Report,
    pub locked: Report,
    pub batched: Report,
}

impl Sandbox {
    pub fn new(store: String, settings: Settings) -> Self {
        Self { store, settings }
    }

    /// The store's kind alone: the rest of its URL may hold a password.
    pub fn scheme(&self) -> String {
        self.store.trim().split(':').next().unwrap_or_default().to_ascii_lowercase()
    }

    pub async fn compare(&self, plan: Plan, work: Duration) -> Result<Comparison, BoxError> {
        let lockers = self.lockers().await?;
        let unlocked = sale(&lockers, plan, work, Locking::Unlocked).await;
        let locked = sale(&lockers, plan, work, Locking::Locked).await;
        let batched = sale(&lockers, plan, work, Locking::Batched).await;
        join_all(lockers.iter().map(Locker::shutdown)).await;
        Ok(Comparison { unlocked: unlocked?, locked: locked?, batched: batched? })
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

async fn sale(
    lockers: &[Locker],
    plan: Plan,
    work: Duration,
    locking: Locking,
) -> Result<Report, BoxError> {
    let books = Arc::new(Books::open(None).await?);
    let open = |(name, locker): (&str, &Locker)| {
        let shop = Arc::new(Shop { books: books.clone(), name: name.into(), work, locking });
        let routes = shop::routes(shop, locker).into_service();
        let service = BoxCloneSyncService::new(routes.map_err(BoxError::from));
        Instance { name: name.into(), origin: String::new(), service }
    };
    let instances: Vec<_> = INSTANCES.into_iter().zip(lockers).map(open).collect();
    rush::run(&instances, plan, |_| {}).await
}
