//! Joins the table to the store: one lock around the first, one task that talks to the second.
//!
//! The task renews leases, so it runs apart from every handler. It sends whatever is pending as one
//! batch, without a timer, and keeps several batches in flight.

use std::{
    pin::pin,
    sync::Arc,
    task::{Poll, Waker},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use super::{
    Error, Settings,
    clock::{Clock, FOREVER, Moment},
    table::{Admissions, Receipt, Table},
    telemetry::Telemetry,
};
use crate::store::{Capabilities, InstanceId, Listener, Op, Reply, Store, StoreError};

pub(super) struct Engine {
    pub settings: Settings,
    pub instance: InstanceId,
    pub clock: Clock,
    pub store: Box<dyn Store>,
    pub capabilities: Capabilities,
    pub telemetry: Telemetry,
    state: Mutex<State>,
    work: Notify,
    stopped: Notify,
}

struct State {
    table: Table,
    driver: Driver,
}

#[derive(Clone, Copy, PartialEq)]
enum Driver {
    /// Not started, finished, or dropped with its runtime. The next request starts it.
    Stopped,
    /// Will look at the table again unasked.
    Awake,
    Asleep {
        until: Moment,
        /// Whether another batch may be sent before one is answered.
        has_room: bool,
    },
}

type Batch = (Vec<Op>, Vec<Receipt>);
type Replies = Result<Vec<Result<Reply, StoreError>>, StoreError>;

impl Engine {
    pub fn new(settings: Settings, instance: InstanceId, store: Box<dyn Store>) -> Self {
        let capabilities = store.capabilities();
        let table = Table::new(instance, &settings, &capabilities);
        Self {
            settings,
            instance,
            clock: Clock::start(),
            store,
            capabilities,
            telemetry: Telemetry::new(),
            state: Mutex::new(State { table, driver: Driver::Stopped }),
            work: Notify::new(),
            stopped: Notify::new(),
        }
    }

    /// Changes the table, and sets off whatever follows from that. Needs no runtime.
    pub fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        self.change_state(|state| change(&mut state.table))
    }

    /// Polls the request that `ticket` starts or names. Also returns that ticket, and the time.
    pub fn poll_ticket(
        self: &Arc<Self>,
        ticket: impl FnOnce(&mut Table) -> usize,
        waker: &Waker,
    ) -> (usize, Moment, Poll<Result<Admissions, Error>>) {
        let (polled, stopped) = self.change_state(|State { table, driver }| {
            let ticket = ticket(table);
            let stopped = *driver == Driver::Stopped;
            if stopped && let Err(failure) = runtime() {
                table.fail(ticket, failure.into());
            }
            self.settle(table);
            let outcome = table.collect(ticket, waker);
            ((ticket, table.now(), outcome), stopped)
        });
        if stopped {
            let _ = self.start();
        }
        polled
    }

    /// Starts the driver if it is needed and not running.
    pub fn start(self: &Arc<Self>) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        if state.driver == Driver::Stopped && !state.table.is_finished() {
            let runtime = runtime()?;
            state.driver = Driver::Awake;
            drop(state);
            runtime.spawn(Running(self.clone()).drive());
        }
        Ok(())
    }

    /// Waits until the table is closed and everything in it has been released.
    pub async fn finished(self: &Arc<Self>) {
        loop {
            let stopped = self.stopped.notified();
            if self.start().is_err() || self.state.lock().driver == Driver::Stopped {
                return;
            }
            stopped.await;
        }
    }

    /// Gives a call to the store its time limit.
    pub async fn within_limit<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let limit = self.settings.store_timeout;
        let silent = |_| Err(StoreError::transient(format!("no answer within {limit:?}")));
        timeout(limit, call).await.unwrap_or_else(silent)
    }

    fn change_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.table.set_now(self.clock.now());
        let outcome = change(&mut state);
        self.settle(&mut state.table);
        let State { table, driver } = &mut *state;
        let wake_driver = matches!(*driver, Driver::Asleep { until, has_room }
            if has_room && table.has_outgoing()
                || table.is_finished()
                || table.next_timer().is_some_and(|at| at < until));
        if wake_driver {
            *driver = Driver::Awake;
        }
        let effects = table.take_effects();
        drop(state);

        if wake_driver {
            self.work.notify_one();
        }
        if let Some(effects) = effects {
            effects.cut_short.iter().for_each(|validity| validity.announce());
            effects.wakers.into_iter().for_each(Waker::wake);
            for (confirm, failure) in effects.confirmations {
                let _ = failure.map(|failure| confirm.send(failure));
            }
            effects.events.into_iter().for_each(|event| self.telemetry.report(event));
        }
        outcome
    }

    fn settle(&self, table: &mut Table) {
        table.settle();
        while self.capabilities.immediate
            && let Some((op, receipt)) = table.next_op()
        {
            table.on_reply(receipt, self.store.apply_now(&op));
        }
    }

    /// Fires the timers, and takes up to `room` batches. Returns when to look again.
    fn plan(&self, room: usize, batches: &mut Vec<Batch>) -> Option<Instant> {
        self.change_state(|State { table, driver }| {
            table.fire_timers();
            self.settle(table);
            while batches.len() < room && table.has_outgoing() {
                let ops = std::iter::from_fn(|| table.next_op());
                let batch: Batch = ops.take(self.capabilities.max_batch.max(1)).unzip();
                batches.extend((!batch.0.is_empty()).then_some(batch));
            }
            table.shrink();
            let until = table.next_timer().unwrap_or(table.now() + FOREVER);
            *driver = Driver::Asleep { until, has_room: batches.len() < room };
            (!table.is_finished()).then(|| self.clock.instant(until))
        })
    }

    async fn exchange(&self, (ops, receipts): Batch) -> (Vec<Receipt>, Replies) {
        let sent_at = Instant::now();
        let replies = self.within_limit(self.store.apply(&ops)).await.and_then(|replies| {
            let complete = replies.len() == ops.len();
            complete.then_some(replies).ok_or_else(|| StoreError::permanent("replies are missing"))
        });
        self.telemetry.store_answered(sent_at);
        (receipts, replies)
    }

    fn deliver(&self, receipts: Vec<Receipt>, replies: Replies) {
        self.change_state(|State { table, driver }| {
            *driver = Driver::Awake;
            match replies {
                Ok(replies) => std::iter::zip(receipts, replies)
                    .for_each(|(receipt, reply)| table.on_reply(receipt, reply)),
                Err(failure) => (receipts.into_iter())
                    .for_each(|receipt| table.on_reply(receipt, Err(failure.clone()))),
            }
        });
    }
}

