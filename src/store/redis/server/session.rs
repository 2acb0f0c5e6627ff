//! One connection to a primary, with what is known of that server.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use parking_lot::Mutex;
use redis::{Cmd, RedisResult, ServerError, Value};
use tokio::time::Instant;

use super::{
    Authority, Call, Context, Effect, Endpoint, Slot, View,
    channel::{Channel, REPLICA_TIME_LIMIT},
    error,
    facts::{self, Eviction, Facts, Shape},
    standing::{Demand, Standing},
};
use crate::store::StoreError;

pub struct Session {
    pub endpoint: Endpoint,
    pub channel: Channel,
    pub(super) run_id: Option<String>,
    /// Outlives the session, for the next one with the same server.
    pub(super) standing: Arc<Mutex<Standing>>,
    context: Arc<Context>,
    known: Mutex<Known>,
}

struct Known {
    facts: Facts,
    shape: Shape,
    /// Whether a replica that `INFO` hides acknowledged when it was last tried.
    has_hidden_replica: bool,
}

/// How far the writes of a pipeline are known to have got.
#[derive(Clone)]
pub(super) enum Replication {
    /// As far as they need to.
    Enough,
    NotAwaited,
    /// Far enough only if the authority says that a replica which left was not promoted.
    Doubted,
    Failed(StoreError),
}

impl Session {
    /// Connects and vets the server. `standing` gives its standing, once its facts are known.
    pub(super) async fn open(
        authority: &dyn Authority,
        context: Arc<Context>,
        standing: impl FnOnce(&Facts) -> Arc<Mutex<Standing>>,
    ) -> Result<Self, StoreError> {
        let endpoint = authority.locate().await?;
        let channel = endpoint.connect().await?;
        let (facts, slots) = (Facts::ask(&channel).await?, authority.some_slots());
        if facts.is_sentinel {
            return Err(StoreError::permanent("this is a sentinel: use `redis+sentinel://`"));
        }
        if facts.is_in_cluster && slots.is_empty() {
            context.is_cluster.store(true, Relaxed);
            return Err(StoreError::permanent(
                "this Redis is in a cluster: use `redis+cluster://`",
            ));
        }
        refuse_replica(&facts)?;
        let shape = match slots.is_empty() {
            true => facts::try_shape(&channel).await?,
            false => facts::try_cluster_shape(&channel, &slots).await?,
        };
        let has_hidden_replica = context.replicas.is_none()
            && facts.hides_replicas()
            && facts::try_replica(&channel, authority.first_slot().unwrap_or(Slot::WHOLE)).await?;
        let session = Self {
            run_id: facts.run_id.clone(),
            standing: standing(&facts),
            known: Mutex::new(Known { facts, shape, has_hidden_replica }),
            endpoint,
            channel,
            context,
        };
        session.count_replicas(|_| {});
        Ok(session)
    }

    pub(super) fn is_open(&self) -> bool {
        !self.channel.ended.is_cancelled()
    }

    pub(super) fn facts(&self) -> Facts {
        self.known.lock().facts.clone()
    }

    pub(super) fn eviction(&self) -> Eviction {
        self.known.lock().facts.eviction
    }

