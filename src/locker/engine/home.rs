//! Where a locker's background work runs.
//!
//! Handlers can block every thread of the program's runtime, and that runtime can end. So the
//! driver, and with it every connection to the store, lives on a thread of the locker's own.

use std::{
    sync::{Arc, Weak, mpsc},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Dispatch, dispatcher, subscriber::NoSubscriber};

use super::Engine;
use crate::{
    locker::clock::{self, Clock},
    store::{Capabilities, StoreError},
};

/// The longest that an exit is put off for releases that are on their way.
const LAST_RELEASES: Duration = Duration::from_secs(1);

pub(super) enum Home {
    /// The thread ends when this is dropped.
    Own { runtime: Handle, thread: ThreadId, _keep_running: oneshot::Sender<()> },
    /// The runtime of whoever calls, because only that can follow a paused clock. A store without
    /// I/O may have its clock paused at any time, and has a [backstop](super::backstop) instead.
    Borrowed,
}

impl Home {
    pub fn choose(store: &Capabilities) -> Result<(Self, Clock), StoreError> {
        if store.immediate || clock::is_paused() {
            return Ok((Self::Borrowed, Clock::of_tokio()));
        }
        let no_thread = |error| StoreError::transient("no thread for renewals").with_source(error);
        Ok((Self::start_thread().map_err(no_thread)?, Clock::of_system()))
    }

    fn start_thread() -> std::io::Result<Self> {
        let (keep_running, dropped) = oneshot::channel();
        let (tell, told) = mpsc::channel();
        let thread = spawn_thread(move || {
            match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = tell.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(dropped);
                }
                Err(error) => _ = tell.send(Err(error)),
            }
        })?;
        let runtime = told.recv().map_err(std::io::Error::other)??;
        Ok(Self::Own { runtime, thread: thread.id(), _keep_running: keep_running })
    }

    pub fn runtime(&self) -> Result<Handle, StoreError> {
        match self {
            Self::Own { runtime, .. } => Ok(runtime.clone()),
            Self::Borrowed => Handle::try_current()
                .map_err(|_| StoreError::permanent("locks need a Tokio runtime")),
        }
    }

    /// Runs `work` here, for as long as the caller waits for it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        match self {
            Self::Own { runtime, .. } => AbortOnDropHandle::new(runtime.spawn(work))
                .await
                .expect("the runtime lasts as long as its home"),
            Self::Borrowed => work.await,
        }
    }

    pub async fn let_others_run(&self) {
        if let Self::Borrowed = self {
            tokio::task::yield_now().await;
        }
    }
}

/// Starts a thread that logs where its parent does.
pub(super) fn spawn_thread(
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<thread::Thread> {
    let logs = Some(dispatcher::get_default(Dispatch::clone)).filter(|it| !it.is::<NoSubscriber>());
    let thread = thread::Builder::new().name("tower-lock".to_owned()).spawn(move || {
        let _logs = logs.as_ref().map(dispatcher::set_default);
        work();
    })?;
    Ok(thread.thread().clone())
}

/// Waits for releases when it is dropped.
struct ExitWatch(Weak<Engine>);

impl Engine {
    /// Blocks until the releases that are on their way have been answered, since the process may be
    /// about to exit.
    pub fn finish_releases(&self) {
        if !matches!(self.home, Home::Own { thread, .. } if thread != thread::current().id()) {
            return;
        }
        let give_up_at = Instant::now() + self.settings.store_timeout.min(LAST_RELEASES);
        while self.state.lock().table.is_releasing() && Instant::now() < give_up_at {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Has the end of the caller's runtime [finish the releases](Self::finish_releases), for a
    /// locker that is never dropped.
    pub(super) fn release_on_exit(self: &Arc<Self>) {
        if let (Home::Own { .. }, Ok(runtime)) = (&self.home, Handle::try_current()) {
            let (mut watch, closed) = (ExitWatch(Arc::downgrade(self)), self.closed.clone());
            runtime.spawn(async move {
                closed.cancelled().await;
                watch.cancel();
            });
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
            engine.finish_releases();
        }
    }
}
