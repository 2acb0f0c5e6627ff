//! The survey of the nodes, inspection and forced release.

use std::{cmp::Reverse, sync::Arc};

use hashbrown::HashMap;

use super::{RedlockStore, ballot::Votes, round::Round, voter::Voter};
use crate::store::{
    Holder, HolderReport, KeyReport, Page, StoreError,
    redis::server::{Request, next_cursor, read_cursor},
};

impl RedlockStore {
    /// Hears from every node that is not silent, and learns or decides who the founders are.
    ///
    /// A node that has just started looks the same whether it is new or has forgotten locks. Only
    /// when every node answers, and none has ever voted, is the deployment taken for a new one.
    pub(super) async fn survey(&self) -> Result<Round<'_, Votes>, StoreError> {
        if !self.has_surveyed() {
            self.await_older_instances().await?;
        }
        let mut round = self.put_to_all(&self.ballot(Vec::new()));
        round.until(|_| false).await;
        round.require_distinct_servers()?;
        round.require_quorum()?;

        let known = round.successes().map(|votes| &votes.founders).max_by_key(|list| list.len());
        if let Some(founders) = known.filter(|founders| !founders.is_empty()) {
            self.founders.get_or_init(|| founders.into());
        } else if round.successes().count() == self.voters.len() {
            let run_ids: Vec<_> = round.successes().map(|votes| &*votes.run_id).collect();
            self.founders.get_or_init(|| run_ids.join(" ").into());
        }
        Ok(round)
    }

    pub(super) fn has_surveyed(&self) -> bool {
        self.founders.get().is_some()
    }

    /// Fails unless a majority takes new locks.
    pub(super) async fn require_voters(&self) -> Result<(), StoreError> {
        let knew_founders = self.has_surveyed();
        let mut round = self.survey().await?;
        if !knew_founders && self.has_surveyed() {
            round = self.survey().await?;
        }
        if round.successes().filter(|votes| votes.abstention.is_none()).count() >= round.quorum() {
            return Ok(());
        }
        Err(round
            .no_quorum(|answer| answer.as_ref().map_or_else(Some, |it| it.abstention.as_ref())))
    }

    /// Nodes that have all lost their data look like a new deployment, until an instance that knew
    /// them has closed them.
    async fn await_older_instances(&self) -> Result<(), StoreError> {
        let mut round = Round::start(&self.voters, |_, voter| {
            Some(async move {
                voter.call(voter.node.opens_at()).await?;
                voter.node.opened().await
            })
        });
        round.until(|round| round.successes().count() >= round.quorum()).await;
        round.require_quorum()
    }

    /// The holders that a majority shows, each with the time for which it will.
    pub(super) async fn holders(&self, name: &str) -> Result<KeyReport, StoreError> {
        let round = self.ask_all(name, |voter, name| async move {
            let described = async {
                let mut report = voter.node.report(Request::Inspect, &name).await?;
                voter.node.add_owners(&mut report).await.map(|()| report)
            };
            voter.call(described).await
        });
        let round = round.await?;

        // An instance's claims cannot be told apart, so they are matched up by their order.
        let longest_first = |seen: &HolderReport| Reverse(seen.holder.lease_left);
        let mut sightings: HashMap<_, Vec<HolderReport>> = HashMap::new();
        for report in round.successes() {
            let (mut holders, mut counts) = (report.holders.clone(), HashMap::<_, usize>::new());
            holders.sort_by_key(longest_first);
            for seen in holders {
                let Holder { instance, mode, .. } = seen.holder;
                let place = counts.entry(instance).and_modify(|n| *n += 1).or_default();
                sightings.entry((instance, mode, *place)).or_default().push(seen);
            }
        }
        let holders = sightings.into_values().filter_map(|mut sightings| {
            sightings.sort_by_key(longest_first);
            let holder = sightings.get(round.quorum() - 1)?.holder;
            // A repaired claim looks younger than it is.
            let held_for = sightings.iter().map(|seen| seen.held_for).max()?;
            Some(HolderReport {
                holder,
                held_for,
                owner: sightings.into_iter().find_map(|it| it.owner),
            })
        });
        let mut holders: Vec<_> = holders.collect();
        holders.sort_by_key(|seen| (seen.holder.instance, seen.holder.lease_left));
        Ok(KeyReport { name: name.into(), holders, waiting: 0 })
    }

    /// Goes through the nodes that answer, and lists a key on the first that has it.
    pub(super) async fn names(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        let (index, own) = read_cursor(cursor)?;
        let answers = self
            .survey()
            .await?
            .answers()
            .iter()
            .map(|it| matches!(it, Some(Ok(_))))
            .collect::<Vec<_>>();
        let Some(current) = (index..answers.len()).find(|&node| answers[node]) else {
            return Ok(Page::new(Vec::new(), None));
        };
        let own = own.filter(|_| current == index);
        let mut page = self.voters[current].node.list(prefix, own, limit).await?;
        for (earlier, answers) in std::iter::zip(&self.voters[..current], answers) {
            if answers {
                page.items = earlier.node.absent(page.items).await?;
            }
        }
        Ok(Page::new(page.items, next_cursor(current, self.voters.len(), page.next)))
    }

    pub(super) async fn margins(&self) -> Result<Vec<String>, StoreError> {
        let round = self.survey().await?;
        let (answering, quorum, nodes) =
            (round.successes().count(), round.quorum(), self.voters.len());
        Ok(vec![
            format!(
                "A lock needs {quorum} of {nodes} nodes, and {answering} answer, so {} more may fail.",
                answering - quorum,
            ),
            "A node that restarts, or loses its data, does not vote for a lease.".into(),
            "A hold outlasts the eviction of its keys, or is reported lost.".into(),
            "Waiters are served in no strict order.".into(),
        ])
    }

    pub(super) async fn remove_holders(&self, name: &str) -> Result<usize, StoreError> {
        let count = self.holders(name).await?.holders.len();
        let round = self.ask_all(name, |voter, name| async move {
            voter.call(voter.node.report(Request::Release, &name)).await
        });
        round.await.map(|_| count)
    }

    async fn ask_all<T, F>(
        &self,
        name: &str,
        ask: impl Fn(Arc<Voter>, String) -> F,
    ) -> Result<Round<'_, T>, StoreError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let mut round = Round::start(&self.voters, |_, voter| Some(ask(voter, name.to_owned())));
        round.until(|_| false).await;
        round.require_quorum().map(|()| round)
    }
}
