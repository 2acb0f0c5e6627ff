//! The survey of the nodes, inspection and forced release.

use std::{cmp::Reverse, sync::Arc};

use hashbrown::HashMap;

use super::{RedlockStore, round::Round, voter::Voter};
use crate::store::{Holder, Inspection, Store, StoreError};

impl RedlockStore {
    /// Hears from every node that is not silent, and learns or decides who the founders are.
    ///
    /// A node that has just started looks the same whether it is new or has forgotten locks. Only
    /// when every node answers, and none has ever voted, is the deployment taken for a new one.
    pub(super) async fn survey(&self) -> Result<(), StoreError> {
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
        Ok(())
    }

    /// The holders that a majority shows, each with the time for which it will.
    pub(super) async fn holders(&self, name: &str) -> Result<Inspection, StoreError> {
        let round =
            self.ask_all(
                name,
                |voter, name| async move { voter.call(voter.node.inspect(&name)).await },
            );
        let round = round.await?;

        // An instance's claims cannot be told apart, so they are matched up by their order.
        let mut sightings: HashMap<_, Vec<Holder>> = HashMap::new();
        for seen in round.successes() {
            let (mut holders, mut counts) = (seen.holders.clone(), HashMap::<_, usize>::new());
            holders.sort_by_key(|holder| Reverse(holder.lease_left));
            for holder in holders {
                let place = counts.entry(holder.instance).and_modify(|n| *n += 1).or_default();
                sightings.entry((holder.instance, holder.mode, *place)).or_default().push(holder);
            }
        }
        let holders = sightings.into_values().filter_map(|mut sightings| {
            sightings.sort_by_key(|holder| Reverse(holder.lease_left));
            sightings.get(round.quorum() - 1).copied()
        });
        let mut holders: Vec<_> = holders.collect();
        holders.sort_by_key(|holder| (holder.instance, holder.lease_left));
        Ok(Inspection { holders, waiting: 0 })
    }

    pub(super) async fn remove_holders(&self, name: &str) -> Result<usize, StoreError> {
        let count = self.holders(name).await?.holders.len();
        let round = self.ask_all(name, |voter, name| async move {
            voter.call(voter.node.force_release(&name)).await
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
