//! One instance's use of a store, operation by operation, and lockers with time to spare.

use std::{cell::RefCell, io, time::Duration};

use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::{JoinHandle, JoinSet},
    time::timeout,
};
use tower_lock::{
    Guard, Locker, Settings,
    store::{
        Action, ClaimId, InstanceId, Listener, Mode, Op, RedisStore, Reply, Signal, Store,
        StoreError,
    },
};

pub use crate::support::op::with;
use crate::support::process::{PATIENCE, eventually};

/// A lease that no test waits out.
pub const LONG: Duration = Duration::from_mins(2);

pub struct Client {
    pub store: RedisStore,
    pub instance: InstanceId,
    pub lease: Duration,
}

impl Client {
    pub fn new(url: &str) -> Self {
        Self::on(RedisStore::from_url(url).unwrap())
    }

    pub fn on(store: RedisStore) -> Self {
        Self { store, instance: InstanceId(fastrand::u64(..)), lease: LONG }
    }

    /// The operation that places a new exclusive claim.
    pub fn claim(&self, name: &str) -> Op {
        let claim = ClaimId { instance: self.instance, serial: fastrand::u64(..) };
        Op::new(Action::Queue, name, claim, Mode::Exclusive, self.lease)
    }

    pub async fn send(&self, action: Action, op: &Op) -> Result<Reply, StoreError> {
        self.store.apply(&[with(action, op)]).await?.remove(0)
    }

    /// Takes a key as soon as the store allows. Returns the claim and its grant number.
    pub async fn take(&self, name: &str) -> (Op, u64) {
        let (op, mut number) = (self.claim(name), 0);
        eventually("the key is granted", async || {
            if let Ok(Reply::Granted { grant, .. }) = self.send(Action::Try, &op).await {
                number = grant;
            }
            number > 0
        })
        .await;
        (op, number)
    }

    /// Queues on a held key, once a wake-up is promised.
    pub async fn wait_for(&self, name: &str) -> Op {
        let op = self.claim(name);
        eventually("a wake-up is promised", async || {
            let reply = self.send(Action::Queue, &op).await;
            matches!(reply, Ok(Reply::Waiting { will_wake: true, .. }))
        })
        .await;
        op
    }

    pub fn listen(&self) -> Signals {
        let (listener, receiver) = Listener::new(self.instance, self.lease);
        let store = self.store.clone();
        let mut task = JoinSet::new();
        task.spawn(async move { store.listen(listener).await });
        Signals { receiver, _task: task }
    }

    /// Has a waiter of this client follow a holder, and returns the signal that tells it so.
    pub async fn wake_up(&self, signals: &mut Signals, name: &str) -> Signal {
        let mut woken = None;
        eventually("a waiter is woken", async || {
            let (holder, _) = self.take(name).await;
            let waiter = self.wait_for(name).await;
            self.send(Action::Withdraw, &holder).await.unwrap();
            // On a stalled machine the waiter's short lease may have run out first.
            woken = timeout(Duration::from_secs(3), signals.about_a_claim()).await.ok();
            self.send(Action::Withdraw, &waiter).await.unwrap();
            woken.is_some()
        })
        .await;
        woken.unwrap()
    }
}

pub struct Signals {
    pub receiver: UnboundedReceiver<Signal>,
    _task: JoinSet<()>,
}

impl Signals {
    pub fn drain(&mut self) -> Vec<Signal> {
        std::iter::from_fn(|| self.receiver.try_recv().ok()).collect()
    }

    pub async fn next(&mut self) -> Signal {
        timeout(PATIENCE, self.receiver.recv()).await.expect("a signal comes").unwrap()
    }

    pub async fn about_a_claim(&mut self) -> Signal {
        loop {
            match self.next().await {
                Signal::CheckAll => {}
                signal => return signal,
            }
        }
    }
}

pub fn is_granted(reply: &Result<Reply, StoreError>) -> bool {
    matches!(reply, Ok(Reply::Granted { .. }))
}

#[track_caller]
pub fn assert_names(error: impl std::fmt::Display, cause: &str) {
    assert!(error.to_string().contains(cause), "`{error}` does not name `{cause}`");
}

/// A locker whose leases outlast a failover on a slow machine.
pub fn patient_locker(url: &str) -> Locker {
    Settings::new().lease(Duration::from_secs(30)).wait(PATIENCE).connect_lazy(url).unwrap()
}

/// Starts to wait for a held key, and returns once the store shows the claim.
pub async fn waiter(locker: &Locker, key: &'static str) -> JoinHandle<Guard> {
    let locking = locker.lock(key).into_future();
    let task = tokio::spawn(async { locking.await.unwrap() });
    let waits = async || locker.inspect(key).await.is_ok_and(|key| key.waiting == 1);
    eventually("the claim waits", waits).await;
    task
}

/// Checks that a hold has lasted, and that its release lets the waiter in under a higher fence.
pub async fn hands_over(holder: Guard, waiter: JoinHandle<Guard>) {
    assert!(holder.is_held(), "the hold was lost");
    assert!(!waiter.is_finished(), "the waiter entered a held key");
    let fence = holder.fence();
    holder.release().await.unwrap();
    assert!(waiter.await.unwrap().fence() > fence);
}

thread_local! {
    static LOGGED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// What is logged on this thread. A subscriber for one thread alone would miss events that another
/// thread has been first to find unwanted.
pub struct Log;

impl Log {
    pub fn capture() -> Self {
        let _ = tracing_subscriber::fmt().with_writer(|| Self).try_init();
        LOGGED.take();
        Self
    }

    pub fn count(&self, words: &str) -> usize {
        LOGGED.with_borrow(|text| String::from_utf8_lossy(text).matches(words).count())
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOGGED.with_borrow_mut(|text| text.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
