//! Joins the table to the store: one lock around the first, and a [`driver`] that talks to the
//! second from a [`home`] where no handler can hold it up.

mod backstop;
mod driver;
mod exit;
mod home;
mod vigil;

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use self::{backstop::Backstop, driver::Activity, exit::Exit, home::Home};
use super::{
    Error, Options, Settings,
    clock::{Clock, Moment},
    table::{Access, Accesses, Effects, RequestIndex, Table},
    telemetry::Telemetry,
};
use crate::store::{Capabilities, InstanceId, Op, Reply, Store, StoreError};

type Replies = Result<Vec<Result<Reply, StoreError>>, StoreError>;

pub(super) struct Engine {
    pub settings: Settings,
    pub instance: InstanceId,
    pub clock: Clock,
    pub store: Box<dyn Store>,
    pub capabilities: Capabilities,
    pub telemetry: Telemetry,
    /// Cancelled when the table is closed.
    pub closed: CancellationToken,
    state: Mutex<State>,
    work: Notify,
    /// The table has finished, or the driver has stopped.
    stopped: Notify,
    exit: OnceLock<Exit>,
    // Last, so that its runtime outlives the store.
    home: Home,
}

struct State {
    table: Table,
    driver: Activity,
    backstop: Backstop,
}

impl Engine {
    pub fn new(
        settings: Settings,
        instance: InstanceId,
        store: Box<dyn Store>,
    ) -> Result<Arc<Self>, StoreError> {
        let capabilities = store.capabilities();
        let table = Table::new(instance, &settings, &capabilities);
        let (home, clock) = Home::choose(&capabilities)?;
        let state = State { table, driver: Activity::Stopped, backstop: Backstop::default() };
        let engine = Arc::new(Self {
            settings,
            instance,
            clock,
            store,
            capabilities,
            telemetry: Telemetry::new(),
            closed: CancellationToken::new(),
            state: Mutex::new(state),
            work: Notify::new(),
            stopped: Notify::new(),
            exit: OnceLock::new(),
            home,
        });
        if !capabilities.immediate {
            engine.start()?;
            engine.watch_for_exit();
        }
        Ok(engine)
    }

    /// Changes the table, and sets off whatever follows from that. Needs no runtime.
    pub fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        self.change_state(|state| change(&mut state.table))
    }

    /// The store, if it answers without I/O.
    pub fn immediate_store(&self) -> Option<&dyn Store> {
        self.capabilities.immediate.then_some(&*self.store)
    }

    /// Starts a hold with no request, if the store can say at once that the key is free.
    pub fn enter_at_once(
        &self,
        name: &SmolStr,
        resource: &'static str,
        options: &Options,
    ) -> Option<(Access, Moment)> {
        let store = self.immediate_store()?;
        self.change_state(|State { table, driver, .. }| {
            // A request starts it.
            if *driver == Activity::Stopped {
                return None;
            }
            Some((table.enter_at_once(name, resource, options, store)?, table.now()))
        })
    }

    /// Polls the request that `request` starts or names. Also returns that request, and the time.
    pub fn poll_request(
        self: &Arc<Self>,
        request: impl FnOnce(&mut Table) -> RequestIndex,
        waker: &Waker,
    ) -> (RequestIndex, Moment, Poll<Result<Accesses, Error>>) {
        let (polled, is_stopped) = self.change_state(|State { table, driver, .. }| {
            let request = request(table);
            let is_stopped = *driver == Activity::Stopped;
            if is_stopped && let Err(failure) = self.home.runtime() {
                table.fail(request, failure.into());
            }
            self.catch_up(table);
            let outcome = table.collect(request, waker);
            ((request, table.now(), outcome), is_stopped)
        });
        if is_stopped {
            let _ = self.start();
        }
        polled
    }

    /// Starts the driver if it is needed and not running.
    pub fn start(self: &Arc<Self>) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        if state.driver == Activity::Stopped && !state.table.is_finished() {
            let runtime = self.home.runtime()?;
            state.driver = Activity::Awake;
            if self.capabilities.immediate {
                state.backstop.stand_behind(&runtime, self);
            }
            drop(state);
            runtime.spawn(driver::drive(self.clone()));
        }
        Ok(())
    }

    /// Refuses the requests that wait and those to come, except on behalf of running holds.
    pub fn close(&self) {
        self.change(Table::close);
        self.closed.cancel();
    }

    /// Waits until the table is closed and everything in it has been released.
    pub async fn finished(self: &Arc<Self>) {
        loop {
            let stopped = self.stopped.notified();
            if self.start().is_err() || self.state.lock().table.is_finished() {
                return;
            }
            stopped.await;
        }
    }

    /// Makes a call to the store where the driver makes its own, and gives it `limit` to answer.
    pub async fn call_store<T, F>(
        self: &Arc<Self>,
        limit: Duration,
        call: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
        T: Send + 'static,
    {
        self.home.run(answer_within(limit, call(self.clone()))).await
    }

    /// Has the store apply a batch, and makes sure that each operation has its reply.
    pub async fn apply(&self, ops: &[Op]) -> Replies {
        let replies = self.store.apply(ops).await?;
        let is_complete = replies.len() == ops.len();
        is_complete.then_some(replies).ok_or_else(|| StoreError::permanent("replies are missing"))
    }

    fn change_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.table.set_now(self.clock.now());
        let outcome = change(&mut state);
        let State { table, driver, backstop } = &mut *state;
        self.catch_up(table);
        if cfg!(debug_assertions) {
            table.check_invariants();
        }
        let wakes_driver = driver.wake_if_needed(table);
        backstop.wake_if_needed(table);
        let (effects, is_finished) = (table.take_effects(), table.is_finished());
        drop(state);

        if wakes_driver {
            self.work.notify_one();
        }
        if is_finished {
            self.stopped.notify_waiters();
        }
        if let Some(effects) = effects {
            self.carry_out(effects);
        }
        outcome
    }

    /// Brings the table up to date, and with it a store that answers without I/O.
    fn catch_up(&self, table: &mut Table) {
        table.catch_up();
        while self.capabilities.immediate
            && table.outgoing() > 0
            && let Some((op, message)) = table.next_op()
        {
            table.on_reply(&message, self.store.apply_now(&op));
        }
    }

    fn carry_out(&self, effects: Effects) {
        // First, so that whoever is woken finds the log written.
        effects.events.into_iter().for_each(|event| self.telemetry.report(event));
        effects.cut_short.iter().for_each(|validity| validity.announce());
        effects.wakers.into_iter().for_each(Waker::wake);
        for (confirm, failure) in effects.confirmations {
            let _ = failure.map(|failure| confirm.send(failure));
        }
    }
}

/// Turns a store's silence, or its panic, into an error.
async fn answer_within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    match timeout(limit, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(_)) => Err(StoreError::permanent("the store panicked")),
        Err(_) => Err(StoreError::transient(format!("no answer within {limit:?}"))),
    }
}
