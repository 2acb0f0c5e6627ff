//! One primary: finds it, vets it, runs calls on it, and waits for its replicas.

use std::sync::Arc;

use parking_lot::Mutex;
use redis::{InfoDict, Pipeline, RedisResult, Value, from_redis_value};
use tokio::time::{Instant, timeout};

use super::{
    call::{Call, Effect},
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

    pub(super) fn is_durable(&self) -> bool {
        matches!(self.replication, Replication::NotNeeded | Replication::Acknowledged)
    }
}

impl Node {
    pub(super) fn new(source: Source, policy: Arc<Policy>) -> Arc<Self> {
        Arc::new(Self { source, policy, session: Mutex::default(), connecting: Default::default() })
    }

    pub(super) async fn run_one(&self, call: &Call) -> Result<Answer, StoreError> {
        self.run(&[call], false).await?.pop().ok_or_else(error::malformed)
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
            if self.vet(&session).await.is_ok() {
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

    fn current(&self) -> Option<Arc<Session>> {
        self.session.lock().clone().filter(|session| !session.ended.is_cancelled())
    }

    async fn connect(&self) -> Result<Arc<Session>, StoreError> {
        let dialer = match &self.source {
            Source::Fixed(dialer) => dialer.clone(),
        };
        let address = dialer.client().map(|client| client.get_connection_info().addr().to_string());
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
                self.policy.admit(&info)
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
            return Ok(vec![Answer { value, replication: Replication::NotNeeded }]);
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
        let values = values.into_iter().skip(asking.into()).step_by(1 + usize::from(asking));
        Ok(values.map(|value| Answer { value, replication: replication.clone() }).collect())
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
