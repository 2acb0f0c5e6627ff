//! What the votes on one step amount to.

use super::{
    ballot::{Vote, Votes},
    round::Round,
};
use crate::store::{Action, StoreError};

pub(super) enum Verdict {
    Won {
        slot: u32,
    },
    Refused,
    Mismatch {
        permits: u32,
    },
    /// Too few nodes could say.
    Unknown,
}

impl Round<'_, Votes> {
    /// `None` while the answers that are still out can change it.
    pub(super) fn verdict(&self, step: usize, action: Action) -> Option<Verdict> {
        let (mut yes, mut no, mut mismatches, mut size) = (0, 0, 0, 0);
        let (mut most_for_a_slot, votes) = (0, self.successes().map(|votes| &votes.each[step]));
        for vote in votes.clone() {
            match *vote {
                Vote::Yes { slot } => {
                    let agreeing = votes.clone().filter(|vote| vote.is_yes_for(slot)).count();
                    if agreeing >= self.quorum() {
                        return Some(Verdict::Won { slot });
                    }
                    (yes, most_for_a_slot) = (yes + 1, most_for_a_slot.max(agreeing));
                }
                Vote::No => no += 1,
                Vote::Mismatch { permits } => (mismatches, size) = (mismatches + 1, permits),
                Vote::Failed(_) => {}
            }
        }
        let out = self.answers().iter().filter(|answer| answer.is_none()).count();
        if most_for_a_slot + out >= self.quorum() {
            return None;
        }
        // A try is refused by any split of a majority. A hold is lost only when it cannot have one.
        let (counted, needed) = match action {
            Action::Try | Action::Queue => (yes + no + mismatches, self.quorum()),
            Action::Renew | Action::Withdraw => (no, self.answers().len() - self.quorum() + 1),
        };
        if counted < needed {
            return (counted + out < needed).then_some(Verdict::Unknown);
        }
        Some(if mismatches > no { Verdict::Mismatch { permits: size } } else { Verdict::Refused })
    }

    /// Whether a majority that holds the claim has a counter that `counter_fits`.
    pub(super) fn is_backed(&self, step: usize, counter_fits: impl Fn(&Votes) -> bool) -> bool {
        let backers = self.successes().filter(|votes| votes.each[step].is_yes_for(0));
        backers.filter(|votes| counter_fits(votes)).count() >= self.quorum()
    }

    pub(super) fn vote_of(&self, node: usize, step: usize) -> Option<&Vote> {
        Some(&self.answers()[node].as_ref()?.as_ref().ok()?.each[step])
    }

    /// Why a step's verdict is unknown.
    pub(super) fn failure_of(&self, step: usize) -> StoreError {
        self.no_quorum(|answer| match answer.as_ref().map(|votes| &votes.each[step]) {
            Err(failure) | Ok(Vote::Failed(failure)) => Some(failure),
            Ok(_) => None,
        })
    }

    /// Fails if one server has answered under two addresses, which would give it two votes.
    pub(super) fn require_distinct_servers(&self) -> Result<(), StoreError> {
        let run_id = |node: usize| {
            let votes = self.answers()[node].as_ref()?.as_ref().ok()?;
            Some(&votes.run_id).filter(|id| !id.is_empty())
        };
        for second in (0..self.answers().len()).filter(|&node| run_id(node).is_some()) {
            if let Some(first) = (0..second).find(|&first| run_id(first) == run_id(second)) {
                return Err(StoreError::permanent(format!(
                    "the Redlock nodes {} and {} are one server, and must be independent",
                    self.address(first),
                    self.address(second),
                )));
            }
        }
        Ok(())
    }
}

impl Vote {
    pub(super) fn is_yes_for(&self, wanted: u32) -> bool {
        matches!(*self, Vote::Yes { slot } if slot == wanted)
    }
}
