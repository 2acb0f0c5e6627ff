//! A thread that fires the table's timers when the driver's borrowed runtime is blocked or gone.
//!
//! For a store without I/O that is all it takes to keep leases renewed and waiters moving.

use std::{
    sync::{Arc, Weak},
    thread::{self, Thread},
    time::Duration,
};

use tokio::runtime::Handle;

use super::{Engine, State, home::spawn_thread};
use crate::locker::{
    clock::{self, FOREVER, Moment},
    table::Table,
};

#[derive(Default)]
pub(super) struct Backstop {
    thread: Option<Thread>,
    /// Whose clock it reads.
    runtime: Option<Handle>,
    asleep_until: Option<Moment>,
}

impl Backstop {
    /// Called in `runtime` as the driver starts there.
    pub fn stand_behind(&mut self, runtime: &Handle, engine: &Arc<Engine>) {
        self.runtime = Some(runtime.clone());
        match &self.thread {
            Some(thread) => thread.unpark(),
            None if clock::is_paused() => {}
            None => {
                let engine = Arc::downgrade(engine);
                let no_thread =
                    |error: &_| tracing::warn!("no thread to back up renewals: {error}");
                self.thread = spawn_thread(move || watch(&engine)).inspect_err(no_thread).ok();
            }
        }
    }

    pub fn wake_if_needed(&mut self, table: &Table) {
        let is_needed = |until: &mut Moment| table.next_timer().is_some_and(|at| at < *until);
        if self.asleep_until.take_if(is_needed).is_some() {
            self.thread.iter().for_each(Thread::unpark);
        }
    }
}

impl Drop for Backstop {
    fn drop(&mut self) {
        self.thread.iter().for_each(Thread::unpark);
    }
}

fn watch(engine: &Weak<Engine>) {
    while let Some(pause) = engine.upgrade().map(|engine| fire_timers(&engine)) {
        thread::park_timeout(pause);
    }
}

/// Returns how long to sleep.
fn fire_timers(engine: &Engine) -> Duration {
    let runtime = engine.state.lock().backstop.runtime.clone();
    let _context = runtime.as_ref().map(Handle::enter);
    // A paused clock moves only when its runtime runs, and the driver with it.
    if clock::is_paused() {
        return Duration::from_secs(1);
    }
    engine.change_state(|State { table, backstop, .. }| {
        table.fire_timers();
        engine.catch_up(table);
        let until = table.next_timer().unwrap_or(table.now() + FOREVER);
        backstop.asleep_until = Some(until);
        until - table.now()
    })
}
