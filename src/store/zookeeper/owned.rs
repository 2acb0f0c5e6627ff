//! The nodes that this process created, and the rounds that change them.
//!
//! Creating a sequential node is not safe to repeat. So a claim is marked as in doubt before its
//! node is created or renamed, and if no reply clears the mark, the next round looks for the node
//! first. The client sends a request when it is called, not when it is awaited, and a session's
//! requests take effect in order.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};
use tokio::time::Instant;
use zookeeper_client::{CreateMode, Error, SessionId};

use super::{
    paths,
    session::{Session, failed, or_absent},
};
use crate::store::{
    ClaimId, Mode, Op, StoreError,
    consensus::{Change, Kept, Node, Round, Step, holders, withdrawal},
};

/// A round is run again when another instance removes a directory just as it is needed.
const ATTEMPTS: usize = 8;
/// A directory's sequence overflows at 2³¹. Refusing claims before that empties, and so resets, it.
const LAST_PLACE: u64 = 2_000_000_000;

#[derive(Default)]
pub(super) struct Owned {
    session: Option<SessionId>,
    claims: HashMap<(String, ClaimId), Claim>,
}

struct Claim {
    /// `None` while in doubt.
    created: Option<Created>,
    /// When its lease is over.
    ends: Instant,
}

#[derive(Clone, Copy)]
struct Created {
    node: Node,
    zxid: i64,
}

/// A step, with the paths that its requests borrow.
struct Planned<'a> {
    step: Step<'a>,
    directory: String,
    stem: String,
}

/// A write on its way, which tells what node the claim has afterwards.
type Write<'a> = BoxFuture<'a, Result<Option<Created>, StoreError>>;

impl Owned {
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    /// Withdrawals for the claims whose lease is over.
    pub fn overdue(&self) -> Vec<Op> {
        let now = Instant::now();
        let overdue = self.claims.iter().filter(|(_, claim)| claim.ends <= now);
        overdue.map(|((name, claim), _)| withdrawal(name, *claim)).collect()
    }

