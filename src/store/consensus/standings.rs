//! What this process knows of its own claims, and what it concludes from a line. No I/O.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{Change, Kept, Node, Step, holders};
use crate::store::{
    Action, ClaimId, InstanceId, Op, Reply, Signal, StoreError, plumbing::Listeners,
};

/// Waiters on further keys are left to the locker's retries.
const MAX_FOLLOWED: usize = 1024;
const GRANT_LIMIT: u64 = 1 << 53;
/// Longer than a locker resends an operation that failed.
const REFUSAL_MEMORY: Duration = Duration::from_mins(10);

#[derive(Default)]
pub(in crate::store) struct Standings {
    placed: HashMap<ClaimId, Standing>,
    /// Claims being taken back. The removal may land late, so a repeat must not be granted.
    refused: HashMap<ClaimId, (Reply, Instant)>,
    /// How many claims are known when those that ran out are next forgotten.
    next_sweep: usize,
    followed: HashMap<String, Followed>,
    to_follow: Vec<String>,
    pub listeners: Listeners,
}

#[derive(Clone, Copy)]
struct Standing {
    place: u64,
    grant: u64,
    granted_at: Option<SystemTime>,
    until: Instant,
    until_if_granted: Instant,
}

struct Followed {
    line: Vec<Node>,
    needed_until: Instant,
}

pub(in crate::store) enum Verdict<'a> {
    Reply(Reply),
    Then(Step<'a>),
}

