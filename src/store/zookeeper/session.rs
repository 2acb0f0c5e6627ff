//! One session, and how long the leader is sure to keep it.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep_until},
};
use zookeeper_client::{Acls, Client, CreateMode, CreateOptions, Error, StateWatcher};

use super::{connect::connect, paths};
use crate::store::{
    StoreError,
    consensus::{Cluster, Node},
    plumbing::Listeners,
};

const BEATS_PER_TIMEOUT: u32 = 8;

pub(super) struct Session {
    pub client: Client,
    /// The timeout that was asked for. The server may have given another.
    pub asked_for: Duration,
    /// Added to every grant number.
    pub floor: u64,
    root: String,
    acls: Acls<'static>,
    opened: Instant,
    /// When the latest heartbeats were sent and answered, newest first.
    beats: Mutex<VecDeque<(Instant, Instant)>>,
    heart: OnceLock<JoinHandle<()>>,
}

impl Session {
    pub async fn open(
        cluster: Cluster,
        timeout: Duration,
        listeners: Listeners,
    ) -> Result<Arc<Self>, StoreError> {
        let login = cluster.login().await?;
        let (client, opened) = connect(&cluster, login.as_ref(), timeout).await?;
        let acls = if login.is_some() { Acls::creator_all() } else { Acls::anyone_all() };
        let floor = prepare(&client, &cluster, acls).await.map_err(failed)?;
        let (root, beats, heart) = (cluster.root, Mutex::default(), OnceLock::new());
        let session =
            Arc::new(Self { client, asked_for: timeout, floor, root, acls, opened, beats, heart });
        let (states, weak) = (session.client.state_watcher(), Arc::downgrade(&session));
        let heart = async move {
            tokio::select! {
                // The last change is announced before the heartbeat stops for it.
                biased;
                () = announce_changes(states, listeners) => {}
                () = keep_beating(weak) => {}
            }
        };
        session.heart.get_or_init(|| tokio::spawn(heart));
        Ok(session)
    }

    /// The client does not notice when its runtime ends, but the heartbeat ends with it.
    pub fn is_open(&self) -> bool {
        !self.client.state().is_terminated()
            && !self.heart.get().is_some_and(JoinHandle::is_finished)
    }

    pub fn directory(&self, name: &str) -> String {
        paths::directory(&self.root, name)
    }

    pub fn options(&self, mode: CreateMode) -> CreateOptions<'static> {
        mode.with_acls(self.acls)
    }

    /// Sends a write that changes nothing. A read behind it sees all that was committed before, which
    /// `sync` does not promise on a leader that has been cut off.
    pub fn reach_quorum(&self) -> impl Future<Output = Result<(), StoreError>> {
        let mut writer = self.client.new_multi_writer();
        let added = writer.add_check_version(&self.root, -1);
        let commit = writer.commit();
        async move {
            added.map_err(failed)?;
            match commit.await.map_err(Error::from) {
                // Someone removed the root. A refusal is committed like any other write.
                Ok(_) | Err(Error::NoNode) => Ok(()),
                Err(error) => Err(failed(error)),
            }
        }
    }

    /// Sends a read of the line in `directory`.
    pub fn line(
        &self,
        directory: &str,
    ) -> impl Future<Output = Result<Vec<Node>, StoreError>> + use<'_> {
        let children = self.client.list_children(directory);
        async move {
            let children = or_absent(children.await)?.unwrap_or_default();
            let mut line: Vec<_> = children.iter().filter_map(|child| paths::node(child)).collect();
            line.sort_by_key(|node| node.place);
            Ok(line)
        }
    }

    pub async fn restore_root(&self) -> Result<(), StoreError> {
        create_root(&self.client, &self.root, self.acls).await.map_err(failed)
    }

    /// The earliest end of the session, given that a write sent at `sent` was committed.
    ///
    /// The leader ends sessions, and a write that a follower forwards does not count as a sign of
    /// life. Followers pass those on every half tick, which is at most a quarter of a timeout. So the
    /// write proves only that the leader knows of heartbeats which were that old by then.
    pub fn lasts_until(&self, sent: Instant) -> Instant {
        let timeout = self.client.session_timeout();
        let beats = self.beats.lock();
        let known = beats.iter().find(|&&(_, answered)| answered + timeout / 4 <= sent);
        known.map_or(self.opened, |&(sent, _)| sent) + timeout
    }
}

/// A session that moved may have missed wake-ups, and one that ended has lost its claims.
async fn announce_changes(mut states: StateWatcher, listeners: Listeners) {
    loop {
        states.changed().await;
        listeners.check_all();
    }
}

async fn keep_beating(session: Weak<Session>) {
    while let Some(session) = session.upgrade().filter(|session| session.is_open()) {
        let sent = Instant::now();
        if session.client.check_stat(&session.root).await.is_ok() {
            let mut beats = session.beats.lock();
            beats.push_front((sent, Instant::now()));
            beats.truncate(BEATS_PER_TIMEOUT as usize);
        }
        let next = sent + session.client.session_timeout() / BEATS_PER_TIMEOUT;
        drop(session);
        sleep_until(next).await;
    }
}

/// Makes the root if need be, and returns the highest floor that any instance was given.
async fn prepare(client: &Client, cluster: &Cluster, acls: Acls<'_>) -> Result<u64, Error> {
    let persistent = CreateMode::Persistent.with_acls(acls);
    // Unlike a test for existence, this needs the right to read.
    match client.get_data(&cluster.root).await {
        Err(Error::NoNode) => create_root(client, &cluster.root, acls).await?,
        found => drop(found?),
    }
    let stored = match client.list_children(&cluster.floors()).await {
        Err(Error::NoNode) => 0,
        floors => floors?.iter().filter_map(|floor| floor.parse().ok()).max().unwrap_or(0),
    };
    if cluster.floor > stored {
        client.mkdir(&format!("{}/{}", cluster.floors(), cluster.floor), &persistent).await?;
    }
    Ok(cluster.floor.max(stored))
}

/// Leaves the nodes above the root open, since other programs may keep theirs there.
async fn create_root(client: &Client, root: &str, acls: Acls<'_>) -> Result<(), Error> {
    if let Some((parent, _)) = root.rsplit_once('/').filter(|(parent, _)| !parent.is_empty()) {
        client.mkdir(parent, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await?;
    }
    client.mkdir(root, &CreateMode::Persistent.with_acls(acls)).await
}

/// Tells a missing node from a failure.
pub(super) fn or_absent<T>(outcome: Result<T, Error>) -> Result<Option<T>, StoreError> {
    match outcome {
        Err(Error::NoNode) => Ok(None),
        outcome => outcome.map(Some).map_err(failed),
    }
}

pub(super) fn failed(error: Error) -> StoreError {
    match error {
        Error::NoAuth | Error::AuthFailed => StoreError::permanent(
            "ZooKeeper refused access: wrong user or password, or no right to the root",
        ),
        Error::BadArguments(_)
        | Error::InvalidAcl
        | Error::Unimplemented
        | Error::QuotaExceeded => StoreError::permanent("ZooKeeper refused a request"),
        _ => StoreError::transient("ZooKeeper failed"),
    }
    .with_source(error)
}
