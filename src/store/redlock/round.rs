//! One question put to all nodes at once.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    runtime::Handle,
    task::coop::unconstrained,
    time::{Instant, timeout_at},
};

use super::voter::Voter;
use crate::store::StoreError;

/// Calls that are still out when a round is dropped finish in the background, so that the slower
/// nodes hear of everything too.
pub(super) struct Round<'a, T: Send + 'static> {
    voters: &'a [Arc<Voter>],
    calls: FuturesUnordered<BoxFuture<'static, (usize, Result<T, StoreError>)>>,
    /// For each node, its answer if it has given one.
    answers: Vec<Option<Result<T, StoreError>>>,
}

impl<'a, T: Send + 'static> Round<'a, T> {
    /// Sends the calls before it returns, so that each node gets rounds in the order of their start.
    pub(super) fn start<F>(
        voters: &'a [Arc<Voter>],
        mut ask: impl FnMut(usize, Arc<Voter>) -> Option<F>,
    ) -> Self
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let calls = voters.iter().enumerate().filter_map(|(node, voter)| {
            Some(ask(node, voter.clone())?.map(move |answer| (node, answer)).boxed())
        });
        let answers = voters.iter().map(|_| None).collect();
        let mut round = Self { voters, calls: calls.collect(), answers };
        round.take_ready_answers();
        round
    }

    /// A majority of the configured nodes, however many of them can be reached.
    pub(super) fn quorum(&self) -> usize {
        self.voters.len() / 2 + 1
    }

    pub(super) fn answers(&self) -> &[Option<Result<T, StoreError>>] {
        &self.answers
    }

    pub(super) fn successes(&self) -> impl Iterator<Item = &T> + Clone {
        self.answers.iter().flatten().flatten()
    }

    /// Collects answers until `is_decided`, or until every node has answered or failed. Once a
    /// majority has answered, a node that has fallen silent counts as failed.
    pub(super) async fn until(&mut self, mut is_decided: impl FnMut(&Self) -> bool) {
        while !self.calls.is_empty() && !is_decided(self) {
            let next = match self.successes().count() < self.quorum() {
                true => self.calls.next().await,
                false => match timeout_at(self.all_silent_at(), self.calls.next()).await {
                    Ok(next) => next,
                    Err(_) if self.all_silent_at() > Instant::now() => continue,
                    Err(_) => return self.give_up_on_the_rest(),
                },
            };
            if let Some((node, answer)) = next {
                self.answers[node] = Some(answer);
            }
            self.take_ready_answers();
        }
    }

    /// Fails unless a majority has answered.
    pub(super) fn require_quorum(&self) -> Result<(), StoreError> {
        match self.successes().count() >= self.quorum() {
            true => Ok(()),
            false => Err(self.no_quorum(|answer| answer.as_ref().err())),
        }
    }

    /// The error that names each node for which `failure` finds a cause.
    pub(super) fn no_quorum(
        &self,
        failure: impl Fn(&Result<T, StoreError>) -> Option<&StoreError>,
    ) -> StoreError {
        let failures = std::iter::zip(self.voters, &self.answers)
            .filter_map(|(voter, answer)| Some((&voter.address, failure(answer.as_ref()?)?)));
        let causes: Vec<_> = failures.clone().map(|(node, why)| format!("{node}: {why}")).collect();
        let (quorum, nodes) = (self.quorum(), self.voters.len());
        let message = format!("Redlock needs {quorum} of {nodes} nodes ({})", causes.join("; "));
        match failures.filter(|(_, why)| !why.is_transient()).count() > nodes - quorum {
            true => StoreError::permanent(message),
            false => StoreError::transient(message),
        }
    }

    pub(super) fn address(&self, node: usize) -> &str {
        &self.voters[node].address
    }

    fn take_ready_answers(&mut self) {
        while let Some(Some((node, answer))) = unconstrained(self.calls.next()).now_or_never() {
            self.answers[node] = Some(answer);
        }
    }

    fn all_silent_at(&self) -> Instant {
        let now = Instant::now();
        let waited_for = std::iter::zip(self.voters, &self.answers).filter(|(_, a)| a.is_none());
        waited_for.map(|(voter, _)| voter.counts_as_silent_at(now)).max().unwrap_or(now)
    }

    fn give_up_on_the_rest(&mut self) {
        for answer in &mut self.answers {
            answer.get_or_insert_with(|| Err(StoreError::transient("it is silent")));
        }
    }
}

impl<T: Send + 'static> Drop for Round<'_, T> {
    fn drop(&mut self) {
        if !self.calls.is_empty()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(std::mem::take(&mut self.calls).for_each(async |_| {}));
        }
    }
}