impl Standings {
    pub fn first_step<'a>(&mut self, op: &'a Op) -> Step<'a> {
        if op.action == Action::Withdraw || self.refused.contains_key(&op.claim) {
            self.placed.remove(&op.claim);
            return Step::remove(op);
        }
        // ZooKeeper's places start over, so a claim's second node could pass for its first. A known
        // claim therefore gets no second one, and a line that shows an earlier one is dropped.
        let known = self.placed.get(&op.claim);
        if op.action != Action::Renew && known.is_none() {
            if let Some(followed) = self.followed.get_mut(op.name())
                && followed.line.iter().any(|node| node.claim == op.claim)
            {
                followed.line.clear();
            }
            return Step { op, change: Change::Place, granted: false };
        }
        let change = Change::Extend(known.map(|known| known.until));
        Step { op, change, granted: known.is_some_and(|known| known.granted_at.is_some()) }
    }

    /// Decides what follows from a step that left its claim in this line, or nowhere.
    pub fn judge<'a>(
        &mut self,
        step: Step<'a>,
        found: Option<(Kept, &mut Vec<Node>)>,
        handed_over: Instant,
    ) -> Result<Verdict<'a>, StoreError> {
        let op = step.op;
        let Some((kept, line)) = found else {
            self.placed.remove(&op.claim);
            let refusal = self.refused.remove(&op.claim).map(|(refusal, _)| refusal);
            let placing = matches!(op.action, Action::Try | Action::Queue);
            return Ok(Verdict::Reply(refusal.filter(|_| placing).unwrap_or(Reply::Absent)));
        };
        if self.refused.contains_key(&op.claim) {
            return Ok(Verdict::Then(Step::remove(op)));
        }
        self.sweep();

        let known = self.placed.get(&op.claim).filter(|known| known.place == kept.node.place);
        let followed = self.followed.get(op.name()).map_or(&[][..], |followed| &followed.line);
        // A watch can be ahead of a reply.
        let granted = known.is_some_and(|known| known.granted_at.is_some())
            || holders(line).contains(&kept.node)
            || holders(followed).contains(&kept.node);

        if !granted && known.is_none() && step.change == Change::Place {
            let busy = (op.action == Action::Try).then_some(Reply::Absent);
            if let Some(refusal) = op.mode.mismatch(line[0].mode).or(busy) {
                line.retain(|node| *node != kept.node);
                self.refused.insert(op.claim, (refusal, Instant::now() + REFUSAL_MEMORY));
                return Ok(Verdict::Then(Step::remove(op)));
            }
        }

        let grant = known.map_or(kept.grant, |known| known.grant);
        if grant >= GRANT_LIMIT {
            return Err(StoreError::permanent("the store's counter has outgrown a 64-bit fence"));
        }
        let until = known.map_or(kept.until, |known| known.until.max(kept.until));
        let granted_at =
            known.and_then(|it| it.granted_at).or_else(|| granted.then(SystemTime::now));
        self.placed.insert(
            op.claim,
            Standing {
                place: kept.node.place,
                grant,
                granted_at,
                until,
                until_if_granted: kept.until_if_granted,
            },
        );

        let extend = Step { op, change: Change::Extend(None), granted };
        let asked_before = step.change != Change::Place && step.granted == granted;
        let valid_for = kept.until.saturating_duration_since(handed_over);
        Ok(if kept.lease < extend.lease() && !asked_before {
            Verdict::Then(extend)
        } else if !granted {
            let will_wake =
                self.follow(op.name(), until) && self.listeners.contains(op.claim.instance);
            Verdict::Reply(Reply::Waiting { valid_for, will_wake })
        } else if kept.node.mode.downgrades_to(op.mode) {
            Verdict::Then(Step { op, change: Change::Share(kept.node), granted })
        } else {
            Verdict::Reply(Reply::Granted { grant, valid_for })
        })
    }

    /// Wakes the claims that a committed state of a followed line grants, or no longer holds.
    pub fn line_changed(&mut self, name: &str, line: &[Node]) {
        let Some(followed) = self.followed.get_mut(name) else { return };
        let before = std::mem::replace(&mut followed.line, line.to_vec());
        let present: HashSet<_> = line.iter().map(|node| node.claim).collect();
        for Node { claim, .. } in before {
            if !present.contains(&claim) && self.placed.contains_key(&claim) {
                self.signal(claim, Signal::Check(claim));
            }
        }
        for &Node { claim, place, .. } in holders(line) {
            if let Some(known) = self.placed.get_mut(&claim)
                && known.place == place
                && known.granted_at.is_none()
            {
                known.granted_at = Some(SystemTime::now());
                // Past its validity the node may be gone, and that news still on its way.
                let (now, grant) = (Instant::now(), known.grant);
                let signal = if known.until <= now {
                    Signal::Check(claim)
                } else if known.until < known.until_if_granted {
                    known.until = known.until_if_granted;
                    Signal::Leased { claim, grant, valid_for: known.until - now }
                } else {
                    Signal::Granted { claim, grant }
                };
                self.signal(claim, signal);
            }
        }
    }

    /// Drops what was known of a line whose changes no longer arrive.
    pub fn line_lost(&mut self, name: &str) {
        if let Some(followed) = self.followed.get_mut(name) {
            followed.line.clear();
        }
    }

    /// Whether a reply or a signal has promised that the claim still lasts.
    #[cfg(feature = "zookeeper")]
    pub fn is_promised(&self, claim: ClaimId) -> bool {
        self.placed.get(&claim).is_some_and(|known| known.until > Instant::now())
    }

    /// An instance's live grants, each with the time when it learnt of it.
    pub fn grants_of(&self, instance: InstanceId) -> Vec<(SystemTime, ClaimId)> {
        let now = Instant::now();
        let live = self.placed.iter().filter(|(id, it)| id.instance == instance && it.until > now);
        live.filter_map(|(&claim, known)| Some((known.granted_at?, claim))).collect()
    }

    pub fn signal(&self, claim: ClaimId, signal: Signal) {
        self.listeners.send(claim.instance, signal);
    }

    /// The lines that got a waiter and that nothing follows yet.
    pub fn take_lines_to_follow(&mut self) -> Vec<String> {
        std::mem::take(&mut self.to_follow)
    }

    pub fn unfollow_if_idle(&mut self, name: &str) -> bool {
        let idle = self.followed.get(name).is_none_or(|line| line.needed_until <= Instant::now());
        if idle {
            self.followed.remove(name);
        }
        idle
    }

    /// Asks for a line to be followed, and says whether it will be.
    fn follow(&mut self, name: &str, until: Instant) -> bool {
        if let Some(followed) = self.followed.get_mut(name) {
            followed.needed_until = followed.needed_until.max(until);
        } else if self.followed.len() < MAX_FOLLOWED {
            self.followed.insert(name.into(), Followed { line: Vec::new(), needed_until: until });
            self.to_follow.push(name.into());
        } else {
            return false;
        }
        true
    }

    /// Forgets claims that ran out without a withdrawal, each time their number may have doubled.
    fn sweep(&mut self) {
        if self.placed.len() + self.refused.len() > self.next_sweep {
            let now = Instant::now();
            self.placed.retain(|_, known| known.until > now);
            self.refused.retain(|_, (_, until)| *until > now);
            self.next_sweep = 2 * (self.placed.len() + self.refused.len()) + 64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Listener, Mode};

    #[tokio::test(start_paused = true)]
    async fn news_of_a_grant_that_comes_after_the_lease_is_only_a_hint() {
        let node = |serial| {
            let claim = ClaimId { instance: InstanceId(serial), serial };
            Node { claim, mode: Mode::Exclusive, place: serial }
        };
        let (holder, waiter, lease) = (node(1), node(2), Duration::from_secs(1));
        let claim = waiter.claim;
        for (delay, expected) in
            [(lease / 2, Signal::Granted { claim, grant: 7 }), (lease, Signal::Check(claim))]
        {
            let mut standings = Standings::default();
            let (listener, mut signals) = Listener::new(claim.instance, lease);
            standings.listeners.add(listener);
            assert_eq!(signals.try_recv(), Ok(Signal::CheckAll));
            let (op, now) =
                (Op::new(Action::Queue, "key", claim, waiter.mode, lease), Instant::now());
            let kept = Kept {
                node: waiter,
                grant: 7,
                lease,
                until: now + lease,
                until_if_granted: now + lease,
            };
            let step = standings.first_step(&op);
            standings.judge(step, Some((kept, &mut vec![holder, waiter])), now).unwrap();

            tokio::time::advance(delay).await;
            standings.line_changed("key", &[waiter]);
            assert_eq!(signals.try_recv(), Ok(expected));
        }
    }
}
