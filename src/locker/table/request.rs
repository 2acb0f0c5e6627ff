//! One request that waits, for one key or for a set.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use futures_util::FutureExt;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::{
    index::{ClaimIndex, QueueIndex},
    rota::Membership,
    waiters::Arrival,
};
use crate::{
    locker::{
        Error, Options,
        clock::{FOREVER, Moment},
        validity::Validity,
    },
    store::StoreError,
};

/// What a request gets for each of its keys. [`Table::release`](super::Table::release) ends it.
#[derive(Debug)]
pub(in crate::locker) struct Access {
    /// `None` if no store gave it.
    pub claim: Option<ClaimIndex>,
    pub fence: i64,
    /// The claim outlives the hold, and has to stay as it is.
    pub is_borrowed: bool,
    pub validity: Arc<Validity>,
}

pub(in crate::locker) type Accesses = SmallVec<Access, 1>;

/// At most one of its keys is awaited, and only then, or while it is parked or stalled, may any be unasked.
pub(super) struct Request {
    pub options: Options,
    pub arrival: Arrival,
    pub arrived_at: Moment,
    /// The end of its wait behind other holders.
    pub deadline: Moment,
    /// When it must have come for its keys, once it has them all.
    pub collect_by: Moment,
    /// Asked for on behalf of a running hold.
    pub is_nested: bool,
    pub membership: Membership,
    /// In sorted order. Empty once it has failed.
    keys: SmallVec<(QueueIndex, KeyState), 1>,
    missing: u16,
    stage: Stage,
    waker: Option<Waker>,
}

#[derive(Debug, Default)]
pub(super) enum KeyState {
    #[default]
    Unasked,
    /// In the key's queue until it is known whether the key is free.
    Tried,
    /// In the key's queue, behind someone else.
    Awaited,
    Given {
        access: Access,
        was_awaited: bool,
    },
}

enum Stage {
    Waiting {
        has_looked_ahead: bool,
    },
    /// Its wait is over, or it had none. It stays for the answers that the store owes it.
    LastChance,
    /// It had every key for a lease and did not come for them, so it has none until it is polled.
    Stalled,
    /// The error is told once these releases are done.
    Failed(Box<(Error, Vec<oneshot::Receiver<StoreError>>)>),
}

impl Access {
    /// Access that no store gave, and that does not run out.
    pub fn detached(fence: i64) -> Self {
        Self {
            claim: None,
            fence,
            is_borrowed: false,
            validity: Arc::new(Validity::until(Moment::START + FOREVER)),
        }
    }
}

impl KeyState {
    pub fn is_queued(&self) -> bool {
        matches!(self, Self::Tried | Self::Awaited)
    }

    pub fn claim(&self) -> Option<ClaimIndex> {
        if let Self::Given { access, .. } = self { access.claim } else { None }
    }
}

impl Request {
    pub fn new(
        queues: impl Iterator<Item = QueueIndex>,
        options: Options,
        is_nested: bool,
        arrival: Arrival,
        arrived_at: Moment,
        deadline: Moment,
    ) -> Self {
        let mut keys = SmallVec::new();
        queues.for_each(|queue| keys.push((queue, KeyState::Unasked)));
        let stage = match options.wait.is_never() {
            true => Stage::LastChance,
            false => Stage::Waiting { has_looked_ahead: false },
        };
        let missing = keys.len() as u16;
        Self {
            options,
            arrival,
            arrived_at,
            deadline,
            collect_by: deadline,
            is_nested,
            membership: Membership::None,
            keys,
            missing,
            stage,
            waker: None,
        }
    }

    pub fn len(&self) -> u16 {
        self.keys.len() as u16
    }

    pub fn key(&self, position: u16) -> (QueueIndex, &KeyState) {
        let (queue, state) = &self.keys[usize::from(position)];
        (*queue, state)
    }

    pub fn keys(&self) -> impl Iterator<Item = (QueueIndex, &KeyState)> {
        self.keys.iter().map(|(queue, state)| (*queue, state))
    }

    /// Returns the state that the key had.
    pub fn set_key(&mut self, position: u16, new: KeyState) -> KeyState {
        let is_given = |state: &KeyState| u16::from(matches!(state, KeyState::Given { .. }));
        let state = &mut self.keys[usize::from(position)].1;
        self.missing = self.missing + is_given(state) - is_given(&new);
        std::mem::replace(state, new)
    }

    /// The position of the lowest key that it waits for.
    pub fn awaited(&self) -> Option<u16> {
        let is_awaited = |(_, state)| matches!(state, &KeyState::Awaited);
        self.keys().position(is_awaited).map(|position| position as u16)
    }

    pub fn has_every_key(&self) -> bool {
        self.missing == 0 && !self.has_failed()
    }

    pub fn is_patient(&self) -> bool {
        matches!(self.stage, Stage::Waiting { .. })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.stage, Stage::Failed(_))
    }

    pub fn may_look_ahead(&self) -> bool {
        matches!(self.stage, Stage::Waiting { has_looked_ahead: false })
    }

    pub fn set_has_looked_ahead(&mut self, has_looked_ahead: bool) {
        if self.is_patient() {
            self.stage = Stage::Waiting { has_looked_ahead };
        }
    }

    pub fn is_stalled(&self) -> bool {
        matches!(self.stage, Stage::Stalled)
    }

    pub fn stall(&mut self) {
        self.stage = Stage::Stalled;
    }

    /// Goes on after a stall, with what is left of the wait and fresh time for the store.
    pub fn resume(&mut self, now: Moment) {
        self.stage = match now < self.deadline {
            true => Stage::Waiting { has_looked_ahead: false },
            false => Stage::LastChance,
        };
        (self.arrived_at, self.deadline) = (now, self.deadline.max(now));
    }

    pub fn end_wait(&mut self) {
        debug_assert!(self.is_patient());
        self.stage = Stage::LastChance;
    }

    /// Takes the keys out, for a request that enters or is over.
    pub fn take_keys(&mut self) -> impl Iterator<Item = (QueueIndex, KeyState)> + use<> {
        std::mem::take(&mut self.keys).into_iter()
    }

    pub fn fail(&mut self, error: Error, after: Vec<oneshot::Receiver<StoreError>>) {
        if !self.has_failed() {
            self.stage = Stage::Failed(Box::new((error, after)));
        }
    }

    /// The error, if the request has failed.
    pub fn poll_failure(&mut self, waker: &Waker) -> Poll<Option<Error>> {
        let Stage::Failed(failure) = &mut self.stage else { return Poll::Ready(None) };
        let (error, releases) = &mut **failure;
        while let Some(release) = releases.last_mut() {
            let _ = ready!(release.poll_unpin(&mut Context::from_waker(waker)));
            releases.pop();
        }
        Poll::Ready(Some(error.clone()))
    }

    /// Returns the waker that this one replaces.
    pub fn set_waker(&mut self, waker: &Waker) -> Option<Waker> {
        let is_known = self.waker.as_ref().is_some_and(|known| known.will_wake(waker));
        if is_known { None } else { self.waker.replace(waker.clone()) }
    }

    pub fn take_waker(&mut self) -> Option<Waker> {
        self.waker.take()
    }
}
