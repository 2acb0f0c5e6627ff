//! Work that is handed to the locker, by `run` or through a layer, for callers that may hang up.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tower::{ServiceBuilder, ServiceExt};
use tower_lock::{Error, Hold, LockByLayer};

use crate::{Client, Phase, referee::Referee};

/// Work that has started. Only a loss may end it early, and nothing may run after one.
pub struct Job {
    hold: Hold,
    phase: Phase,
    is_finished: bool,
    /// So that the simulation waits for work that has no caller.
    _running: Arc<()>,
}

#[derive(Default)]
struct Progress {
    has_started: AtomicBool,
    has_finished: AtomicBool,
}

impl Job {
    pub async fn run(referee: Referee, hold: Hold, phase: Phase) {
        let mut job = Self { hold, phase, is_finished: false, _running: referee.start_job() };
        let mut done = pin!(sleep(phase.hold_time()));
        poll_fn(|cx| {
            assert!(job.hold.is_held(), "work was polled without its lock: {:?}", job.hold);
            done.as_mut().poll(cx)
        })
        .await;
        job.is_finished = true;
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let is_excused = self.phase == Phase::Storm && !self.hold.is_held();
        assert!(self.is_finished || is_excused || thread::panicking(), "work was cut short");
    }
}

impl Client {
    pub async fn run_work(&self, phase: Phase) {
        let (terms, progress) = (self.terms(), Arc::new(Progress::default()));
        let acquire = self.locker.lock_all(terms.keys).options(terms.options).wait(phase.wait());
        let (referee, reported) = (self.referee.clone(), progress.clone());
        let work = move |hold: Hold| async move {
            assert!(!reported.has_started.swap(true, Relaxed), "work was started twice");
            referee.enter(&hold);
            Job::run(referee, hold, phase).await;
            reported.has_finished.store(true, Relaxed);
        };
        let call = async {
            if fastrand::bool() {
                return acquire.run(work).await;
            }
            let layer = LockByLayer::new(move |(): &()| acquire.clone());
            let service = ServiceBuilder::new().layer(layer).service_fn(move |()| {
                let work = work.clone();
                async move {
                    work(Hold::current().expect("the layer gives its hold")).await;
                    Ok(())
                }
            });
            service.oneshot(()).await
        };
        match timeout(patience(), Box::pin(call)).await {
            Ok(Ok(())) => assert!(progress.has_finished.load(Relaxed), "unfinished work succeeded"),
            Ok(Err(error)) => {
                phase.excuse(&error);
                let is_unknown = matches!(error, Error::Lost);
                assert!(is_unknown || !progress.has_started.load(Relaxed), "refused work ran");
            }
            Err(_hung_up) => {}
        }
    }
}

/// How long a caller stays: often about as long as it takes to start the work.
pub fn patience() -> Duration {
    if fastrand::u8(..3) == 0 { crate::millis(0..20) } else { Duration::MAX }
}