fn runtime() -> Result<Handle, StoreError> {
    Handle::try_current().map_err(|_| StoreError::permanent("locks need a Tokio runtime"))
}

/// The driver. Dropping it, even unpolled, leaves the engine ready to start another.
struct Running(Arc<Engine>);

impl Running {
    async fn drive(self) {
        let engine = &self.0;
        let lease = engine.settings.options.lease.length();
        let (listener, mut signals) = Listener::new(engine.instance, lease);
        // A set, because that aborts its task when dropped.
        let (mut listening, listeners_engine) = (JoinSet::new(), engine.clone());
        listening.spawn(async move { listeners_engine.store.listen(listener).await });

        let mut in_flight = FuturesUnordered::new();
        let (mut batches, mut news) = (Vec::new(), Vec::new());
        let mut timer = pin!(sleep_until(Instant::now()));
        let max_in_flight = engine.capabilities.max_in_flight.max(1);
        while let Some(until) = engine.plan(max_in_flight - in_flight.len(), &mut batches) {
            in_flight.extend(batches.drain(..).map(|batch| engine.exchange(batch)));
            if until != timer.deadline() {
                timer.as_mut().reset(until);
            }
            tokio::select! {
                biased;
                1.. = signals.recv_many(&mut news, usize::MAX) => engine.change_state(|state| {
                    state.driver = Driver::Awake;
                    news.drain(..).for_each(|signal| state.table.on_signal(signal));
                }),
                Some((receipts, replies)) = in_flight.next() => engine.deliver(receipts, replies),
                // Requests that are ready to run get into the same batch.
                () = engine.work.notified() => tokio::task::yield_now().await,
                () = &mut timer => {}
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.change_state(|State { table, driver }| {
            *driver = Driver::Stopped;
            table.forget_in_flight();
            // Those on a runtime that lives on will start a driver there.
            table.wake_tickets();
        });
        self.0.stopped.notify_waiters();
    }
}
