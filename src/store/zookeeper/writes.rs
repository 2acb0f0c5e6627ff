//! The writes of a round. The client sends a request when it is made, not when it is awaited, so
//! the functions that return a [`Write`] fill a pipeline in the order of their calls.

use futures_util::future::BoxFuture;
use zookeeper_client::{CreateMode, Error, MultiWriteError, MultiWriteResult};

use super::{
    paths,
    session::{Session, failed, or_absent},
};
use crate::store::{
    Mode, StoreError,
    consensus::{Node, Step},
};

/// A directory's sequence overflows at 2³¹. Refusing claims before that empties, and so resets, it.
const LAST_PLACE: u64 = 2_000_000_000;

#[derive(Clone, Copy)]
pub(super) struct Created {
    pub node: Node,
    pub zxid: i64,
}

/// A step, with the paths that its requests borrow.
pub(super) struct Planned<'a> {
    pub step: Step<'a>,
    pub directory: String,
    pub stem: String,
}

/// A write on its way, which tells what node the claim has afterwards.
pub(super) type Write<'a> = BoxFuture<'a, Result<Option<Created>, StoreError>>;

pub(super) fn create<'a>(
    session: &'a Session,
    planned: &'a Planned,
    with_directory: bool,
) -> Write<'a> {
    let Planned { step: Step { op, .. }, directory, stem } = planned;
    let create = |path, data, mode| session.client.create(path, data, &session.options(mode));
    let directory_made = with_directory
        .then(|| create(directory, paths::directory_data(op.name()), CreateMode::Container));
    let created = create(stem, &[], CreateMode::EphemeralSequential);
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
pub(super) fn share<'a>(
    session: &'a Session,
    directory: &str,
    old: Created,
) -> Result<Write<'a>, StoreError> {
    let new = Created { node: Node { mode: Mode::Shared, ..old.node }, ..old };
    let mut writer = session.client.new_multi_writer();
    let options = session.options(CreateMode::Ephemeral);
    writer.add_create(&paths::path(directory, new.node), &[], &options).map_err(failed)?;
    writer.add_delete(&paths::path(directory, old.node), None).map_err(failed)?;
    let renamed = writer.commit();
    Ok(Box::pin(async move { Ok(or_absent(renamed.await.map_err(Error::from))?.map(|_| new)) }))
}

pub(super) fn remove<'a>(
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

/// Removes each node that is given and creates each that is not, all with their directories.
/// Changes nothing, and returns `None`, unless each claim is alone on its key.
pub(super) async fn bundle(
    session: &Session,
    steps: &[(&Planned<'_>, Option<Created>)],
) -> Result<Option<Vec<Option<Created>>>, StoreError> {
    let mut writer = session.client.new_multi_writer();
    let mut add = |Planned { step, directory, stem }: &Planned, old: Option<Created>| {
        if let Some(old) = old {
            writer.add_delete(&paths::path(directory, old.node), None)?;
            return writer.add_delete(directory, None);
        }
        let data = paths::directory_data(step.op.name());
        writer.add_create(directory, data, &session.options(CreateMode::Container))?;
        writer.add_create(stem, &[], &session.options(CreateMode::EphemeralSequential))
    };
    steps.iter().try_for_each(|&(planned, old)| add(planned, old)).map_err(failed)?;
    // In a transaction, older servers tell the zxid of a change of data but not of a creation.
    if let Some((planned, _)) = steps.iter().find(|(_, old)| old.is_none()) {
        let data = paths::directory_data(planned.step.op.name());
        writer.add_set_data(&planned.directory, data, None).map_err(failed)?;
    }
    let zxid = match writer.commit().await.as_deref() {
        Ok([.., MultiWriteResult::SetData { stat }]) => stat.mzxid,
        Ok(_) => 0,
        Err(MultiWriteError::OperationFailed { .. }) => return Ok(None),
        Err(MultiWriteError::RequestFailed { source }) => return Err(failed(source.clone())),
    };
    let created = |&(Planned { step: Step { op, .. }, .. }, old): &(&Planned, Option<_>)| {
        let node = Node { claim: op.claim, mode: op.mode, place: 0 };
        old.is_none().then_some(Created { node, zxid })
    };
    Ok(Some(steps.iter().map(created).collect()))
}
