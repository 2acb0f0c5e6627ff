//! One primary, whichever server that is at the time: finds it, and runs calls on it.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use redis::Value;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    Answer, Authority, Call, Context, Effect, Oversight, Request, Session, Slot, View, error,
    facts::Facts, session::Replication, standing::Standing, wakeups::ROLL_CALL_CHANNEL,
    watch::Upkeep,
};
use crate::store::{StoreError, plumbing::Link};

/// How long older instances get to report a loss of data, before a new one trusts a young counter.
/// `claims.lua` relies on it.
const ROLL_CALL: Duration = Duration::from_secs(1);

type Answers = Vec<Result<Answer, StoreError>>;

/// The run id and the standing of the last session's server.
type LastServer = (Option<String>, Arc<Mutex<Standing>>);

pub struct Node {
    pub(super) authority: Box<dyn Authority>,
    pub(super) context: Arc<Context>,
    pub(super) upkeep: Upkeep,
    link: Link<Session>,
    last_server: Mutex<Option<LastServer>>,
    /// When this instance may first claim anything here.
    opens_at: OnceLock<Instant>,
    /// In a cluster: the server's first slot at the last watch.
    pub(super) watched: Mutex<Option<Slot>>,
}

impl Node {
    pub fn new(authority: impl Authority + 'static, context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            authority: Box::new(authority),
            context,
            upkeep: Upkeep::default(),
            link: Link::new(),
            last_server: Mutex::default(),
            opens_at: OnceLock::new(),
            watched: Mutex::default(),
        })
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The session, if one is open.
    pub fn current(&self) -> Option<Arc<Session>> {
        self.link.current().filter(|session| session.is_open())
    }

    pub async fn session(self: &Arc<Self>) -> Result<Arc<Session>, StoreError> {
        self.link.get(Session::is_open, self, Self::connect).await
    }

    /// The slot whose counter shows this server's loss of data.
    pub async fn witness(self: &Arc<Self>) -> Result<Slot, StoreError> {
        Ok(self.session().await?.view(self.authority.first_slot()).witness)
    }

    /// When this instance may first claim anything here.
    ///
    /// To a new instance, a server that has just lost its data looks like one that never had any.
    /// So under a young counter it calls on the older instances, and gives them time to close it.
    pub async fn opens_at(self: &Arc<Self>) -> Result<Instant, StoreError> {
        if self.opens_at.get().is_none() || self.has_new_witness() {
            Box::pin(self.watch()).await?;
        }
        Ok(self.opens_at.get().copied().unwrap_or_else(Instant::now))
    }

    /// Waits until [`opens_at`](Self::opens_at).
    pub async fn opened(self: &Arc<Self>) -> Result<(), StoreError> {
        if !self.is_open() {
            sleep_until(self.opens_at().await?).await;
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.opens_at.get().is_some_and(|&opens_at| opens_at <= Instant::now())
            && !self.has_new_witness()
    }

    fn has_new_witness(&self) -> bool {
        self.authority.first_slot() != *self.watched.lock()
    }

    /// Takes note of the age of the counter at this instance's first look at it.
    pub(super) async fn note_first_look(&self, age: Duration) {
        let left = ROLL_CALL.saturating_sub(age);
        if self.opens_at.set(Instant::now() + left).is_ok()
            && !left.is_zero()
            && let Some(session) = self.current()
        {
            // Those that have claims look often enough without it.
            let _ =
                session.channel.send(redis::cmd("PUBLISH").arg(ROLL_CALL_CHANNEL).arg("?")).await;
        }
    }

    /// Runs the calls that `write` makes for this server in one pipeline, and answers each.
    pub async fn run(
        self: &Arc<Self>,
        write: impl FnMut(&View<'_>) -> Vec<Call>,
    ) -> Result<Answers, StoreError> {
        self.context.was_called.store(true, Relaxed);
        if self.upkeep.is_stale() {
            Box::pin(self.catch_up()).await;
        }
        self.run_as_is(write).await
    }

    /// Runs one call, whose grants must count.
    pub async fn run_one(
        self: &Arc<Self>,
        mut write: impl FnMut(&View<'_>) -> Call,
    ) -> Result<Answer, StoreError> {
        let answer =
            self.run(|view| vec![write(view)]).await?.pop().ok_or_else(error::malformed)??;
        answer.acknowledged.clone().map(|()| answer)
    }

    /// As [`run`](Self::run), with no look at the server first.
    pub(super) async fn run_as_is(
        self: &Arc<Self>,
        mut write: impl FnMut(&View<'_>) -> Vec<Call>,
    ) -> Result<Answers, StoreError> {
        // A connection can die unnoticed, and a primary be demoted, so a new one gets one chance.
        let mut may_retry = true;
        loop {
            let session = self.session().await.inspect_err(|_| self.authority.doubt())?;
            let calls = write(&session.view(self.authority.first_slot()));
            match session.run(&calls).await {
                Ok((replies, mut replication)) => {
                    if let Replication::Doubted = replication
                        && Box::pin(self.dispel_doubt(&session)).await
                    {
                        replication = Replication::Enough;
                    }
                    let read = |(call, reply)| self.read(call, reply, &replication);
                    return Ok(calls.iter().zip(replies).map(read).collect());
                }
                Err(_) if may_retry && calls.iter().all(|call| call.effect != Effect::Once) => {
                    may_retry = false;
                }
                Err(cause) => {
                    self.authority.doubt();
                    return Err(error::explain(cause));
                }
            }
        }
    }

    fn read(
        &self,
        call: &Call,
        reply: Value,
        replication: &Replication,
    ) -> Result<Answer, StoreError> {
        let items = match reply {
            Value::Array(items) => items,
            Value::ServerError(cause) => {
                self.authority.doubt();
                return Err(error::explain(cause.into()));
            }
            _ => return Err(error::malformed()),
        };
        let [Value::Int(counter), Value::Int(lost), ..] = items[..] else {
            return Err(error::malformed());
        };
        if lost != 0 {
            tracing::warn!("Redis lost its data: no lock is granted until old leases have run out");
            self.context.lockers.check_all();
        }
        // A number that no replica has could vanish in a failover that loses no lease. One seen
        // before the first watch would pass this instance off as an older one.
        let is_lasting = matches!(replication, Replication::Enough)
            && (call.effect == Effect::Grants || self.opens_at.get().is_some());
        if lost != 0 || is_lasting {
            self.context.note_number(call.slot, counter as u64);
        }
        let acknowledged = match replication {
            Replication::Failed(error) => Err(error.clone()),
            Replication::Doubted => Err(StoreError::transient(
                "a replica has left the Redis primary, and the sentinels may have promoted it",
            )),
            Replication::Enough | Replication::NotAwaited => Ok(()),
        };
        Ok(Answer { counter: counter as u64, items, acknowledged })
    }

    async fn connect(self: Arc<Self>) -> Result<Arc<Session>, StoreError> {
        let last = self.last_server.lock().clone();
        let standing = |facts: &Facts| match &last {
            Some((run_id, standing)) if *run_id == facts.run_id => standing.clone(),
            _ => {
                let (replicas, oversight) = (self.context.replicas, self.authority.oversight());
                let mut standing = Standing::new(replicas, oversight, facts.was_promoted);
                if last.as_ref().is_some_and(|(_, last)| last.lock().has_had_replicas()) {
                    standing.expect_replica(Instant::now());
                }
                Arc::new(Mutex::new(standing))
            }
        };
        let session = Session::open(&*self.authority, self.context.clone(), standing).await?;
        let needs_word = {
            let standing = session.standing.lock();
            standing.is_short() || standing.lives_on_word()
        };
        if needs_word && self.authority.oversight() != Oversight::None {
            self.consult(&session).await;
        }
        // Or no instance could start while one sentinel and one replica are down.
        let doubt_ends_at = session.standing.lock().doubt_ends_at();
        if let Some(end) = doubt_ends_at.filter(|&end| last.is_none() && end > Instant::now())
            && timeout_at(end, session.channel.ended.cancelled()).await.is_err()
        {
            self.consult(&session).await;
        }

        match &last {
            Some((run_id, last)) if *run_id != session.run_id && last.lock().outruns_replicas() => {
                if self.upkeep.was_in_touch_within(self.context.closure()) {
                    self.close(&session).await?;
                }
            }
            Some(_) => {}
            None => tracing::info!(
                grants_need = ?session.demand(),
                eviction = ?session.eviction(),
                "connected to Redis",
            ),
        }
        *self.last_server.lock() = Some((session.run_id.clone(), session.standing.clone()));
        self.upkeep.note_new_session();
        if last.is_some() {
            self.context.lockers.check_all();
        }
        Ok(Arc::new(session))
    }

    /// Closes a server that has taken over from one whose grants it may lack.
    async fn close(&self, session: &Session) -> Result<(), StoreError> {
        let view = session.view(self.authority.first_slot());
        let calls = [Request::Close(self.context.closure()).on_witness(&view, "0")];
        let (mut replies, replication) = session.run(&calls).await.map_err(error::explain)?;
        self.read(&calls[0], replies.pop().ok_or_else(error::malformed)?, &replication).map(drop)
    }
}
