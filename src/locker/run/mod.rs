//! Runs work under a lock. Every layer is a [`Run`] whose work is a call to its inner service.
//!
//! [`running`] keeps the promises to work that has started, and [`scope`] tells nested work about
//! the work around it.

mod leader;
mod running;
pub(crate) mod scope;

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};

pub(crate) use self::running::{Concluded, Fallback, cancel};
use self::{running::Running, scope::Purpose};
use super::{Acquire, Error, Guard, Hold, Locking};

/// What a [`Run`] does under its lock: a closure, or a layer's call to its inner service.
pub trait Work: Sized {
    /// What the work returns.
    type Output: 'static;

    /// Waits under the lock until the work can start, or ends it with an output.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Output>> {
        Poll::Ready(Ok(()))
    }

    /// Boxed, because it moves to a task if its caller leaves.
    fn start(self, hold: &Hold) -> BoxFuture<'static, Self::Output>;

    /// Lets an output that is still being produced take over the guard.
    fn conclude(
        output: Self::Output,
        guard: Guard,
        cx: &mut Context<'_>,
    ) -> Concluded<Self::Output> {
        running::keep_guard(output, guard, cx)
    }
}

impl<F, Fut> Work for F
where
    F: FnOnce(Hold) -> Fut,
    Fut: Future<Output: 'static> + Send + 'static,
{
    type Output = Fut::Output;

    fn start(self, hold: &Hold) -> BoxFuture<'static, Fut::Output> {
        Box::pin(self(hold.clone()))
    }
}

impl Acquire {
    /// Takes the lock, runs `work` under it, and releases it.
    ///
    /// Unlike a [`Guard`], this keeps work and lock together. The work is not polled after a loss,
    /// and the lock is not released under work that has started, even if the caller is dropped.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_lock::Error> {
    /// # let locker = tower_lock::Locker::memory();
    /// # async fn charge(order: u64, _fence: i64) -> u64 { order }
    /// let order = 7;
    /// let pay = async move |hold: tower_lock::Hold| charge(order, hold.fence()).await;
    /// let receipt = locker.lock(("order", order)).run(pay).await?;
    /// # assert_eq!(receipt, 7);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lock was lost before the work returned, so that any part of it may
    /// have been done. After any other error it has not started.
    ///
    /// # Cancel safety
    ///
    /// Dropped while it waits, it gives up its place. Dropped later, it leaves the work to finish
    /// on a task of the Tokio runtime that polled it, which is why that must own what it uses.
    /// Under another executor the work is dropped. See [`Run::cancel_on_drop`].
    pub fn run<F, Fut>(self, work: F) -> Run<F, Fut::Output>
    where
        F: FnOnce(Hold) -> Fut,
        Fut: Future + Send + 'static,
    {
        Run::new(self, work)
    }
}

impl Guard {
    /// As [`Acquire::run`], under a lock that has been taken already.
    pub fn run<F, Fut>(self, work: F) -> Run<F, Fut::Output>
    where
        F: FnOnce(Hold) -> Fut,
        Fut: Future + Send + 'static,
    {
        Run::from_state(State::Readying(self), work)
    }
}

/// The future of [`Acquire::run`], for work `W` that returns a `T`.
#[must_use = "futures do nothing unless they are polled"]
pub struct Run<W, T: 'static> {
    state: State<T>,
    /// Present until it starts.
    work: Option<W>,
    confirms_release: bool,
    cancels_on_drop: bool,
}

/// Goes through these in order, leaving out those that it has no need to wait in.
enum State<T: 'static> {
    Waiting(Locking),
    Readying(Guard),
    Running(Running<T>),
    Releasing(BoxFuture<'static, Result<(), Error>>, Option<Box<T>>),
    Done,
}

impl<W, T> Run<W, T> {
    pub(crate) fn new(acquire: Acquire, work: W) -> Self {
        // Without a wait, the caller's next try would be refused by a release still on its way.
        let confirms_release = acquire.terms().wait.is_never();
        Self { confirms_release, ..Self::from_state(State::Waiting(acquire.into_future()), work) }
    }

