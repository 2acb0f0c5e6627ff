//! The clients of a run. They stop when they are dropped.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, task::AbortHandle};
use tower::{Service, ServiceExt};

use super::{
    contender::Endpoint,
    fleet::Fleet,
    load::{Arrivals, Load, Orders},
    sleeper::sleep_until,
    tally::{Figures, Tally},
};

/// Beyond this clients share tallies, whose histograms would otherwise outweigh what is measured.
const MOST_TALLIES: usize = 256;

pub struct Clients {
    shared: Arc<Shared>,
    tasks: Vec<AbortHandle>,
    pacer: Option<JoinHandle<()>>,
}

struct Shared {
    tallies: Vec<Mutex<Tally>>,
    window: OnceLock<Range<Instant>>,
    stopped: AtomicBool,
}

impl Clients {
    pub fn start(runtime: &Handle, fleet: &Fleet, load: &Load) -> Self {
        let tallies = (0..load.clients.min(MOST_TALLIES)).map(|_| Mutex::default()).collect();
        let shared = Arc::new(Shared { tallies, window: OnceLock::new(), stopped: false.into() });
        let mut clients = Self { shared: shared.clone(), tasks: Vec::new(), pacer: None };
        let (load, orders) = (*load, Orders::new(load, fleet.first_id));
        if let Arrivals::PerSecond(rate) = load.arrivals {
            let (runtime, endpoints) = (runtime.clone(), fleet.endpoints.clone());
            let pace = move || shared.arrive(rate, &runtime, &endpoints, load, orders);
            clients.pacer = Some(thread::spawn(pace));
        } else {
            for (client, endpoint) in (0..load.clients).zip(fleet.endpoints.iter().cycle()) {
                let orders = orders.of_client(client);
                let asking = shared.clone().ask_in_turn(client, endpoint.clone(), load, orders);
                clients.tasks.push(runtime.spawn(asking).abort_handle());
            }
        }
        clients
    }

    /// Waits for a tenth of a run, and for up to half of one until there have been `answers`.
    pub fn warm_up(&self, answers: usize, run: Duration) {
        for _ in 0..5 {
            thread::sleep(run / 10);
            if self.shared.tallies.iter().map(|it| it.lock().answers).sum::<usize>() >= answers {
                return;
            }
        }
    }

    /// Counts from now, for so long. The clients stop at the window's end.
    pub fn open_window(&self, length: Duration) {
        let now = Instant::now();
        self.shared.window.set(now..now + length).expect("a run has one window");
    }

    /// Waits for the window's end.
    pub fn figures(&self) -> Figures {
        let window = self.shared.window.get().expect("the window was opened");
        sleep_until(window.end);
        let mut total = Tally::default();
        self.shared.tallies.iter().for_each(|tally| total.absorb(&tally.lock(), window));
        total.figures(window)
    }

    pub fn measure(&self, length: Duration) -> Figures {
        self.open_window(length);
        self.figures()
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Relaxed);
        self.tasks.iter().for_each(AbortHandle::abort);
        let _ = self.pacer.take().map(JoinHandle::join);
    }
}

impl Shared {
    async fn ask_in_turn(
        self: Arc<Self>,
        client: usize,
        mut endpoint: Endpoint,
        load: Load,
        mut orders: Orders,
    ) {
        let tally = &self.tallies[client % self.tallies.len()];
        let mut now = Instant::now();
        let mut ticket = tally.lock().begin(now);
        while !self.is_over(now) {
            let Ok(ready) = endpoint.ready().await;
            let Ok(status) = ready.call(load.shape.request(&orders.draw())).await;
            now = Instant::now();
            let mut tally = tally.lock();
            tally.finish(ticket, status, now, self.window.get());
            ticket = tally.begin(now);
        }
    }

    /// Times each request from when it was due, however late this thread or the runtime is.
    fn arrive(
        self: Arc<Self>,
        rate: f64,
        runtime: &Handle,
        endpoints: &[Endpoint],
        load: Load,
        mut orders: Orders,
    ) {
        let start = Instant::now();
        for (count, endpoint) in endpoints.iter().cycle().enumerate() {
            let due = start + Duration::from_secs_f64(count as f64 / rate);
            sleep_until(due);
            if self.is_over(due) {
                return;
            }
            let (shared, tally) = (self.clone(), count % self.tallies.len());
            let ticket = shared.tallies[tally].lock().begin(due);
            let answer = endpoint.clone().oneshot(load.shape.request(&orders.draw()));
            runtime.spawn(async move {
                let Ok(status) = answer.await;
                let now = Instant::now();
                shared.tallies[tally].lock().finish(ticket, status, now, shared.window.get());
            });
        }
    }

    fn is_over(&self, now: Instant) -> bool {
        self.stopped.load(Relaxed) || self.window.get().is_some_and(|window| now >= window.end)
    }
}
