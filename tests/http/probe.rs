//! Ways to watch work, and to hold it up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

/// Counts what became of the handlers that [`Probe::work`] ran.
#[derive(Clone, Default)]
pub struct Probe(Arc<Counts>);

#[derive(Default)]
struct Counts {
    started: AtomicUsize,
    finished: AtomicUsize,
    inside: AtomicUsize,
    most_inside: AtomicUsize,
}

impl Probe {
    pub async fn work(self, work: impl Future) -> &'static str {
        self.0.started.fetch_add(1, SeqCst);
        self.0.most_inside.fetch_max(self.0.inside.fetch_add(1, SeqCst) + 1, SeqCst);
        let _leave = OnDrop(|| _ = self.0.inside.fetch_sub(1, SeqCst));
        work.await;
        self.0.finished.fetch_add(1, SeqCst);
        "done"
    }

    pub fn started(&self) -> usize {
        self.0.started.load(SeqCst)
    }

    pub fn finished(&self) -> usize {
        self.0.finished.load(SeqCst)
    }

    pub fn inside(&self) -> usize {
        self.0.inside.load(SeqCst)
    }

    pub fn most_inside(&self) -> usize {
        self.0.most_inside.load(SeqCst)
    }
}

pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Moves the paused clock while no other task runs, as a blocked thread would.
pub fn block_for(time: Duration) {
    futures_util::FutureExt::now_or_never(tokio::time::advance(time));
}
