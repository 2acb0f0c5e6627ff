//! The calls of `admin.lua`: health, the watch for lost data, inspection and forced release.

use std::time::Duration;

use futures_util::future::join_all;
use redis::{Value, from_redis_value};
use tokio::time::{sleep, timeout};

use super::{
    RedisStore,
    call::{ADMIN, Call, Effect, Slot},
    error,
};
use crate::store::{ClaimId, Holder, Inspection, StoreError};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const WATCH_TIME_LIMIT: Duration = Duration::from_secs(3);
const SLOTS_AT_ONCE: usize = 128;

#[derive(Clone, Copy)]
pub(super) enum Request {
    Watch,
    Check,
    Inspect,
    Release,
}

impl RedisStore {
    /// Notices, even while no lock is asked for, a cut connection, a failover, new replicas, a
    /// change of eviction policy and a loss of data.
    pub(super) async fn watch(&self) {
        loop {
            sleep(WATCH_INTERVAL).await;
            // The locker reports failures when its own calls meet them.
            let _ = timeout(WATCH_TIME_LIMIT, self.probe(Request::Watch)).await;
            let _ = timeout(WATCH_TIME_LIMIT, self.close_lost_slots()).await;
        }
    }

    /// Examines every primary.
    pub(super) async fn probe(&self, request: Request) -> Result<(), StoreError> {
        let probes = self.topology.sample_slots().await?.into_iter().map(|slot| async move {
            self.topology.review(slot).await?;
            self.ask(request, slot, None).await.map(drop)
        });
        join_all(probes).await.into_iter().collect()
    }

    /// Starts the wait in all the slots of a server that lost its data. Otherwise each would start
    /// its own when it is next used, which may be hours later.
    async fn close_lost_slots(&self) -> Result<(), StoreError> {
        for slots in self.history.suspects().chunks(SLOTS_AT_ONCE) {
            let call = |&slot| self.admin_call(Request::Watch, slot, None);
            let calls: Vec<_> = slots.iter().map(call).collect();
            let answers = self.topology.run(&Vec::from_iter(&calls)).await?;
            for (call, answer) in calls.iter().zip(answers) {
                if answer.is_ok_and(|answer| self.read(call, &answer).is_ok()) {
                    self.history.clear_suspect(call.slot);
                }
            }
        }
        Ok(())
    }

    pub(super) async fn report(
        &self,
        request: Request,
        name: &str,
    ) -> Result<Inspection, StoreError> {
        let report = self.ask(request, self.topology.slot_of(name), Some(name)).await?;
        let (waiting, mode, holders): (usize, String, Vec<(String, i64)>) =
            from_redis_value(Value::Array(report)).map_err(|_| error::malformed())?;
        let mode = mode.parse().map_err(|_| error::malformed())?;
        let holder = |(id, millis): (String, i64)| Holder {
            instance: id.parse().ok().map(|id: ClaimId| id.instance),
            mode,
            lease_left: millis.try_into().ok().map(Duration::from_millis),
        };
        Ok(Inspection { holders: holders.into_iter().map(holder).collect(), waiting })
    }

    async fn ask(
        &self,
        request: Request,
        slot: Slot,
        name: Option<&str>,
    ) -> Result<Vec<Value>, StoreError> {
        let call = self.admin_call(request, slot, name);
        let answer = self.topology.run(&[&call]).await?.pop().ok_or_else(error::malformed)??;
        let rest = self.read(&call, &answer)?;
        answer.acknowledged()?;
        Ok(rest.to_vec())
    }

    pub(super) fn admin_call(&self, request: Request, slot: Slot, name: Option<&str>) -> Call {
        let (action, effect) = match request {
            // Only a counter that was there can be missed, so the first watch writes one.
            Request::Watch if self.history.has_seen(slot) => ("watch", Effect::Plain),
            Request::Watch | Request::Check => ("check", Effect::Grants),
            Request::Inspect => ("inspect", Effect::Plain),
            // A second run would remove the waiter that the first one let in.
            Request::Release => ("release", Effect::Once),
        };
        let mut call = Call::new(&ADMIN, slot, effect, name.into_iter());
        self.history.brief(&mut call);
        call.command.arg(action);
        call
    }
}
