//! One primary: finds it, vets it, runs calls on it, and waits for its replicas.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use parking_lot::Mutex;
use redis::{InfoDict, Pipeline, RedisResult, Value, from_redis_value};
use tokio::time::{Instant, timeout};

use super::{
    call::{Call, Effect, Slot},
    connection::{CONNECT_TIME_LIMIT, Dialer, Session},
    error,
    policy::Policy,
};
use crate::store::StoreError;

/// How long replicas have to acknowledge, in milliseconds.
const REPLICA_TIME_LIMIT: u64 = 500;

/// Where a node's address comes from.
pub(super) enum Source {
    Fixed(Dialer),
    #[cfg(feature = "redis-sentinel")]
    Sentinels(Box<super::sentinel::Sentinels>),
}

impl Source {
    async fn locate(&self) -> Result<Dialer, StoreError> {
        match self {
            Source::Fixed(dialer) => Ok(dialer.clone()),
            #[cfg(feature = "redis-sentinel")]
            Source::Sentinels(sentinels) => Ok(Dialer::Client(sentinels.primary().await?.into())),
        }
    }
}

pub(super) struct Node {
    source: Source,
    policy: Arc<Policy>,
    session: Mutex<Option<Arc<Session>>>,
    /// Held while connecting. Keeps the last failure, for those who waited on that attempt.
    connecting: tokio::sync::Mutex<Option<(Instant, StoreError)>>,
}

/// A script's reply, or the server's refusal to run it.
pub(super) struct Answer {
    pub(super) value: Value,
    /// The sample slot of the shard that answered, if a cluster redirected the call.
    pub(super) detour: Option<Slot>,
    replication: Replication,
}

#[derive(Clone)]
enum Replication {
    NotNeeded,
    NotAwaited,
    Acknowledged,
    Failed(StoreError),
}

