//! Notices, between calls, a loss of data, a failover, and replicas that come and go.
//!
//! An instance with claims looks twice a second. An idle one has nothing to protect, and some plans
//! bill each command, so it looks ever more seldom, and catches up before its next call.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Mutex as Turn,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use super::{
    Context, Node, Oversight, Session, Slot, Verdict, facts::Eviction, report::OWNER_INTERVAL,
    standing::Demand,
};

const TICK: Duration = Duration::from_millis(500);
/// The least time between two looks, however many alarms there are.
const LEAST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Enough for a slow connection, yet a question that an outage swallowed is soon asked again.
const CONSULT_LIMIT: Duration = Duration::from_secs(5);
/// How often `INFO` is read.
const INFO_INTERVAL: Duration = Duration::from_millis(900);
/// How often the authority is asked about a server that shows no sign of having been replaced, and
/// about one that does. The first takes a new connection.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(3);
const URGENT_INTERVAL: Duration = Duration::from_millis(200);
/// How long what an active instance knows of a server is good for a call.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// How long a call waits to catch up. A connection that is silent for so long after a quiet time
/// has been forgotten by something on the way.
const CATCH_UP_LIMIT: Duration = Duration::from_millis(600);

/// When a node's server was last looked after.
pub(super) struct Upkeep {
    times: Mutex<Times>,
    /// Where the sweep of the record of holds goes on.
    pub(super) cursor: Mutex<String>,
    tending: Arc<Turn<()>>,
    consulting: Arc<Turn<()>>,
    catching_up: Turn<()>,
}

#[derive(Default)]
struct Times {
    fresh_until: Option<Instant>,
    looked: Option<Instant>,
    consulted: Option<Instant>,
    owners_written: Option<Instant>,
}

impl Default for Upkeep {
    fn default() -> Self {
        let (times, tending, consulting, catching_up) = Default::default();
        Self { times, cursor: Mutex::new("0".into()), tending, consulting, catching_up }
    }
}

impl Upkeep {
    pub(super) fn is_stale(&self) -> bool {
        self.times.lock().fresh_until.is_some_and(|end| end <= Instant::now())
    }

    pub(super) fn was_in_touch_within(&self, time: Duration) -> bool {
        self.times.lock().looked.is_some_and(|looked| looked.elapsed() < time + INFO_INTERVAL)
    }

    pub(super) fn note_new_session(&self) {
        let now = Instant::now();
        *self.times.lock() = Times {
            fresh_until: Some(now + FRESH_FOR),
            looked: Some(now),
            consulted: Some(now),
            owners_written: None,
        };
    }

    /// Takes it that they are then written.
    fn are_owners_due(&self) -> bool {
        let written = &mut self.times.lock().owners_written;
        let is_due = written.is_none_or(|written| written.elapsed() >= OWNER_INTERVAL);
        if is_due {
            *written = Some(Instant::now());
        }
        is_due
    }

    /// Does nothing while another consultation runs. In a task, since silent sentinels take longer
    /// than a call waits.
    fn start_consulting(&self, ask: impl Future + Send + 'static) -> Option<JoinHandle<()>> {
        let turn = self.consulting.clone().try_lock_owned().ok()?;
        Some(tokio::spawn(async move {
            let _ = timeout(CONSULT_LIMIT, ask).await;
            drop(turn);
        }))
    }

    fn note_fresh(&self) {
        self.times.lock().fresh_until = Some(Instant::now() + FRESH_FOR);
    }
}

/// Looks after the `nodes` for ever. `has_claims` says whether the instance holds or awaits a key.
pub async fn keep_watch(
    context: &Context,
    nodes: impl Fn() -> Vec<Arc<Node>>,
    has_claims: impl Fn() -> bool,
) {
    let (mut active_at, mut next_idle_look) = (Instant::now(), Instant::now());
    loop {
        sleep(LEAST_PAUSE).await;
        let is_alarmed = timeout(TICK - LEAST_PAUSE, context.alarm.notified()).await.is_ok();
        let now = Instant::now();
        let has_claims = has_claims();
        let is_active = context.was_called.swap(false, Relaxed) || has_claims;
        context.is_active.store(is_active, Relaxed);
        if is_active {
            active_at = now;
        }
        let is_due = is_active || is_alarmed || now >= next_idle_look;
        if is_due {
            next_idle_look = now + (now - active_at).clamp(2 * TICK, LONGEST_PAUSE);
        }
        for node in nodes() {
            if is_due || node.cannot_be_left_alone() {
                node.tend(is_active, has_claims);
            }
        }
    }
}