    fn from_state(state: State<T>, work: W) -> Self {
        Self { state, work: Some(work), confirms_release: false, cancels_on_drop: false }
    }

    /// Returns only when the store has confirmed the release, or failed to, for a process that may
    /// be frozen or exit right afterwards. Default: only a request that does not wait does so.
    pub fn confirm_release(self) -> Self {
        self.ending(Ending { confirms_release: true, ..Ending::default() })
    }

    /// Drops the work and releases at once when this future is dropped. Default: work that has
    /// started runs to its end, or to [`Lease::max_hold`](crate::Lease::max_hold).
    ///
    /// That does not recall a write which the work has already sent, and which can then land inside
    /// the next hold. Use this for work that only reads, or whose writes check the fence.
    pub fn cancel_on_drop(self) -> Self {
        self.ending(Ending { cancels_on_drop: true, ..Ending::default() })
    }

    pub(crate) fn ending(mut self, ending: Ending) -> Self {
        self.confirms_release |= ending.confirms_release;
        self.cancels_on_drop |= ending.cancels_on_drop;
        self
    }

    /// The work, if it has not started. Take it only to give up the run.
    pub(crate) fn unstarted(&mut self) -> &mut Option<W> {
        &mut self.work
    }
}

/// What a layer was told about the end of its runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ending {
    pub confirms_release: bool,
    pub cancels_on_drop: bool,
}

impl<W: Work> Run<W, W::Output> {
    fn poll_start(&mut self, mut guard: Guard, cx: &mut Context<'_>) -> Poll<Concluded<W::Output>> {
        match self.work.as_mut().expect("the work has not started").poll_ready(cx) {
            // Getting ready may have blocked, and some work acts as it is made.
            Poll::Ready(Ok(())) if guard.is_held() => {}
            Poll::Ready(Err(output)) => return Poll::Ready(Ok((output, Some(guard)))),
            Poll::Pending if guard.poll_lost(cx).is_pending() => {
                self.state = State::Readying(guard);
                return Poll::Pending;
            }
            _ => return Poll::Ready(Err(Error::Lost)),
        }
        let work = self.work.take().expect("the work has not started");
        let work = scope::enter(&guard, Purpose::Serve, || work.start(&guard));
        // Making the work may have blocked.
        if !guard.is_held() {
            cancel(work, guard);
            return Poll::Ready(Err(Error::Lost));
        }
        let (running, polled) = Running::start(work, guard, W::conclude, self.cancels_on_drop, cx);
        self.state = State::Running(running);
        polled
    }
}

impl<W: Work<Output = T>, T> Future for Run<W, T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        loop {
            let polled = match &mut this.state {
                State::Waiting(locking) => {
                    let guard = std::task::ready!(locking.poll_unpin(cx))?;
                    this.poll_start(guard, cx)
                }
                State::Readying(_) => match mem::replace(&mut this.state, State::Done) {
                    State::Readying(guard) => this.poll_start(guard, cx),
                    _ => unreachable!("it was readying"),
                },
                State::Running(running) => running.poll_unpin(cx),
                // A failed release changes nothing about work that was done under the lock.
                State::Releasing(release, output) => {
                    return release.poll_unpin(cx).map(|_| Ok(*output.take().expect(POLLED_AGAIN)));
                }
                State::Done => panic!("{POLLED_AGAIN}"),
            };
            match std::task::ready!(polled)? {
                (output, Some(guard)) if this.confirms_release => {
                    this.state =
                        State::Releasing(Box::pin(guard.release()), Some(Box::new(output)));
                }
                (output, _) => return Poll::Ready(Ok(output)),
            }
        }
    }
}

const POLLED_AGAIN: &str = "`Run` was polled after it finished";

/// Nothing is pinned in place: the work has a box of its own once it starts.
impl<W, T> Unpin for Run<W, T> {}

impl<W, T> fmt::Debug for Run<W, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("has_started", &self.work.is_none()).finish_non_exhaustive()
    }
}
