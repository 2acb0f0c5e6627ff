//! Who says which server is the primary.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

use super::{Endpoint, Session, Slot, facts::Facts};
use crate::store::{StoreError, async_trait};

/// How long a canvass goes on after a majority has answered, or after only one has.
const AFTER_MAJORITY: Duration = Duration::from_millis(150);
const AFTER_FIRST: Duration = Duration::from_secs(1);

/// Who may promote a replica, as far as this instance can ask them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Oversight {
    None,
    /// A cluster that has replicas.
    Cluster,
    /// Sentinels, which in a planned failover leave the old primary its other replicas for a while.
    Sentinels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Named, and no promotion can have escaped the authority.
    Assured,
    Named,
    Replaced,
    Unknown,
}

#[async_trait]
pub trait Authority: Send + Sync {
    /// The way to the primary.
    async fn locate(&self) -> Result<Endpoint, StoreError>;

    /// Whether the server of `session` is still the primary.
    async fn verdict(&self, session: &Session) -> Verdict;

    fn oversight(&self) -> Oversight {
        Oversight::None
    }

    /// In a cluster: the primary's first slot.
    fn first_slot(&self) -> Option<Slot> {
        None
    }

    /// In a cluster: some slots from all over the primary's share.
    fn some_slots(&self) -> Vec<Slot> {
        Vec::new()
    }

    /// A call has failed, so the primary may be another by now.
    fn doubt(&self) {}
}

/// One address, which may come to lead to another server while old connections stay up.
pub struct FixedAddress(pub Endpoint);

#[async_trait]
impl Authority for FixedAddress {
    async fn locate(&self) -> Result<Endpoint, StoreError> {
        Ok(self.0.clone())
    }

    async fn verdict(&self, session: &Session) -> Verdict {
        let Ok(channel) = self.0.connect().await else { return Verdict::Unknown };
        match Facts::ask(&channel).await {
            Ok(facts) if facts.run_id == session.run_id => Verdict::Named,
            Ok(facts) if facts.run_id.is_some() && !facts.is_replica => Verdict::Replaced,
            _ => Verdict::Unknown,
        }
    }
}

/// Asks several servers at once, and does not wait long for those that are silent. Returns the
/// answers, or a failure if there are none.
pub async fn canvass<T>(
    questions: impl IntoIterator<Item = impl Future<Output = Result<T, StoreError>>>,
) -> Result<Vec<T>, StoreError> {
    let mut open = FuturesUnordered::from_iter(questions);
    let (majority, mut answers) = (open.len() / 2 + 1, Vec::new());
    let (mut failure, mut end) = (None::<StoreError>, None::<Instant>);
    loop {
        let next = match end {
            Some(end) => timeout_at(end, open.next()).await.unwrap_or(None),
            None => open.next().await,
        };
        match next {
            Some(Ok(answer)) => {
                answers.push(answer);
                let left = if answers.len() >= majority { AFTER_MAJORITY } else { AFTER_FIRST };
                end = end.into_iter().chain([Instant::now() + left]).min();
            }
            Some(Err(error)) if failure.as_ref().is_none_or(StoreError::is_transient) => {
                failure = Some(error);
            }
            Some(Err(_)) => {}
            None => return failure.filter(|_| answers.is_empty()).map_or(Ok(answers), Err),
        }
    }
}
