//! The test suite that every [`Store`] has to pass, for those who write one.
//!
//! It checks the store's contract operation by operation, and then every kind of lock through
//! several lockers. Each case has keys and stores of its own, so one server is enough for all.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! use tower_lock::{conformance::Suite, store::MemoryStore};
//!
//! let backend = MemoryStore::new();
//! Suite::new(move || backend.clone()).run().await;
//! # }
//! ```

mod cases;
mod client;
mod probe;
mod world;

use std::{any::Any, fmt, panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream};

use self::{
    cases::Case,
    world::{Factory, World, eventually},
};
use crate::store::{self, Store};

/// How long a case waits for something that must happen.
const PATIENCE: Duration = Duration::from_secs(30);

/// A lease that outlasts [`PATIENCE`], so that expiry cannot pass for a release.
const LONG: Duration = Duration::from_secs(40);

/// A lease that cases wait out. Not whole seconds, to catch a store that rounds down.
const SHORT: Duration = Duration::from_millis(1500);

/// How often a case may start, if it keeps stalling past its own leases.
const RUNS: usize = 3;

type Leftovers = Box<dyn Fn() -> LocalBoxFuture<'static, usize>>;

/// The conformance cases, aimed at one backend.
#[must_use = "a suite does nothing until it is run"]
pub struct Suite {
    factory: Box<Factory>,
    filter: String,
    concurrency: usize,
    leftovers: Option<Leftovers>,
}

impl Suite {
    /// A suite for the stores that `factory` makes.
    ///
    /// Each call stands for one more instance of a service: it must give a store on the same
    /// backend, with connections and sessions of its own. An instance dies by being dropped.
    pub fn new<S: Store>(factory: impl Fn() -> S + 'static) -> Self {
        Self::boxed(Box::new(move || Box::new(factory())))
    }

    /// A suite for the store that [`Locker::connect`](crate::Locker::connect) picks for `url`.
    pub fn from_url(url: impl Into<String>) -> Self {
        let url = url.into();
        Self::boxed(Box::new(move || store::open(&url).unwrap_or_else(|error| panic!("{error}"))))
    }

    fn boxed(factory: Box<Factory>) -> Self {
        Self { factory, filter: String::new(), concurrency: 4, leftovers: None }
    }

    /// Runs only the cases whose name contains `filter`. Default: all.
    pub fn only(self, filter: impl Into<String>) -> Self {
        Self { filter: filter.into(), ..self }
    }

    /// How many cases run at once. Each has up to four stores. Default: 4.
    pub fn concurrency(self, cases: usize) -> Self {
        Self { concurrency: cases.max(1), ..self }
    }

    /// Counts what the backend still keeps for single keys, such as rows. It has to fall to zero
    /// after the last case. Default: only [`Store::inspect`] is asked.
    pub fn leftovers<F>(self, count: impl Fn() -> F + 'static) -> Self
    where
        F: Future<Output = usize> + 'static,
    {
        Self { leftovers: Some(Box::new(move || count().boxed_local())), ..self }
    }

    /// Runs the cases on the current tokio runtime, and prints a line for each.
    ///
    /// # Panics
    ///
    /// If any case fails, with the name and the cause of each that did, or if none was selected.
    pub async fn run(self) {
        let selected: Vec<_> =
            cases::all().filter(|case| case.name.contains(&self.filter)).collect();
        assert!(!selected.is_empty(), "no case has `{}` in its name", self.filter);
        let capabilities = (self.factory)().capabilities();
        let (applicable, others): (Vec<_>, Vec<_>) =
            selected.into_iter().partition(|case| (case.applies_to)(&capabilities));
        for case in others {
            println!("{} ... needs a capability that this store does not claim", case.name);
        }

        let failures: Vec<_> = stream::iter(applicable)
            .map(|case| self.run_case(case))
            .buffer_unordered(self.concurrency)
            .filter_map(async |outcome| outcome.err())
            .collect()
            .await;
        assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));

        if let Some(leftovers) = &self.leftovers {
            // A store may sweep only while an instance listens.
            let world = World::new(&self.factory);
            world.client(SHORT).await;
            eventually("the backend keeps nothing for idle keys", async || leftovers().await == 0)
                .await;
        }
    }

    async fn run_case(&self, Case { name, run, .. }: &Case) -> Result<(), String> {
        let mut runs = 0;
        loop {
            runs += 1;
            let world = World::new(&self.factory);
            let outcome = AssertUnwindSafe(run(&world)).catch_unwind().await;
            let hint =
                if world.a_lease_lapsed() { " (a lease ran out under the case)" } else { "" };
            // The store kept its word, and the case did not keep its claims: that shows nothing.
            let is_void = outcome.is_err() && world.renewed_too_late() && runs < RUNS;
            let outcome = outcome.and(AssertUnwindSafe(world.clean_up()).catch_unwind().await);
            if !is_void {
                println!("{name} ... {}", if outcome.is_ok() { "ok" } else { "FAILED" });
                return outcome.map_err(|panic| format!("{name}: {}{hint}", message(&*panic)));
            }
            println!("{name} ... starts over, since it renewed a claim too late");
        }
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite")
            .field("filter", &self.filter)
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked")
}
