//! Takes a batch through a vote, and follows it up: numbers grants, undoes minorities, repairs holds.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use tokio::time::Instant;

use super::{
    RedlockStore,
    ballot::{Ballot, Step, Vote, Votes},
    round::Round,
    tally::Verdict,
};
use crate::store::{Action, Mode, Op, Reply, StoreError};

/// The outcome of one step: its verdict or failure, and the number that a new grant gets.
type Outcome = (Result<Verdict, StoreError>, u64);

impl RedlockStore {
    pub(super) async fn apply_batch(
        &self,
        batch: &[Op],
    ) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        let places = |op: &Op| matches!(op.action, Action::Try | Action::Queue);
        if !self.has_surveyed() && batch.iter().any(places) {
            Box::pin(self.survey()).await?;
        }
        let mut replies = vec![Ok(Reply::Absent); batch.len()];
        let (positions, steps): (Vec<usize>, Vec<Step>) = {
            let (mut claims, now) = (self.claims.lock(), Instant::now());
            let steps = batch.iter().enumerate();
            steps.filter_map(|(position, op)| Some((position, claims.step_for(op, now)?))).unzip()
        };
        if steps.is_empty() {
            return Ok(replies);
        }
        let ballot = self.ballot(steps);
        let mut round = self.decide(&ballot).await?;
        let outcomes = self.number_grants(&ballot, &mut round).await?;

        // The lock is kept until the follow-ups are sent, so no repair comes after a withdrawal.
        let (mut claims, mut follow_ups) = (self.claims.lock(), Vec::new());
        for (index, (verdict, number)) in outcomes.into_iter().enumerate() {
            let (step, op) = (&ballot.steps[index], &batch[positions[index]]);
            let is_minority = match (step.op.action, &verdict) {
                (Action::Withdraw, _) | (_, Ok(Verdict::Won { .. })) => false,
                (Action::Renew, verdict) => verdict.is_ok(),
                (Action::Try | Action::Queue, _) => claims.abandon(op.claim, step),
            };
            if is_minority {
                follow_ups.push((index, step.with_action(Action::Withdraw)));
            }
            replies[positions[index]] = verdict.map(|verdict| match verdict {
                _ if step.op.action == Action::Withdraw => {
                    claims.forget(op.claim);
                    Reply::Absent
                }
                Verdict::Won { slot } => {
                    let Some(grant) = claims.confirm(op.claim, step, slot, number) else {
                        return Reply::Absent;
                    };
                    if step.op.action == Action::Renew {
                        let repair = Step { restores: true, ..step.with_action(Action::Try) };
                        follow_ups.push((index, repair));
                    }
                    Reply::Granted { grant, valid_for: op.lease }
                }
                Verdict::Mismatch { permits } => Reply::Mismatch { permits },
                Verdict::Refused | Verdict::Unknown => Reply::Absent,
            });
        }
        self.follow_up(&round, follow_ups);
        Ok(replies)
    }

    /// A ballot whose number is above every counter that this store has seen.
    pub(super) fn ballot(&self, steps: Vec<Step>) -> Arc<Ballot> {
        let now = Instant::now();
        let floor = self.voters.iter().map(|voter| voter.next_number(now)).max().unwrap_or(1);
        self.last_number.fetch_max(floor - 1, Relaxed);
        Arc::new(Ballot {
            steps,
            number: self.last_number.fetch_add(1, Relaxed) + 1,
            usual_lease: self.usual_lease.load(Relaxed),
            founders: self.founders.get().cloned().unwrap_or_default(),
        })
    }

    pub(super) fn put_to_all(&self, ballot: &Arc<Ballot>) -> Round<'_, Votes> {
        Round::start(&self.voters, |_, voter| Some(voter.vote(ballot.clone())))
    }

    /// Returns as soon as every step has its verdict.
    async fn decide(&self, ballot: &Arc<Ballot>) -> Result<Round<'_, Votes>, StoreError> {
        let mut round = self.put_to_all(ballot);
        let mut open = ballot.steps.iter().enumerate().peekable();
        round
            .until(|round| {
                let is_decided = |(index, step): &(usize, &Step)| {
                    round.verdict(*index, step.op.action).is_some()
                };
                while open.next_if(is_decided).is_some() {}
                open.peek().is_none()
            })
            .await;
        round.require_distinct_servers()?;
        Ok(round)
    }

    /// A grant's number must be above the counters of a majority that holds the claim, and then be
    /// on such a majority. The ballot's own number mostly is. If not, a second round raises them.
    async fn number_grants(
        &self,
        ballot: &Ballot,
        round: &mut Round<'_, Votes>,
    ) -> Result<Vec<Outcome>, StoreError> {
        let outcome = |(index, step): (usize, &Step)| match round.verdict(index, step.op.action) {
            Some(Verdict::Unknown) | None => (Err(round.failure_of(index)), 0),
            Some(verdict) => (Ok(verdict), ballot.number),
        };
        let mut outcomes: Vec<Outcome> = ballot.steps.iter().enumerate().map(outcome).collect();

        let rose_to_number = |votes: &Votes| {
            (votes.counter_before + 1..=votes.counter_after).contains(&ballot.number)
        };
        let (unnumbered, renewals): (Vec<usize>, Vec<Step>) = (ballot.steps.iter().enumerate())
            .filter(|(_, Step { op, .. })| (op.action, op.mode) == (Action::Try, Mode::Exclusive))
            .filter(|&(index, _)| matches!(outcomes[index].0, Ok(Verdict::Won { .. })))
            .filter(|&(index, _)| !round.is_backed(index, rose_to_number))
            .map(|(index, step)| (index, step.with_action(Action::Renew)))
            .unzip();
        if renewals.is_empty() {
            return Ok(outcomes);
        }
        let ballot = self.ballot(renewals);
        let round = Box::pin(self.decide(&ballot)).await?;
        for (renewal, index) in unnumbered.into_iter().enumerate() {
            outcomes[index] = match round.verdict(renewal, Action::Renew) {
                _ if round.is_backed(renewal, |votes| votes.counter_after >= ballot.number) => {
                    (Ok(Verdict::Won { slot: 0 }), ballot.number)
                }
                Some(Verdict::Refused) => (Ok(Verdict::Refused), 0),
                _ => (Err(round.failure_of(renewal)), 0),
            };
        }
        Ok(outcomes)
    }

    /// Sends each undoing and each repair to the nodes that may need it, and waits for none.
    fn follow_up(&self, round: &Round<'_, Votes>, mut follow_ups: Vec<(usize, Step)>) {
        if follow_ups.is_empty() {
            return;
        }
        follow_ups.sort_by_key(|(_, step)| step.restores);
        let template = self.ballot(Vec::new());
        Round::start(&self.voters, |node, voter| {
            let is_needed = |(index, step): &&(usize, Step)| match round.vote_of(node, *index) {
                Some(vote) if step.restores => !vote.is_yes_for(step.slot),
                Some(Vote::No | Vote::Mismatch { .. }) => false,
                Some(Vote::Yes { .. } | Vote::Failed(_)) | None => true,
            };
            let steps: Vec<_> =
                follow_ups.iter().filter(is_needed).map(|(_, step)| step.clone()).collect();
            let founders = template.founders.clone();
            (!steps.is_empty())
                .then(|| voter.vote(Arc::new(Ballot { steps, founders, ..*template })))
        });
    }
}
