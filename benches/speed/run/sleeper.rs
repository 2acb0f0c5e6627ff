//! Sleeps that are finer than tokio's millisecond, and take no core.

use std::{
    fs,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

/// Stops Linux from adding up to 50 µs to each sleep of this thread and of those that it starts.
pub fn sharpen_timers() {
    fs::write("/proc/self/timerslack_ns", "1000").expect("the benchmarks run on Linux");
}

pub fn sleep_until(deadline: Instant) {
    thread::sleep(deadline.saturating_duration_since(Instant::now()));
}

/// A thread that ends sleeps in the order in which they began, so they must be equally long.
pub struct Sleeper(mpsc::Sender<(Instant, oneshot::Sender<()>)>);

impl Sleeper {
    pub fn start() -> Self {
        let (sender, sleeps) = mpsc::channel::<(Instant, oneshot::Sender<()>)>();
        thread::spawn(move || {
            for (deadline, wake) in sleeps {
                sleep_until(deadline);
                let _ = wake.send(());
            }
        });
        Self(sender)
    }

    pub async fn sleep(&self, length: Duration) {
        let (wake, woken) = oneshot::channel();
        self.0.send((Instant::now() + length, wake)).expect("the sleeper runs");
        woken.await.expect("the sleeper runs");
    }
}
