//! What a store demands of its servers.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use redis::InfoDict;
use tokio::sync::watch;

use crate::store::StoreError;

/// Shared by all the nodes of one store.
pub(super) struct Policy {
    replicas: AtomicUsize,
    replicas_fixed: AtomicBool,
    allow_eviction: AtomicBool,
    is_cluster: bool,
    doubts: watch::Sender<()>,
}

impl Policy {
    pub(super) fn new(replicas: Option<usize>, allow_eviction: bool, is_cluster: bool) -> Self {
        Self {
            replicas: replicas.unwrap_or(0).into(),
            replicas_fixed: replicas.is_some().into(),
            allow_eviction: allow_eviction.into(),
            is_cluster,
            doubts: watch::Sender::new(()),
        }
    }

    /// How many replicas must acknowledge a grant.
    pub(super) fn replicas(&self) -> usize {
        self.replicas.load(Relaxed)
    }

    pub(super) fn fix_replicas(&self, count: usize) {
        self.replicas_fixed.store(true, Relaxed);
        self.replicas.store(count, Relaxed);
    }

    /// There is no way back: a primary that has lost its replicas may be one that was replaced.
    pub(super) fn note_replicas(&self) {
        if !self.replicas_fixed.load(Relaxed) {
            self.replicas.store(1, Relaxed);
        }
    }

    pub(super) fn allow_eviction(&self) {
        self.allow_eviction.store(true, Relaxed);
    }

    /// Whether the user has settled everything that `INFO` would be asked for.
    pub(super) fn needs_no_info(&self) -> bool {
        self.replicas_fixed.load(Relaxed) && self.allow_eviction.load(Relaxed)
    }

    /// Refuses a server that cannot keep locks. Returns how many replicas it has.
    pub(super) fn admit(&self, info: &InfoDict) -> Result<usize, StoreError> {
        let field = |name: &str| info.get::<String>(name).unwrap_or_default();
        if info.contains_key(&"sentinel_masters") {
            return Err(StoreError::permanent("this is a sentinel: use `redis+sentinel://`"));
        }
        if field("cluster_enabled") == "1" && !self.is_cluster {
            return Err(StoreError::permanent(
                "this Redis is in a cluster: use `redis+cluster://`",
            ));
        }
        if field("role") == "slave" {
            return Err(StoreError::transient("this Redis server is a replica, not the primary"));
        }
        let eviction = field("maxmemory_policy");
        if !matches!(&*eviction, "noeviction" | "") && !self.allow_eviction.load(Relaxed) {
            return Err(StoreError::permanent(format!(
                "Redis may evict a live lock, since its `maxmemory-policy` is `{eviction}`: set it \
                 to `noeviction`, or accept the risk with `allow_eviction=true` in the URL"
            )));
        }
        // A backup tool also shows as a replica, but one that listens on no port.
        let replicas = (0..info.get("connected_slaves").unwrap_or(0_usize))
            .map(|index| field(&format!("slave{index}")))
            .filter(|replica| replica.contains("state=online") && !replica.contains("port=0,"))
            .count();
        if replicas > 0 {
            self.note_replicas();
        }
        Ok(replicas)
    }

    /// Has every locker on this store ask about its claims.
    pub(super) fn recheck_claims(&self) {
        self.doubts.send_replace(());
    }

    pub(super) fn doubts(&self) -> watch::Receiver<()> {
        self.doubts.subscribe()
    }
}
