//! The calls of `admin.lua`: the watch for lost data, inspection and forced release.

use std::{sync::Arc, time::Duration};

use redis::{FromRedisValue, Value, from_redis_value};

use super::{Answer, Call, Effect, Node, Script, Shape, Slot, View, error, script};
use crate::store::StoreError;

static ADMIN: Script = script!("lua/admin.lua" with
    load_clock = "lua/clock.lua",
    load_counter = "lua/counter.lua",
    load_record = "lua/record.lua",
    load_line = "lua/line.lua",
);

/// The most pages of the record of holds that one watch sweeps.
const SWEPT_PAGES: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Watch,
    Check,
    /// Grants nothing for so long.
    Close(Duration),
    Inspect,
    Release,
}

/// For how many milliseconds nothing is granted, the counter's age, the sweep's next cursor, and
/// how many records it dropped.
type Watched = (i64, u64, String, usize);

impl Request {
    /// `cursor` is where the sweep goes on.
    pub fn on_witness(self, view: &View<'_>, cursor: &str) -> Call {
        self.call(view, view.witness, None, cursor)
    }

    pub(super) fn on_key(self, view: &View<'_>, name: &str) -> Call {
        let slot = if view.witness == Slot::WHOLE { Slot::WHOLE } else { Slot::of(name) };
        let has_shard_record = view.records && view.shape == Shape::AcrossSlots;
        let record = if has_shard_record { view.witness.key("_holds") } else { String::new() };
        self.call(view, slot, Some(name), &record)
    }

    fn call(self, view: &View<'_>, slot: Slot, name: Option<&str>, detail: &str) -> Call {
        let (action, effect) = match self {
            Self::Watch => ("watch", Effect::Plain),
            Self::Check => ("check", Effect::Grants),
            Self::Close(_) => ("close", Effect::Plain),
            Self::Inspect => ("inspect", Effect::Plain),
            // A second run would remove the waiter that the first one let in.
            Self::Release => ("release", Effect::Once),
        };
        let mut call = Call::within(slot, &ADMIN, view, effect, name.into_iter());
        call.command.arg(action).arg(detail);
        if let Self::Close(lasting) = self {
            call.command.arg(lasting.as_millis() as u64);
        }
        call
    }
}

impl Answer {
    /// Reads the answer to a call on the witness: an error if its server grants nothing.
    pub fn is_open(&self) -> Result<(), StoreError> {
        match self.read::<Watched>()? {
            (0, ..) => Ok(()),
            (millis, ..) => Err(error::closed(millis)),
        }
    }

    pub(super) fn read<T: FromRedisValue>(&self) -> Result<T, StoreError> {
        from_redis_value(Value::Array(self.rest().to_vec())).map_err(|_| error::malformed())
    }
}

impl Node {
    /// When resharding gives the server another first slot, only the old one can show a loss.
    async fn follow_witness(self: &Arc<Self>) -> Result<(), StoreError> {
        let (old, new) = (*self.watched.lock(), self.authority.first_slot());
        if let Some(witness) = old.filter(|_| old != new) {
            let watch =
                |view: &View<'_>| vec![Request::Watch.on_witness(&View { witness, ..*view }, "0")];
            if let Some(Ok(answer)) = self.run_as_is(watch).await?.pop()
                && let (millis @ 1.., ..) = answer.read::<Watched>()?
            {
                let close = Request::Close(Duration::from_millis(millis as u64));
                self.run_as_is(|view| vec![close.on_witness(view, "0")]).await?;
            }
        }
        *self.watched.lock() = new;
        Ok(())
    }

    /// Looks for a loss of data, and sweeps the record of holds.
    pub(super) async fn watch(self: &Arc<Self>) -> Result<(), StoreError> {
        let standing = self.session().await?.standing.clone();
        self.follow_witness().await?;
        for _ in 0..SWEPT_PAGES {
            let (cursor, mut had_seen) = (self.upkeep.cursor.lock().clone(), false);
            let answers = self.run_as_is(|view| {
                had_seen = view.context.seen(view.witness) > 0;
                // Only a counter that was there can be missed. Writing also shows whether replicas
                // are back, and makes a replica that has missed renewals look behind.
                let standing = standing.lock();
                let writes = !had_seen || standing.is_short() || standing.is_orphaned();
                let request = if writes { Request::Check } else { Request::Watch };
                vec![request.on_witness(view, &cursor)]
            });
            let (_, age, next, dropped): Watched = match answers.await?.pop() {
                // The slot is on its way to another shard, which must not stop this one.
                Some(Err(error)) if error::is_moving(&error) => return Ok(()),
                answer => answer.ok_or_else(error::malformed)??.read()?,
            };
            let age = if had_seen { Duration::MAX } else { Duration::from_millis(age) };
            self.note_first_look(age).await;
            let is_done = dropped == 0 || next == "0";
            *self.upkeep.cursor.lock() = next;
            if is_done {
                break;
            }
        }
        Ok(())
    }
}