    pub async fn run(
        &mut self,
        session: &Session,
        steps: &[Step<'_>],
    ) -> Result<Round, StoreError> {
        let id = Some(session.client.session_id());
        if std::mem::replace(&mut self.session, id) != id {
            self.claims.values_mut().for_each(|claim| claim.created = None);
        }
        let plan = |&step| {
            let Step { op, .. } = step;
            let directory = session.directory(op.name());
            Planned { step, stem: paths::stem(&directory, op.claim, op.mode), directory }
        };
        let plan: Vec<_> = steps.iter().map(plan).collect();
        for _ in 0..ATTEMPTS {
            let found = self.find(session, &plan).await?;
            let round = self.attempt(session, &plan, found).await?;
            let placed =
                |(step, kept): (&Step, &Option<_>)| step.change != Change::Place || kept.is_some();
            if steps.iter().zip(&round.kept).all(placed) {
                return Ok(round);
            }
        }
        Err(StoreError::transient("ZooKeeper kept losing a key's directory"))
    }

    /// The node of each step's claim, looked up where it is in doubt.
    async fn find(
        &self,
        session: &Session,
        plan: &[Planned<'_>],
    ) -> Result<Vec<Option<Created>>, StoreError> {
        let mut quorum = None;
        let mut lookups = Vec::new();
        let mut found = Vec::with_capacity(plan.len());
        for (index, planned) in plan.iter().enumerate() {
            let claim = self.claims.get(&key(planned.step.op));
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
        for (index, line) in lookups {
            let Planned { step, directory, .. } = &plan[index];
            let Some(node) = line.await?.into_iter().find(|node| node.claim == step.op.claim)
            else {
                continue;
            };
            let path = paths::path(directory, node);
            let Some(stat) = or_absent(session.client.get_data(&path).await)?.map(|(_, stat)| stat)
            else {
                continue;
            };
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
    ) -> Result<Round, StoreError> {
        let sent = Instant::now();
        let staying = || plan.iter().filter(|planned| planned.step.change != Change::Remove);
        let needed: BTreeSet<_> = staying().map(|it| (it.step.op.name(), &it.directory)).collect();

        let mut existing = HashSet::new();
        let mut writes = Vec::with_capacity(plan.len());
        let mut creates_a_node = false;
        for (planned, found) in plan.iter().zip(found) {
            let Planned { step, directory, .. } = planned;
            writes.push(match (step.change, found) {
                (Change::Remove, found) => {
                    let keep_directory = needed.contains(&(step.op.name(), directory));
                    existing.extend(found.map(|_| directory));
                    remove(session, directory, found, keep_directory)
                }
                (Change::Place, None) => {
                    self.doubt(step);
                    creates_a_node = true;
                    create(session, planned, existing.insert(directory))
                }
                (Change::Share(_), Some(found)) if found.node.mode == Mode::Exclusive => {
                    self.doubt(step);
                    share(session, directory, found)?
                }
                (_, found) => ready(Ok(found)).boxed(),
            });
        }
        let quorum = (!creates_a_node && !needed.is_empty()).then(|| session.reach_quorum());
        let reads: Vec<_> =
            needed.iter().map(|(name, directory)| (name, session.line(directory))).collect();

        let mut nodes = Vec::with_capacity(plan.len());
        for write in writes {
            nodes.push(write.await?);
        }
        if let Some(quorum) = quorum {
            quorum.await?;
        }
        let mut lines = HashMap::new();
        for (&name, line) in reads {
            lines.insert(name.to_owned(), line.await?);
        }

        let session_end = session.lasts_until(sent);
        let keep = |(Planned { step, .. }, created): (&Planned, Option<Created>)| {
            let line = lines.get(step.op.name()).map_or(&[][..], Vec::as_slice);
            let Some(created) = created.filter(|created| line.contains(&created.node)) else {
                self.claims.remove(&key(step.op));
                return None;
            };
            let lease =
                if holders(line).contains(&created.node) { step.op.lease } else { step.lease() };
            let claim =
                self.claims.entry(key(step.op)).or_insert(Claim { created: None, ends: sent });
            *claim = Claim { created: Some(created), ends: claim.ends.max(Instant::now() + lease) };
            let (grant, until) =
                (session.floor + created.zxid as u64, session_end.min(sent + lease));
            Some(Kept { node: created.node, grant, lease, until })
        };
        let kept: Vec<_> = plan.iter().zip(nodes).map(keep).collect();
        if session_end <= Instant::now() && kept.iter().any(Option::is_some) {
            return Err(StoreError::transient(
                "ZooKeeper's leader may be about to end the session",
            ));
        }
        Ok(Round { lines, kept })
    }

    fn doubt(&mut self, step: &Step) {
        let ends = Instant::now() + step.lease();
        let claim = self.claims.entry(key(step.op)).or_insert(Claim { created: None, ends });
        *claim = Claim { created: None, ends: claim.ends.max(ends) };
    }
}

fn key(op: &Op) -> (String, ClaimId) {
    (op.name().to_owned(), op.claim)
}

fn create<'a>(session: &'a Session, planned: &'a Planned, with_directory: bool) -> Write<'a> {
    let Planned { step: Step { op, .. }, directory, stem } = planned;
    let create = |path, mode| session.client.create(path, &[], &session.options(mode));
    let directory_made = with_directory.then(|| create(directory, CreateMode::Container));
    let created = create(stem, CreateMode::EphemeralSequential);
    Box::pin(async move {
        if let Some(directory_made) = directory_made {
            match directory_made.await {
                Ok(_) | Err(Error::NodeExists) => {}
                Err(Error::NoNode) => session.restore_root().await?,
                Err(error) => return Err(failed(error)),
            }
        }
        let Some((stat, sequence)) = or_absent(created.await)? else { return Ok(None) };
        let node = Node { claim: op.claim, mode: op.mode, place: sequence.into_i64() as u64 };
        if node.place > LAST_PLACE {
            remove(session, directory, Some(Created { node, zxid: stat.czxid }), false).await?;
            return Err(StoreError::transient("a key's sequence in ZooKeeper is starting over"));
        }
        Ok(Some(Created { node, zxid: stat.czxid }))
    })
}

/// The mode is part of a node's name, so this renames it in one transaction.
fn share<'a>(session: &'a Session, directory: &str, old: Created) -> Result<Write<'a>, StoreError> {
    let new = Created { node: Node { mode: Mode::Shared, ..old.node }, ..old };
    let mut writer = session.client.new_multi_writer();
    let options = session.options(CreateMode::Ephemeral);
    writer.add_create(&paths::path(directory, new.node), &[], &options).map_err(failed)?;
    writer.add_delete(&paths::path(directory, old.node), None).map_err(failed)?;
    let renamed = writer.commit();
    Ok(Box::pin(async move { Ok(or_absent(renamed.await.map_err(Error::from))?.map(|_| new)) }))
}

fn remove<'a>(
    session: &'a Session,
    directory: &str,
    found: Option<Created>,
    keep_directory: bool,
) -> Write<'a> {
    let node = found.map(|found| session.client.delete(&paths::path(directory, found.node), None));
    // The server clears empty containers too, but only once a minute.
    let directory = (!keep_directory).then(|| session.client.delete(directory, None));
    Box::pin(async move {
        for deletion in node.into_iter().chain(directory) {
            match deletion.await {
                Ok(()) | Err(Error::NoNode | Error::NotEmpty) => {}
                Err(error) => return Err(failed(error)),
            }
        }
        Ok(None)
    })
}
