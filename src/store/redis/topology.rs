//! Which primary a call goes to.

use std::sync::Arc;

use super::{
    call::{Call, Slot},
    connection::{Dialer, Session},
    node::{Answer, Node, Source},
    policy::Policy,
    url::{Kind, RedisUrl},
};
use crate::store::StoreError;

pub(super) enum Topology {
    /// One primary at a time, at a fixed address or found through sentinels.
    Primary(Arc<Node>),
}

impl Topology {
    pub(super) fn new(url: &RedisUrl, policy: &Arc<Policy>) -> Result<Self, StoreError> {
        let source = match url.kind {
            Kind::Single => Source::Fixed(Dialer::Client(url.client(&url.servers[0])?.into())),
            _ => return Err(StoreError::permanent("this topology is not supported yet")),
        };
        Ok(Self::Primary(Node::new(source, policy.clone())))
    }

    pub(super) fn slot_count(&self) -> usize {
        match self {
            Self::Primary(_) => 1,
        }
    }

    pub(super) fn slot_of(&self, _name: &str) -> Slot {
        match self {
            Self::Primary(_) => Slot::default(),
        }
    }

    pub(super) async fn run_one(&self, call: &Call) -> Result<Answer, StoreError> {
        match self {
            Self::Primary(node) => node.run_one(call).await,
        }
    }

    /// Each primary, with one of its slots.
    pub(super) async fn primaries(&self) -> Result<Vec<(Arc<Node>, Slot)>, StoreError> {
        match self {
            Self::Primary(node) => Ok(vec![(node.clone(), Slot::default())]),
        }
    }

    /// A session with a server that hears every wake-up.
    pub(super) async fn any_session(&self) -> Result<Arc<Session>, StoreError> {
        match self {
            Self::Primary(node) => node.session().await,
        }
    }
}
