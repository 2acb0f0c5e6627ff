//! Puts off the end of a program until its last releases have reached the store.

use std::{
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use tokio::runtime::{self, Handle};

use super::Engine;

const LONGEST_DELAY: Duration = Duration::from_secs(1);

/// The end of the runtime in which the locker was made, as when `main` returns.
pub(super) struct Exit {
    runtime: runtime::Id,
    give_up_at: Instant,
}

/// Dropped with its runtime, since a locker in a static never is.
struct ExitWatch(Weak<Engine>, runtime::Id);

impl Engine {
    /// Blocks until the releases that are on their way have been answered.
    pub fn finish_releases(&self) {
        self.finish_releases_by(self.exit_deadline());
    }

    /// A runtime that ends drops its tasks, and their guards, in no particular order.
    pub fn finish_releases_if_exiting(&self) {
        if let Some(exit) = self.exit.get()
            && Handle::try_current().is_ok_and(|runtime| runtime.id() == exit.runtime)
        {
            self.finish_releases_by(exit.give_up_at);
        }
    }

    pub(super) fn watch_for_exit(self: &Arc<Self>) {
        if let (true, Ok(runtime)) = (self.home.is_elsewhere(), Handle::try_current()) {
            let mut watch = ExitWatch(Arc::downgrade(self), runtime.id());
            let closed = self.closed.clone();
            runtime.spawn(async move {
                closed.cancelled().await;
                watch.cancel();
            });
        }
    }

    fn exit_deadline(&self) -> Instant {
        Instant::now() + self.settings.store_timeout.min(LONGEST_DELAY)
    }

    fn finish_releases_by(&self, give_up_at: Instant) {
        while self.home.is_elsewhere()
            && self.state.lock().table.is_releasing()
            && Instant::now() < give_up_at
        {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

impl ExitWatch {
    fn cancel(&mut self) {
        self.0 = Weak::new();
    }
}

impl Drop for ExitWatch {
    fn drop(&mut self) {
        if let Some(engine) = self.0.upgrade() {
            let give_up_at = engine.exit_deadline();
            let _ = engine.exit.set(Exit { runtime: self.1, give_up_at });
            engine.finish_releases_by(give_up_at);
        }
    }
}