impl Node {
    /// Before the first call after a quiet time: is the server still there, and still the primary?
    pub(super) async fn catch_up(self: &Arc<Self>) {
        let _turn = self.upkeep.catching_up.lock().await;
        if self.upkeep.is_stale()
            && let Some(session) = self.current()
        {
            let _ = timeout(CATCH_UP_LIMIT, async {
                if self.look(&session).await
                    && let Some(verdict) = self.consult_if_due(session)
                {
                    let _ = verdict.await;
                }
            })
            .await;
            self.upkeep.note_fresh();
        }
    }

    /// Asks the authority whether the session's server is still the primary, and acts on that.
    pub(super) async fn consult(&self, session: &Session) {
        let asked_at = Instant::now();
        let gives_up = match self.authority.verdict(session).await {
            Verdict::Assured => session.standing.lock().assured(asked_at),
            Verdict::Named => session.standing.lock().named(asked_at),
            Verdict::Unknown => false,
            Verdict::Replaced => {
                session.standing.lock().replaced(Instant::now());
                session.channel.ended.cancel();
                self.authority.doubt();
                self.context.alarm.notify_one();
                false
            }
        };
        if gives_up {
            tracing::warn!(
                "a replica of the Redis primary is gone, so grants go on without it; a failover \
                 before it is back may lose them"
            );
        }
    }

    /// Asks about a replica that left, so that a harmless departure costs a call only that time.
    /// Returns whether grants count again.
    pub(super) async fn dispel_doubt(self: &Arc<Self>, session: &Arc<Session>) -> bool {
        let (node, own_session) = (self.clone(), session.clone());
        self.upkeep.start_consulting(async move { node.consult(&own_session).await });
        let _ = timeout(CATCH_UP_LIMIT, self.upkeep.consulting.lock()).await;
        !session.standing.lock().is_in_doubt()
    }

    /// Missing replicas should be given up on before the next call, and a counter that is not kept
    /// in use may be evicted, which looks like a loss of data.
    fn cannot_be_left_alone(&self) -> bool {
        self.current().is_some_and(|session| {
            let is_short = self.context.replicas.is_none() && session.standing.lock().is_short();
            is_short || session.eviction() == Eviction::OfAnyKey
        })
    }

    /// Works in a task, so that a silent server does not hold up the others.
    fn tend(self: Arc<Self>, is_active: bool, has_claims: bool) {
        let Ok(turn) = self.upkeep.tending.clone().try_lock_owned() else { return };
        tokio::spawn(async move {
            // The locker reports failures when its own calls meet them.
            let tended = timeout(TIME_LIMIT, async {
                let session = self.session().await.ok()?;
                let is_short = session.standing.lock().is_short();
                let looked = self.upkeep.times.lock().looked;
                if is_short || looked.is_none_or(|looked| looked.elapsed() >= INFO_INTERVAL) {
                    self.look(&session).await;
                }
                // After a quiet time it is the next call that has to wait for the verdict.
                if is_short || is_active && !self.upkeep.is_stale() {
                    self.consult_if_due(session);
                } else if is_active {
                    self.catch_up().await;
                }
                self.watch().await.ok()?;
                if has_claims && self.upkeep.are_owners_due() {
                    self.write_owners().await.ok()?;
                }
                Some(())
            });
            match tended.await {
                Ok(Some(())) if is_active => self.upkeep.note_fresh(),
                Ok(Some(())) => {}
                _ => self.authority.doubt(),
            }
            drop(turn);
        });
    }

    async fn look(&self, session: &Session) -> bool {
        let has_looked = session.look(&*self.authority).await.is_ok();
        if has_looked {
            self.upkeep.times.lock().looked = Some(Instant::now());
        }
        has_looked
    }

    fn consult_if_due(self: &Arc<Self>, session: Arc<Session>) -> Option<JoinHandle<()>> {
        let now = Instant::now();
        let (is_short, lives_on_word, demand) = {
            let standing = session.standing.lock();
            (standing.is_short(), standing.lives_on_word(), standing.demand(now))
        };
        // A cluster redirects, and a replaced primary has lost a replica. Nothing else tells.
        let would_show = self.authority.first_slot().is_some()
            || self.authority.oversight() == Oversight::Sentinels
                && matches!(demand, Demand::Acknowledgements(_));
        let interval = match () {
            () if is_short => URGENT_INTERVAL,
            () if lives_on_word => INFO_INTERVAL,
            () => ROUTINE_INTERVAL,
        };
        let mut times = self.upkeep.times.lock();
        if times.consulted.is_some_and(|consulted| now < consulted + interval) {
            return None;
        }
        let node = self.clone();
        let task = self.upkeep.start_consulting(async move {
            if is_short || lives_on_word || !would_show {
                node.consult(&session).await;
            }
            session.seek_hidden_replica(node.authority.first_slot().unwrap_or(Slot::WHOLE)).await
        })?;
        times.consulted = Some(now);
        Some(task)
    }
}