    /// `first_slot` is the server's, in a cluster.
    pub(super) fn view(&self, first_slot: Option<Slot>) -> View<'_> {
        let (shape, records) = {
            let known = self.known.lock();
            (known.shape, known.facts.eviction != Eviction::Never)
        };
        let is_whole = matches!(shape, Shape::Whole | Shape::Declared);
        View {
            context: &self.context,
            shape,
            records,
            witness: if is_whole { Slot::WHOLE } else { first_slot.unwrap_or(Slot::numbered(0)) },
            // Only a claimant's own call learns that replicas have its grant, or asks the witness.
            trusts_wakeups: is_whole && self.demand() == Demand::Nothing,
        }
    }

    /// Reads `INFO` again, and leaves a server that is no longer fit.
    pub(super) async fn look(&self, authority: &dyn Authority) -> Result<(), StoreError> {
        let facts = Facts::ask(&self.channel).await?;
        refuse_replica(&facts).inspect_err(|_| self.channel.ended.cancel())?;
        let before = self.eviction();
        self.count_replicas(|known| known.facts = facts);
        if before == Eviction::Never && self.eviction() != Eviction::Never {
            // Their renewals put the running holds on record.
            self.context.lockers.check_all();
        }
        // A slot on the move may have spoilt the first try.
        if self.known.lock().shape == Shape::BySlot && authority.first_slot().is_some() {
            let shape = facts::try_cluster_shape(&self.channel, &authority.some_slots()).await?;
            self.known.lock().shape = shape;
        }
        Ok(())
    }

    /// Looks again for a replica that `INFO` hides, on a connection that nobody waits for.
    pub(super) async fn seek_hidden_replica(&self, slot: Slot) -> Result<(), StoreError> {
        let is_orphaned = self.standing.lock().is_orphaned();
        let is_worth_it = {
            let Known { facts, has_hidden_replica, .. } = &*self.known.lock();
            facts.hides_replicas()
                && !has_hidden_replica
                && (facts.doubtful.is_some() || is_orphaned)
        };
        if is_worth_it && self.context.replicas.is_none() {
            let found = facts::try_replica(&self.endpoint.connect().await?, slot).await?;
            self.count_replicas(|known| known.has_hidden_replica = found);
        }
        Ok(())
    }

    /// Runs the calls in one pipeline, and returns their replies.
    pub(super) async fn run(&self, calls: &[Call]) -> RedisResult<(Vec<Value>, Replication)> {
        let mut outcome = self.exchange(calls, false).await?;
        if outcome.0.iter().any(error::is_unknown_script) {
            outcome = Box::pin(self.exchange(calls, true)).await?;
        }
        // Both show that the server is not the one that was vetted.
        let is_resharded = outcome.0.iter().any(error::is_across_slots);
        let demotion = outcome.0.iter().find_map(error::demotion);
        if is_resharded || demotion.is_some() {
            self.channel.ended.cancel();
        }
        demotion.map_or(Ok(outcome), Err)
    }

    async fn exchange(
        &self,
        calls: &[Call],
        spell_out: bool,
    ) -> RedisResult<(Vec<Value>, Replication)> {
        let demand = self.demand();
        if let ([call], Demand::Nothing, false) = (calls, demand, spell_out) {
            return Ok((vec![self.channel.send(&call.command).await?], Replication::Enough));
        }
        let commands = calls.iter().enumerate().map(|(index, call)| {
            let is_first = || index == 0 || !std::ptr::eq(calls[index - 1].script, call.script);
            if spell_out && is_first() { call.spelled_out() } else { call.command.clone() }
        });
        let grants = calls.iter().any(|call| call.effect == Effect::Grants);
        match demand {
            Demand::Nothing => Ok((self.channel.send_all(commands).await?, Replication::Enough)),
            _ if !grants => Ok((self.channel.send_all(commands).await?, Replication::NotAwaited)),
            _ => Box::pin(self.replicate(commands.collect(), demand)).await,
        }
    }

    /// Sends commands that grant, and finds out whether a failover would keep what they wrote.
    async fn replicate(
        &self,
        mut commands: Vec<Cmd>,
        demand: Demand,
    ) -> RedisResult<(Vec<Value>, Replication)> {
        let calls = commands.len();
        let sections: &[&str] = match demand {
            // In this order, a replica that arrives between the two cannot hide a departure.
            _ if self.standing.lock().minds_departures() => &["replication", "stats"],
            Demand::NoReplica => &["replication"],
            _ => &[],
        };
        commands.extend(sections.iter().map(|section| redis::cmd("INFO").arg(section).take()));

        let (mut replies, mut replication) = self.send_for(commands, demand.replicas()).await?;
        if !sections.is_empty() {
            let replicas = Facts::read(replies.drain(calls..)).replicas;
            self.count_replicas(|known| known.facts.replicas = replicas);
            let needed = self.demand().replicas();
            if matches!(replication, Replication::Enough) && needed > demand.replicas() {
                // A WAIT covers all that its connection has written.
                (_, replication) = self.send_for(Vec::new(), needed).await?;
            }
        }
        if matches!(replication, Replication::Enough) && self.standing.lock().is_in_doubt() {
            replication = Replication::Doubted;
        }
        Ok((replies, replication))
    }

    /// Sends commands that this many replicas have to acknowledge.
    async fn send_for(
        &self,
        commands: Vec<Cmd>,
        replicas: usize,
    ) -> RedisResult<(Vec<Value>, Replication)> {
        if replicas == 0 {
            return Ok((self.channel.send_all(commands).await?, Replication::Enough));
        }
        let (replies, wait) = self.channel.send_and_wait(commands, replicas).await?;
        Ok((replies, self.read_wait(wait, replicas)))
    }

    fn read_wait(&self, reply: Value, needed: usize) -> Replication {
        let count = match reply {
            Value::Int(count) => count as usize,
            Value::ServerError(cause) => return self.read_refused_wait(cause),
            _ => return Replication::Failed(error::malformed()),
        };
        self.standing.lock().waited(needed, count, Instant::now());
        if count >= needed {
            return Replication::Enough;
        }
        self.known.lock().has_hidden_replica = count > 0;
        self.context.alarm.notify_one();
        Replication::Failed(StoreError::transient(format!(
            "{count} Redis replicas acknowledged within {REPLICA_TIME_LIMIT} ms, and a lock needs \
             {needed} (the URL parameter `replicas` sets the number)"
        )))
    }

    fn read_refused_wait(&self, cause: ServerError) -> Replication {
        let lacks_it = error::is_lacking(&cause);
        let error = error::because("Redis refused WAIT", cause.into());
        if !lacks_it || self.context.replicas.is_some() {
            return Replication::Failed(error);
        }
        if self.standing.lock().cannot_wait() {
            tracing::warn!(
                %error,
                "grants do not wait for replicas, so a failover may lose some: after one, nothing \
                 is granted for a lease"
            );
        }
        Replication::Enough
    }

    pub(super) fn demand(&self) -> Demand {
        self.standing.lock().demand(Instant::now())
    }

    /// Whether this many replicas, and all that grants need, kept up when they were last counted.
    pub fn has_replicas(&self, count: usize) -> bool {
        self.standing.lock().has_replicas(count)
    }

    /// Counts under the lock of the `change`, so that an older reply cannot take this one's place.
    fn count_replicas(&self, change: impl FnOnce(&mut Known)) {
        let mut known = self.known.lock();
        change(&mut known);
        let mut replicas = known.facts.replicas;
        if known.has_hidden_replica && known.facts.hides_replicas() {
            (replicas.attached, replicas.prompt) = (1, 1);
        }
        self.standing.lock().counted(replicas, Instant::now());
    }
}

fn refuse_replica(facts: &Facts) -> Result<(), StoreError> {
    match facts.is_replica {
        true => Err(StoreError::transient("this Redis server is a replica, not the primary")),
        false => Ok(()),
    }
}