impl Answer {
    /// Whether the grants in this answer count.
    pub(super) fn acknowledged(&self) -> Result<(), StoreError> {
        match &self.replication {
            Replication::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    #[cfg(feature = "redis-cluster")]
    pub(super) fn after_detour(self, detour: Option<Slot>) -> Self {
        Self { detour, ..self }
    }

    pub(super) fn is_durable(&self) -> bool {
        matches!(self.replication, Replication::NotNeeded | Replication::Acknowledged)
    }
}

impl Node {
    pub(super) fn new(source: Source, policy: Arc<Policy>) -> Arc<Self> {
        Arc::new(Self { source, policy, session: Mutex::default(), connecting: Default::default() })
    }

    /// Runs the calls in one pipeline. `asking` follows a cluster's ASK redirection.
    pub(super) async fn run(
        &self,
        calls: &[&Call],
        asking: bool,
    ) -> Result<Vec<Answer>, StoreError> {
        // A connection can die unnoticed, and a primary be demoted, so a new one gets one chance.
        if let Some(session) = self.current() {
            match self.run_on(&session, calls, asking).await {
                Err(_) if calls.iter().all(|call| call.effect != Effect::Once) => {}
                outcome => return outcome.map_err(error::explain),
            }
        }
        let session = Box::pin(self.session()).await?;
        Box::pin(self.run_on(&session, calls, asking)).await.map_err(error::explain)
    }

    /// Vets the server again, and leaves it if it no longer passes.
    pub(super) async fn review(&self) -> Result<(), StoreError> {
        if let Some(session) = self.current() {
            if let Ok(replicas) = self.vet(&session).await
                && !self.is_replaced(&session, replicas).await
            {
                return Ok(());
            }
            session.ended.cancel();
        }
        self.session().await.map(drop)
    }

    pub(super) async fn session(&self) -> Result<Arc<Session>, StoreError> {
        let asked = Instant::now();
        let mut last_failure = self.connecting.lock().await;
        if let Some(session) = self.current() {
            return Ok(session);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(error.clone());
        }
        let attempt = timeout(CONNECT_TIME_LIMIT, self.connect()).await;
        let session = attempt
            .unwrap_or_else(|_| Err(error::silent()))
            .inspect_err(|error| *last_failure = Some((Instant::now(), error.clone())))?;
        if self.session.lock().replace(session.clone()).is_some() {
            self.policy.recheck_claims();
        }
        Ok(session)
    }

    /// Gives up the connections to a server that is no longer a primary.
    #[cfg(feature = "redis-cluster")]
    pub(super) fn leave(&self) {
        if let Some(session) = self.current() {
            session.ended.cancel();
        }
    }

    /// A replaced primary may not know it, but it has lost the replica that took its place.
    async fn is_replaced(&self, session: &Session, replicas: usize) -> bool {
        let unacknowledged = session.unacknowledged.swap(false, Relaxed);
        // Only then, so that a stale sentinel cannot lead away from a primary that works.
        #[cfg(feature = "redis-sentinel")]
        if unacknowledged && let Source::Sentinels(sentinels) = &self.source {
            sentinels.rotate().await;
        }
        let lacks_replicas =
            unacknowledged || replicas < session.most_replicas.load(Relaxed).max(1);
        let is_elsewhere = |primary: Dialer| primary.address() != session.dialer.address();
        lacks_replicas && self.source.locate().await.is_ok_and(is_elsewhere)
    }

    fn current(&self) -> Option<Arc<Session>> {
        self.session.lock().clone().filter(|session| !session.ended.is_cancelled())
    }

    async fn connect(&self) -> Result<Arc<Session>, StoreError> {
        let dialer = self.source.locate().await?;
        let address = dialer.address().map(ToString::to_string);
        let session = Session::open(dialer).await.map_err(|cause| {
            let address = address.as_deref().unwrap_or("the pool's address");
            error::because(format!("cannot connect to Redis at {address}"), cause)
        })?;
        self.vet(&session).await?;
        Ok(Arc::new(session))
    }

    /// Returns how many replicas the server has.
    async fn vet(&self, session: &Session) -> Result<usize, StoreError> {
        let reply = session.send(&redis::cmd("INFO")).await.map_err(error::explain)?;
        match reply.extract_error() {
            Ok(info) => {
                let info: InfoDict = from_redis_value(info).map_err(|_| error::malformed())?;
                let replicas = self.policy.admit(&info)?;
                session.most_replicas.fetch_max(replicas, Relaxed);
                Ok(replicas)
            }
            Err(_) if self.policy.needs_no_info() => Ok(0),
            Err(cause) => Err(error::because("Redis does not answer INFO", cause)),
        }
    }

    async fn run_on(
        &self,
        session: &Session,
        calls: &[&Call],
        asking: bool,
    ) -> RedisResult<Vec<Answer>> {
        let mut answers = self.exchange(session, calls, asking, false).await?;
        if answers.iter().any(|answer| error::is_unknown_script(&answer.value)) {
            answers = Box::pin(self.exchange(session, calls, asking, true)).await?;
        }
        if let Some(demoted) = answers.iter().find_map(|answer| error::demotion(&answer.value)) {
            session.ended.cancel();
            return Err(demoted);
        }
        Ok(answers)
    }

    async fn exchange(
        &self,
        session: &Session,
        calls: &[&Call],
        asking: bool,
        spell_out: bool,
    ) -> RedisResult<Vec<Answer>> {
        let replicas = self.policy.replicas();
        if let ([call], 0, false, false) = (calls, replicas, asking, spell_out) {
            let value = session.send(&call.command).await?;
            return Ok(vec![Answer { value, detour: None, replication: Replication::NotNeeded }]);
        }

        let mut pipe = Pipeline::with_capacity(calls.len() + 1);
        for call in calls {
            if asking {
                pipe.cmd("ASKING");
            }
            pipe.add_command(if spell_out { call.spelled_out() } else { call.command.clone() });
        }
        let waits = replicas > 0 && calls.iter().any(|call| call.effect == Effect::Grants);
        if waits {
            pipe.cmd("WAIT").arg(replicas).arg(REPLICA_TIME_LIMIT);
        }
        let mut values = session.send_all(&pipe, waits).await?;
        let replication = match values.pop_if(|_| waits) {
            Some(count) => acknowledgement(count, replicas),
            None if replicas == 0 => Replication::NotNeeded,
            None => Replication::NotAwaited,
        };
        if waits {
            session.unacknowledged.store(matches!(replication, Replication::Failed(_)), Relaxed);
        }
        let values = values.into_iter().skip(asking.into()).step_by(1 + usize::from(asking));
        Ok(values
            .map(|value| Answer { value, detour: None, replication: replication.clone() })
            .collect())
    }
}

fn acknowledgement(reply: Value, needed: usize) -> Replication {
    Replication::Failed(match reply {
        Value::Int(count) if count as usize >= needed => return Replication::Acknowledged,
        Value::Int(count) => StoreError::transient(format!(
            "{count} Redis replicas acknowledged within {REPLICA_TIME_LIMIT} ms, and a lock needs \
             {needed} (the URL parameter `replicas` sets the number)"
        )),
        Value::ServerError(cause) => error::because("Redis refused WAIT", cause.into()),
        _ => error::malformed(),
    })
}
