//! What kind of server this is: from `INFO` where that tells, and otherwise by trying.

use redis::{Cmd, InfoDict, Value, from_redis_value};

use super::{Slot, channel::Channel, error, standing::Replicas};
use crate::store::StoreError;

const REACH: &str = include_str!("lua/reach.lua");
/// How long a replica that `INFO` does not clearly show has to show itself, in milliseconds.
const TRIAL_TIME_LIMIT: u64 = 250;

/// Which keys one script may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Any.
    Whole,
    /// Any that it declares.
    Declared,
    /// Those that it declares, in one slot.
    BySlot,
    /// Any in the slots of this node of a cluster.
    AcrossSlots,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    Never,
    /// Only keys with an expiry, or the server does not say.
    Possible,
    /// Also keys without one, unless they are kept in use.
    OfAnyKey,
}

/// What `INFO` says. Any part of it may be missing, or the whole.
#[derive(Clone)]
pub struct Facts {
    /// Changes when the server restarts, or another takes its place.
    pub run_id: Option<String>,
    pub is_sentinel: bool,
    pub is_in_cluster: bool,
    pub is_replica: bool,
    /// Whether it took over from another primary.
    pub was_promoted: bool,
    pub keeps_a_log: bool,
    pub eviction: Eviction,
    pub replicas: Replicas,
    /// How many more are listed that may be replicas, or backup tools. `None` if nothing is listed.
    pub doubtful: Option<usize>,
}

impl Facts {
    pub async fn ask(channel: &Channel) -> Result<Self, StoreError> {
        match channel.send(&redis::cmd("INFO")).await.map_err(error::explain)? {
            Value::ServerError(cause) if !error::is_lacking(&cause) => {
                Err(error::explain(cause.into()))
            }
            reply => Ok(Self::read([reply])),
        }
    }

    /// Reads the replies to `INFO`, whole or by section.
    pub fn read(replies: impl IntoIterator<Item = Value>) -> Self {
        let sections = replies.into_iter().flat_map(from_redis_value::<String>);
        let info = InfoDict::new(&String::from_iter(sections));
        let field = |name: &str| info.get::<String>(name).unwrap_or_default();
        let listed = info.get::<usize>("connected_slaves");
        let (mut replicas, mut doubtful) = (Replicas::default(), 0);
        for line in (0..listed.unwrap_or(0)).map(|index| field(&format!("slave{index}"))) {
            let part = |name| line.split(',').find_map(|part| part.strip_prefix(name));
            match (part("state="), part("port=")) {
                (None, _) | (Some("online"), Some("0")) => doubtful += 1,
                (Some("online"), _) => {
                    replicas.add(part("lag=").and_then(|lag| lag.parse().ok()).unwrap_or(0));
                }
                _ => {}
            }
        }
        let arrivals =
            Option::zip(info.get::<u64>("sync_full"), info.get::<u64>("sync_partial_ok"));
        if let Some((full, partial)) = arrivals {
            // `CONFIG RESETSTAT` leaves fewer arrivals than replicas.
            replicas.departures = (full + partial).wrapping_sub(listed.unwrap_or(0) as u64);
        }
        Self {
            run_id: info.get("run_id"),
            is_sentinel: info.contains_key(&"sentinel_masters"),
            is_in_cluster: field("cluster_enabled") == "1",
            is_replica: field("role") == "slave",
            was_promoted: field("master_replid2").contains(|digit| digit != '0'),
            keeps_a_log: field("aof_enabled") == "1",
            // Whatever `maxmemory` is, since that can change under a hold.
            eviction: match &*field("maxmemory_policy") {
                "noeviction" => Eviction::Never,
                policy if policy.starts_with("allkeys") => Eviction::OfAnyKey,
                _ => Eviction::Possible,
            },
            replicas,
            doubtful: listed.map(|_| doubtful),
        }
    }

    /// Whether only a `WAIT` can tell if there is a replica.
    pub fn hides_replicas(&self) -> bool {
        self.replicas.attached == 0 && self.doubtful != Some(0)
    }
}

/// Whether a replica acknowledges a write.
pub async fn try_replica(channel: &Channel, slot: Slot) -> Result<bool, StoreError> {
    let write = redis::cmd("SET").arg(slot.key("_trial")).arg("").arg("PX").arg(1).take();
    let wait = redis::cmd("WAIT").arg(1).arg(TRIAL_TIME_LIMIT).take();
    let replies = channel.send_all([write, wait]).await.map_err(error::explain)?;
    Ok(matches!(replies[..], [_, Value::Int(1..)]))
}

/// Tries a server that is no part of a cluster.
pub async fn try_shape(channel: &Channel) -> Result<Shape, StoreError> {
    let spread = Vec::from_iter((0..16).map(|number| Slot::WHOLE.key(&format!("_{number}"))));
    let [counter, line] = ["_grants", "_line:"].map(|kind| Slot::WHOLE.key(kind));
    let replies = channel.send_all([reach(&spread, &[]), reach(&[counter], &[line])]).await;
    match &replies.map_err(error::explain)?[..] {
        [refusal, _] if error::is_across_slots(refusal) => Ok(Shape::BySlot),
        [Value::ServerError(cause), _] => Err(error::explain(cause.clone().into())),
        [_, Value::ServerError(_)] => Ok(Shape::Declared),
        _ => Ok(Shape::Whole),
    }
}

/// Tries a node of a cluster, on some of its slots.
pub async fn try_cluster_shape(channel: &Channel, slots: &[Slot]) -> Result<Shape, StoreError> {
    let counters = Vec::from_iter(slots.iter().map(|slot| slot.key("_grants")));
    Ok(match channel.send(&reach(&[], &counters)).await.map_err(error::explain)? {
        Value::ServerError(_) => Shape::BySlot,
        _ => Shape::AcrossSlots,
    })
}

fn reach(declared: &[String], undeclared: &[String]) -> Cmd {
    redis::cmd("EVAL").arg(REACH).arg(declared.len()).arg(declared).arg(undeclared).take()
}
