//! What Redlock needs of a single server.

use std::{fmt::Display, sync::Arc};

use redis::{Cmd, Value};

use super::{
    RedisStore,
    call::{Call, Effect, Slot, VOTES},
    error,
    policy::Policy,
    topology::Topology,
    url::{Kind, RedisUrl},
};
use crate::store::{Action, Op, StoreError};

impl RedisStore {
    /// A store for each host of a Redlock URL, with its address.
    pub(in crate::store) fn for_each_host(url: &str) -> Result<Vec<(String, Self)>, StoreError> {
        let url = RedisUrl::parse(url)?;
        if url.kind != Kind::Redlock {
            return Err(StoreError::permanent("a Redlock URL starts with `redlock://`"));
        }
        let stores = url.servers.iter().map(|server| {
            let url = RedisUrl { kind: Kind::Single, servers: vec![server.clone()], ..url.clone() };
            let policy = Arc::new(Policy::new(url.replicas, url.allow_eviction, false));
            Ok((server.addr().to_string(), Self::new(Topology::new(&url, &policy)?, policy)))
        });
        stores.collect()
    }

    /// Runs `votes.lua` on operations with their terms, and the arguments of its own that `finish`
    /// adds. `read` gets the counter's last number and the script's own part of the reply.
    pub(in crate::store) async fn vote<'a, T>(
        &self,
        steps: impl ExactSizeIterator<Item = (&'a Op, impl PartialEq + Display)> + Clone,
        finish: impl FnOnce(&mut Cmd),
        read: impl FnOnce(u64, &[Value]) -> Option<T>,
    ) -> Result<T, StoreError> {
        let ops = steps.clone().map(|(op, _)| op);
        self.history.note_leases(ops.clone());
        let grants = ops.clone().any(|op| op.action != Action::Withdraw);
        let effect = if grants { Effect::Grants } else { Effect::Plain };
        let mut call = Call::new(&VOTES, Slot::default(), effect, ops.map(Op::name));
        self.history.brief(&mut call);
        call.add_batch(steps);
        finish(&mut call.command);

        let answer = self.topology.run(&[&call]).await?.pop().ok_or_else(error::malformed)??;
        let rest = self.read(&call, &answer)?;
        answer.acknowledged()?;
        let Some([Value::Int(last), ..]) = answer.value.as_sequence() else {
            return Err(error::malformed());
        };
        read(*last as u64, rest).ok_or_else(error::malformed)
    }

    /// Explains the failure of one operation in a script.
    pub(in crate::store) fn failure_in_script(message: &[u8]) -> StoreError {
        error::in_script(message)
    }
}
