//! The nodes that this process created, and the rounds that change them.
//!
//! Creating a sequential node is not safe to repeat. So a claim is marked as in doubt before its
//! node is created or renamed, and if no reply clears the mark, the next round looks for the node
//! first. A session's requests take effect in order.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures_util::{FutureExt, future::ready};
use tokio::time::Instant;
use zookeeper_client::SessionId;

use super::{
    claims::{Claims, Placement},
    paths,
    session::{Session, or_absent},
    writes::{self, Created, Planned},
};
use crate::store::{
    StoreError,
    consensus::{Change, Kept, Round, Step, holders},
};

/// A round is run again when another instance removes a directory just as it is needed.
const ATTEMPTS: usize = 8;
/// How many rounds go without the transaction for uncontended keys after it met a contended one.
const PAUSE_AFTER_CONTENTION: u32 = 16;

#[derive(Default)]
pub(super) struct Owned {
    session: Option<SessionId>,
    pub claims: Claims,
    paused_rounds: u32,
}

/// The steps that one transaction has dealt with, by index, and the node that each has now.
type Bundled = HashMap<usize, Option<Created>>;

impl Owned {
    pub async fn run(
        &mut self,
        session: &Session,
        steps: &[Step<'_>],
    ) -> Result<Round, StoreError> {
        let id = Some(session.client.session_id());
        if std::mem::replace(&mut self.session, id) != id {
            self.claims.doubt_all();
        }
        let plan = |&step| {
            let Step { op, .. } = step;
            let directory = session.directory(op.name());
            Planned { step, stem: paths::stem(&directory, op.claim, op.mode), directory }
        };
        let mut plan: Vec<_> = steps.iter().map(plan).collect();
        let declined = self.claims.decline_excess(&mut plan);
        let sent = Instant::now();
        let bundled = self.bundle_uncontended(session, &plan).await?;
        for _ in 0..ATTEMPTS {
            let found = self.find(session, &plan, &bundled).await?;
            let round = self.attempt(session, &plan, found, &bundled, sent).await?;
            let placed = |(it, kept): (&Planned, &Option<_>)| {
                it.step.change != Change::Place || kept.is_some()
            };
            if plan.iter().zip(&round.kept).all(placed) {
                let mut kept = round.kept.into_iter();
                let kept = steps.iter().map(|step| match declined.contains_key(&step.op.claim) {
                    true => None,
                    false => kept.next().flatten(),
                });
                return Ok(Round { lines: round.lines, kept: kept.collect(), declined });
            }
        }
        Err(StoreError::transient("ZooKeeper kept losing a key's directory"))
    }

    /// Takes and frees, in one transaction, the keys that nobody else seems to want. That is far
    /// cheaper than two requests for each, but all or nothing.
    async fn bundle_uncontended(
        &mut self,
        session: &Session,
        plan: &[Planned<'_>],
    ) -> Result<Bundled, StoreError> {
        if self.paused_rounds > 0 {
            self.paused_rounds -= 1;
            return Ok(Bundled::new());
        }
        let mut steps_on = HashMap::<_, usize>::new();
        plan.iter().for_each(|planned| *steps_on.entry(&planned.directory).or_default() += 1);
        let (indices, bundle): (Vec<_>, Vec<_>) = (plan.iter().enumerate())
            .filter(|(_, it)| steps_on[&it.directory] == 1)
            .filter_map(|(index, planned)| {
                match (planned.step.change, self.claims.get(planned.step.op)) {
                    (Change::Place, None) => Some((index, (planned, None))),
                    (Change::Remove, Some(&Placement { created: Some(it), .. }))
                        if it.node.place == 0 =>
                    {
                        Some((index, (planned, Some(it))))
                    }
                    _ => None,
                }
            })
            .unzip();
        let placing = || bundle.iter().filter(|(_, old)| old.is_none()).map(|(it, _)| *it);

        placing().for_each(|planned| self.claims.doubt(planned));
        let Some(nodes) = writes::bundle(session, &bundle).await? else {
            placing().for_each(|planned| self.claims.forget(planned.step.op));
            self.paused_rounds = PAUSE_AFTER_CONTENTION;
            return Ok(Bundled::new());
        };
        Ok(indices.into_iter().zip(nodes).collect())
    }

    /// The node of each step's claim, looked up where it is in doubt.
    async fn find(
        &self,
        session: &Session,
        plan: &[Planned<'_>],
        bundled: &Bundled,
    ) -> Result<Vec<Option<Created>>, StoreError> {
        let mut quorum = None;
        let mut lookups = Vec::new();
        let mut found = Vec::with_capacity(plan.len());
        for (index, planned) in plan.iter().enumerate() {
            if let Some(&created) = bundled.get(&index) {
                found.push(created);
                continue;
            }
            let claim = self.claims.get(planned.step.op);
            found.push(claim.and_then(|claim| claim.created));
            if claim.map_or(planned.step.change == Change::Remove, |claim| claim.created.is_none())
            {
                quorum.get_or_insert_with(|| session.reach_quorum());
                lookups.push((index, session.line(&planned.directory)));
            }
        }
        if let Some(quorum) = quorum {
            quorum.await?;
        }
        let mut sightings = Vec::new();
        for (index, line) in lookups {
            let Planned { step, directory, .. } = &plan[index];
            if let Some(node) = line.await?.into_iter().find(|node| node.claim == step.op.claim) {
                let path = paths::path(directory, node);
                sightings.push((index, node, session.client.get_data(&path), path));
            }
        }
        for (index, node, read, path) in sightings {
            let Some((_, stat)) = or_absent(read.await)? else { continue };
            let step = plan[index].step;
            // An earlier session's node can end at any moment, so it cannot be taken over.
            if stat.ephemeral_owner == session.client.session_id().0
                || step.change == Change::Remove
            {
                found[index] = Some(Created { node, zxid: stat.czxid });
            } else if step.change == Change::Place {
                or_absent(session.client.delete(&path, None).await)?;
            }
        }
        Ok(found)
    }

    async fn attempt(
        &mut self,
        session: &Session,
        plan: &[Planned<'_>],
        found: Vec<Option<Created>>,
        bundled: &Bundled,
        sent: Instant,
    ) -> Result<Round, StoreError> {
        let needed: BTreeSet<_> = (plan.iter().enumerate())
            .filter(|(index, it)| it.step.change != Change::Remove && !bundled.contains_key(index))
            .map(|(_, it)| (it.step.op.name(), &it.directory))
            .collect();

        let mut lines = HashMap::new();
        let mut existing = HashSet::new();
        let mut sent_writes = Vec::with_capacity(plan.len());
        let mut creates_a_node = false;
        for (index, (planned, found)) in plan.iter().zip(found).enumerate() {
            let Planned { step, directory, .. } = planned;
            sent_writes.push(match (step.change, found) {
                _ if bundled.contains_key(&index) => {
                    lines.extend(found.map(|it| (step.op.name().to_owned(), vec![it.node])));
                    ready(Ok(found)).boxed()
                }
                (Change::Remove, found) => {
                    let keep_directory = needed.contains(&(step.op.name(), directory));
                    existing.extend(found.map(|_| directory));
                    writes::remove(session, directory, found, keep_directory)
                }
                (Change::Place, None) => {
                    self.claims.doubt(planned);
                    creates_a_node = true;
                    writes::create(session, planned, existing.insert(directory))
                }
                (Change::Share(_), Some(found)) if found.node.mode.downgrades_to(step.op.mode) => {
                    self.claims.doubt(planned);
                    writes::share(session, directory, found)?
                }
                (_, found) => ready(Ok(found)).boxed(),
            });
        }
        let quorum = (!creates_a_node && !needed.is_empty()).then(|| session.reach_quorum());
        let reads: Vec<_> =
            needed.iter().map(|(name, directory)| (name, session.line(directory))).collect();

        let mut nodes = Vec::with_capacity(plan.len());
        for write in sent_writes {
            nodes.push(write.await?);
        }
        if let Some(quorum) = quorum {
            quorum.await?;
        }
        for (&name, line) in reads {
            lines.insert(name.to_owned(), line.await?);
        }

        let session_end = session.lasts_until(sent);
        let keep = |(planned, created): (&Planned, Option<Created>)| {
            let step = planned.step;
            let line = lines.get(step.op.name()).map_or(&[][..], Vec::as_slice);
            let Some(created) = created.filter(|created| line.contains(&created.node)) else {
                self.claims.forget(step.op);
                return None;
            };
            let lease =
                if holders(line).contains(&created.node) { step.op.lease } else { step.lease() };
            self.claims.record(planned, Some(created), Instant::now() + lease);
            let (grant, until) =
                (session.floor + created.zxid as u64, session_end.min(sent + lease));
            let until_if_granted = session_end.min(sent + step.op.lease);
            Some(Kept { node: created.node, grant, lease, until, until_if_granted })
        };
        let kept: Vec<_> = plan.iter().zip(nodes).map(keep).collect();
        if session_end <= Instant::now() && kept.iter().any(Option::is_some) {
            return Err(StoreError::transient(
                "ZooKeeper's leader may be about to end the session",
            ));
        }
        Ok(Round { lines, kept, declined: HashMap::new() })
    }
}
