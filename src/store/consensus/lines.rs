//! Turns a locker's operations into rounds of steps, and follows the lines that it waits in.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::{try_join, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Change, Node, Nodes, Step, holders,
    note::Note,
    standings::{Standings, Verdict},
};
use crate::store::{
    Action, Capabilities, ClaimId, Holder, HolderReport, Inspection, KeyReport, Listener, Mode, Op,
    Page, Reply, Signal, Store, StoreError, async_trait,
    plumbing::{Ended, Notes, keep_subscribed, trial},
};

/// How often a followed line is checked for waiters. It outlives a turn, so a hot key keeps its
/// watch.
const LINGER: Duration = Duration::from_secs(1);

type Replies = Vec<Result<Reply, StoreError>>;

pub(in crate::store) struct Lines<N> {
    pub nodes: Arc<N>,
    standings: Arc<Mutex<Standings>>,
    notes: Notes,
}

#[async_trait]
impl<N: Nodes> Store for Lines<N> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_batch: N::MAX_STEPS,
            max_in_flight: N::MAX_IN_FLIGHT,
            reports: true,
            ..Capabilities::default()
        }
    }

    async fn check(&self) -> Result<(), StoreError> {
        trial(self).await
    }

    async fn apply(&self, mut batch: &[Op]) -> Result<Replies, StoreError> {
        self.notes.cover(batch);
        let handed_over = Instant::now();
        let mut replies = Vec::with_capacity(batch.len());
        while !batch.is_empty() {
            let mut claims = HashSet::new();
            let distinct = batch.iter().take(N::MAX_STEPS).take_while(|op| claims.insert(op.claim));
            let (ops, rest) = batch.split_at(distinct.count());
            replies.extend(self.run_rounds(ops, handed_over).await?);
            batch = rest;
        }
        Ok(replies)
    }

    async fn listen(&self, listener: Listener) {
        self.nodes.note_lease(listener.lease());
        self.standings.lock().listeners.add(listener.clone());
        let instance = listener.instance();
        let compose = || {
            let grants = self.standings.lock().grants_of(instance);
            Note::write(listener.owner(), grants)
        };
        self.notes.keep_written(compose, |note| self.nodes.write_note(instance, note)).await;
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.describe(name).await.map(Inspection::from)
    }

    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        let line = self.nodes.read(name).await?;
        let describe = |&Node { claim, mode, .. }: &Node| async move {
            let (lease_left, note) =
                try_join(self.nodes.lease_left(name, claim), self.nodes.read_note(claim.instance))
                    .await?;
            let note = note.and_then(|json| Note::read(&json));
            Ok::<_, StoreError>(HolderReport {
                holder: Holder { instance: Some(claim.instance), mode, lease_left },
                owner: note.as_ref().map(Note::owner),
                held_for: note.and_then(|note| note.age_of(claim)),
            })
        };
        let holders = try_join_all(holders(&line).iter().map(describe)).await?;
        Ok(KeyReport { name: name.into(), waiting: line.len() - holders.len(), holders })
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        self.nodes.list(prefix, cursor, limit.max(1)).await
    }

    async fn guarantees(&self) -> Result<Vec<String>, StoreError> {
        let members = self.nodes.members().await?;
        let availability = match members.saturating_sub(1) / 2 {
            0 => "Locks are unavailable while any member is down. Three survive the loss of one."
                .into(),
            spare => format!("Locks go on with up to {spare} of the {members} members down."),
        };
        Ok(vec![
            "A quorum commits every grant, so no crash or failover gives a key two holders.".into(),
            availability,
            "A restored snapshot sets fences back: stop all instances, and set `fence_floor`."
                .into(),
        ])
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        let line = self.nodes.read(name).await?;
        let ops: Vec<_> = holders(&line).iter().map(|node| withdrawal(name, node.claim)).collect();
        self.apply(&ops).await?;
        let standings = self.standings.lock();
        ops.iter().for_each(|op| standings.signal(op.claim, Signal::Check(op.claim)));
        Ok(ops.len())
    }
}

impl<N: Nodes> Lines<N> {
    pub fn new(nodes: Arc<N>, standings: Arc<Mutex<Standings>>) -> Self {
        Self { nodes, standings, notes: Notes::default() }
    }

    /// Runs rounds until each operation has its reply. Most need one.
    async fn run_rounds(&self, ops: &[Op], handed_over: Instant) -> Result<Replies, StoreError> {
        let mut replies = vec![Ok(Reply::Absent); ops.len()];
        let (mut open, mut steps): (Vec<_>, Vec<Step>) = {
            let mut standings = self.standings.lock();
            ops.iter().map(|op| standings.first_step(op)).enumerate().unzip()
        };
        while !steps.is_empty() {
            let mut round = self.nodes.run(&steps).await?;
            let mut standings = self.standings.lock();
            let mut next = (Vec::new(), Vec::new());
            for ((index, step), kept) in open.into_iter().zip(steps).zip(round.kept) {
                if let Some(error) = round.declined.remove(&step.op.claim) {
                    replies[index] = Err(error);
                    continue;
                }
                let found = kept.zip(round.lines.get_mut(step.op.name()));
                match standings.judge(step, found, handed_over)? {
                    Verdict::Reply(reply) => replies[index] = Ok(reply),
                    Verdict::Then(step) => next.extend([(index, step)]),
                }
            }
            for name in standings.take_lines_to_follow() {
                tokio::spawn(follow(self.nodes.clone(), self.standings.clone(), name));
            }
            (open, steps) = next;
        }
        Ok(replies)
    }
}

impl<'a> Step<'a> {
    pub fn remove(op: &'a Op) -> Self {
        Self { op, change: Change::Remove, granted: false }
    }
}

pub(in crate::store) fn withdrawal(name: &str, claim: ClaimId) -> Op {
    Op::new(Action::Withdraw, name, claim, Mode::Exclusive, Duration::ZERO)
}

/// Follows one line for as long as a claim of this store waits in it.
async fn follow<N: Nodes>(nodes: Arc<N>, standings: Arc<Mutex<Standings>>, name: String) {
    let report = |line: &[Node]| standings.lock().line_changed(&name, line);
    let following = keep_subscribed(|| async {
        let outcome = nodes.follow(&name, &report).await;
        standings.lock().line_lost(&name);
        // The waiters' own renewals meet the same failure, and report it.
        outcome.map_or_else(Ended::Failed, |()| Ended::Cut)
    });
    let idle = async {
        sleep(LINGER).await;
        while !standings.lock().unfollow_if_idle(&name) {
            sleep(LINGER).await;
        }
    };
    tokio::select! {
        _ = following => {}
        () = idle => {}
    }
}
