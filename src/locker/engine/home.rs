//! Where a locker's background work runs.
//!
//! Handlers can block every thread of the program's runtime, and that runtime can end. So the
//! driver, and with it every connection to the store, lives on a thread of the locker's own.

use std::{
    sync::mpsc,
    thread::{self, ThreadId},
};

use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Dispatch, dispatcher, subscriber::NoSubscriber};

use crate::{
    locker::clock::{self, Clock},
    store::{Capabilities, StoreError},
};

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

    /// Whether the driver goes on while the calling thread waits for it.
    pub fn is_elsewhere(&self) -> bool {
        matches!(self, Self::Own { thread, .. } if *thread != thread::current().id())
    }

    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own { .. })
    }

    pub async fn let_others_run(&self) {
        if !self.is_own() {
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
