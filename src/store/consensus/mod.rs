//! What etcd and ZooKeeper share: a line of claims kept as one node for each claim.
//!
//! Neither store runs logic of ours. They order the nodes, and each instance reads the line and
//! applies the claim rule itself. That is sound because what stands ahead of a claim can only leave
//! or turn from exclusive to shared: a claim seen granted in any committed state stays granted for
//! as long as its node exists.

#[cfg_attr(
    not(any(feature = "etcd", feature = "zookeeper-tls")),
    allow(dead_code, reason = "no TLS")
)]
mod cluster;
mod lines;
mod note;
mod standings;

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

pub(super) use self::{cluster::Cluster, lines::Lines};
#[cfg(feature = "zookeeper")]
pub(super) use self::{lines::withdrawal, standings::Standings};
use super::{ClaimId, InstanceId, Mode, Op, Page, StoreError, async_trait};

/// The nodes of one store.
#[async_trait]
pub(super) trait Nodes: Send + Sync + 'static {
    /// The most steps in one round.
    const MAX_STEPS: usize;
    /// The most rounds at once.
    const MAX_IN_FLIGHT: usize;

    /// Takes the steps in order, each on a different claim, then reads the lines of the claims that
    /// stay. Succeeds only if a quorum was there after the call began.
    async fn run(&self, steps: &[Step<'_>]) -> Result<Round, StoreError>;

    /// Reads a line as a quorum has it.
    async fn read(&self, name: &str) -> Result<Vec<Node>, StoreError>;

    /// Reports a line now and after each change, until changes can no longer be followed.
    async fn follow(&self, name: &str, report: Report<'_>) -> Result<(), StoreError>;

    /// How long a claim lasts without renewal, if the store can tell.
    async fn lease_left(&self, _name: &str, _: ClaimId) -> Result<Option<Duration>, StoreError> {
        Ok(None)
    }

    /// As [`Store::list`](super::Store::list).
    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError>;

    /// Keeps an instance's note until that instance has been gone for a while.
    async fn write_note(&self, instance: InstanceId, note: String) -> Result<(), StoreError>;

    async fn read_note(&self, instance: InstanceId) -> Result<Option<Vec<u8>>, StoreError>;

    /// How many servers vote.
    async fn members(&self) -> Result<usize, StoreError>;

    /// Learns a locker's default lease.
    fn note_lease(&self, _lease: Duration) {}
}

pub(super) type Report<'a> = &'a (dyn Fn(&[Node]) + Sync);

/// One claim in a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Node {
    pub claim: ClaimId,
    pub mode: Mode,
    /// Orders the line.
    pub place: u64,
}

/// The granted front of a line.
pub(super) fn holders(line: &[Node]) -> &[Node] {
    &line[..Mode::granted_in(line.iter().map(|node| node.mode))]
}

/// One change to the node of an operation's claim. Any of them can be repeated.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub op: &'a Op,
    pub change: Change,
    /// Whether the claim is known to be granted.
    pub granted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "etcd"),
    allow(dead_code, reason = "ZooKeeper tracks these fields itself")
)]
pub(super) enum Change {
    Remove,
    /// Adds the node unless it is there, and may leave out a try that is sure to be refused.
    Place,
    /// Extends the node if it is there. It is known to last until the given time.
    Extend(Option<Instant>),
    /// Makes this exclusive node shared, in the same place.
    Share(Node),
}

impl Step<'_> {
    /// The lease that the step asks for. A claim that the store finds granted may get its full one.
    pub fn lease(&self) -> Duration {
        if self.granted { self.op.lease } else { self.op.waiting_lease() }
    }
}

/// What the store holds after a round of steps.
pub(super) struct Round {
    pub lines: HashMap<String, Vec<Node>>,
    /// For each step, its claim if that is in line.
    pub kept: Vec<Option<Kept>>,
    /// The claims that there was no room to place.
    pub declined: HashMap<ClaimId, StoreError>,
}

#[derive(Clone, Copy)]
pub(super) struct Kept {
    pub node: Node,
    /// Rises with each node that the store creates.
    pub grant: u64,
    /// The lease that the node was given.
    pub lease: Duration,
    /// The node is sure to last until then.
    pub until: Instant,
    /// And until then if it is granted in time, without another write.
    pub until_if_granted: Instant,
}
