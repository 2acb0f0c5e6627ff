//! The one task that talks to the store and fires the table's timers.
//!
//! It sends whatever is pending as one batch, and keeps several batches in flight. Only while the
//! store is busy does it let a batch fill first.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{Engine, Replies, State, answer_within, vigil::Vigil};
use crate::{
    locker::{
        clock::{FOREVER, Moment},
        table::{Message, Table},
    },
    store::{Capabilities, Listener, Op, StoreError},
};

/// With this many operations in flight, an answer is about to come, and with it more to send.
const BUSY: usize = 16;
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activity {
    /// Not started, finished, or dropped with a borrowed runtime. The next request starts it.
    Stopped,
    /// Will look at the table again unasked.
    Awake,
    Asleep {
        until: Moment,
        /// How many operations have to be pending before another batch is sent.
        sends_at: usize,
    },
}

/// Operations on their way. Dropped before its replies are delivered, it fails them.
struct Batch<'a> {
    engine: &'a Engine,
    ops: Vec<Op>,
    messages: Vec<Message>,
}

/// What the store has not answered yet.
#[derive(Default)]
struct InFlight {
    batches: usize,
    ops: usize,
    last_sent_at: Option<Moment>,
}

/// Dropping this, even before the task was polled, leaves the engine ready to start another.
struct Driver(Arc<Engine>);

impl Activity {
    /// Returns whether the driver has to be notified.
    pub fn wake_if_needed(&mut self, table: &Table) -> bool {
        let is_needed = matches!(*self, Self::Asleep { until, sends_at }
            if table.outgoing() >= sends_at
                || table.is_finished()
                || table.next_timer().is_some_and(|at| at < until));
        if is_needed {
            *self = Self::Awake;
        }
        is_needed
    }
}

pub(super) fn drive(engine: Arc<Engine>) -> impl Future<Output = ()> {
    Driver(engine).run()
}

impl Driver {
    async fn run(self) {
        let engine = &self.0;
        let lease = engine.settings.options.lease.length();
        let (listener, mut signals) = Listener::new(engine.instance, lease);
        let listener = listener.with_owner(&engine.settings.owner);
        // A set, because that aborts its task when dropped.
        let (mut listening, listeners_engine) = (JoinSet::new(), engine.clone());
        listening.spawn(async move { listeners_engine.store.listen(listener).await });

        let (mut exchanges, mut in_flight) = (FuturesUnordered::new(), InFlight::default());
        let (mut batches, mut news) = (Vec::new(), Vec::new());
        let (mut timer, mut timer_due) = (pin!(sleep(Duration::ZERO)), None);
        let mut vigil = Vigil::default();
        while let Some((now, until)) = self.plan(&mut in_flight, &mut batches) {
            exchanges.extend(batches.drain(..).map(Batch::exchange));
            vigil.set_idle(in_flight.batches == 0 && engine.home.is_own());
            if timer_due.replace(until) != Some(until) {
                timer.as_mut().reset(Instant::now() + (until - now));
            }
            tokio::select! {
                biased;
                1.. = signals.recv_many(&mut news, usize::MAX) => engine.change_state(|state| {
                    state.driver = Activity::Awake;
                    news.drain(..).for_each(|signal| state.table.on_signal(signal));
                }),
                Some((mut batch, replies)) = exchanges.next() => {
                    in_flight.batches -= 1;
                    in_flight.ops -= batch.ops.len();
                    batch.deliver(replies);
                }
                // Requests that are about to come get into the same batch.
                () = engine.work.notified() => {
                    vigil.linger_while(|| engine.state.lock().table.has_only_a_release_to_send());
                    engine.home.let_others_run().await;
                }
                () = &mut timer => timer_due = None,
                () = vigil.keep() => {}
            }
        }
    }

    /// Fires the timers, and takes the batches that may go. Returns the time, and when to look again.
    fn plan<'a>(
        &'a self,
        in_flight: &mut InFlight,
        batches: &mut Vec<Batch<'a>>,
    ) -> Option<(Moment, Moment)> {
        let (engine, store) = (&*self.0, &self.0.capabilities);
        engine.change_state(|State { table, driver, .. }| {
            let now = table.now();
            table.fire_timers();
            engine.catch_up(table);
            while table.outgoing() >= in_flight.sends_at(store, now) {
                let size = table.outgoing().min(store.max_batch.max(1));
                let mut due = Vec::with_capacity(size);
                due.extend(std::iter::from_fn(|| table.next_op()).take(size));
                // Sets mix tries with claims that queue, and a store is faster on runs of one kind.
                due.sort_by_key(|(op, _)| op.action as u8);
                let (ops, messages): (Vec<_>, _) = due.into_iter().unzip();
                if !ops.is_empty() {
                    in_flight.add(ops.len(), now);
                    batches.push(Batch { engine, ops, messages });
                }
            }
            table.shrink();
            let gathers_until = in_flight.gathers_until(now);
            let until = Moment::earlier(table.next_timer(), gathers_until);
            let until = until.unwrap_or(Moment::START + FOREVER);
            *driver = Activity::Asleep { until, sends_at: in_flight.sends_at(store, now) };
            (!table.is_finished()).then_some((now, until))
        })
    }
}

impl InFlight {
    fn add(&mut self, ops: usize, now: Moment) {
        (self.batches, self.ops, self.last_sent_at) = (self.batches + 1, self.ops + ops, Some(now));
    }

    /// How many operations have to be pending before another batch is sent.
    fn sends_at(&self, store: &Capabilities, now: Moment) -> usize {
        match self.gathers_until(now) {
            _ if self.batches >= store.max_in_flight.max(1) => usize::MAX,
            Some(_) => (self.ops / 2).min(store.max_batch).max(1),
            None => 1,
        }
    }

    /// A busy store gets fewer and fuller batches, but a silent one holds nothing back for long.
    fn gathers_until(&self, now: Moment) -> Option<Moment> {
        let until = self.last_sent_at? + LONGEST_GATHERING;
        (self.ops >= BUSY && now < until).then_some(until)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.change_state(|State { table, driver, .. }| {
            *driver = Activity::Stopped;
            while let Some((_, message)) = table.next_op() {
                table.on_reply(&message, Err(runtime_is_gone()));
            }
            // Those on a runtime that lives on will start a driver there.
            table.wake_requests();
        });
        self.0.stopped.notify_waiters();
    }
}

impl Batch<'_> {
    async fn exchange(self) -> (Self, Replies) {
        let (engine, sent_at) = (self.engine, Instant::now());
        let replies = answer_within(engine.settings.store_timeout, engine.apply(&self.ops)).await;
        engine.telemetry.store_answered(sent_at);
        (self, replies)
    }

    fn deliver(&mut self, replies: Replies) {
        let messages = std::mem::take(&mut self.messages);
        self.engine.change_state(|State { table, driver, .. }| {
            *driver = Activity::Awake;
            match replies {
                Ok(replies) => std::iter::zip(&messages, replies)
                    .for_each(|(message, reply)| table.on_reply(message, reply)),
                Err(failure) => {
                    messages
                        .iter()
                        .for_each(|message| table.on_reply(message, Err(failure.clone())));
                }
            }
        });
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if !self.messages.is_empty() && !std::thread::panicking() {
            self.deliver(Err(runtime_is_gone()));
        }
    }
}

fn runtime_is_gone() -> StoreError {
    StoreError::transient("its runtime shut down")
}
