use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering},
};

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::{
    Key, Locker,
    clock::Moment,
    key::NamedKey,
    table::{Access, Confirm, Table},
};
use crate::store::Mode;

pub(super) type HeldKeys = SmallVec<Arc<HeldKey>, 1>;

/// One key as one owner holds it. Each guard that entered or re-entered it counts as an entry.
#[derive(Debug)]
pub(super) struct HeldKey {
    named: NamedKey,
    pub access: Access,
    mode: Mode,
    downgraded: AtomicBool,
    entries: AtomicU32,
}

impl HeldKey {
    pub fn new(named: NamedKey, mode: Mode, access: Access) -> Arc<Self> {
        Arc::new(Self { named, access, mode, downgraded: false.into(), entries: 1.into() })
    }

    pub fn key(&self) -> &Key {
        self.named.key()
    }

    pub fn name(&self) -> &SmolStr {
        self.named.name()
    }

    pub fn mode(&self) -> Mode {
        if self.downgraded.load(Ordering::Acquire) { Mode::Shared } else { self.mode }
    }

    pub fn entries(&self) -> u32 {
        self.entries.load(Ordering::Acquire)
    }

    /// Counts one more entry, unless the key has been released.
    pub fn reenter(&self) -> bool {
        let one_more = |entries: u32| (entries > 0).then_some(entries + 1);
        self.entries.try_update(Ordering::AcqRel, Ordering::Acquire, one_more).is_ok()
    }

    pub fn downgrade(&self, table: &mut Table) {
        // The last entry is counted out before the table releases it.
        if self.entries() > 0 && self.mode() == Mode::Exclusive {
            self.downgraded.store(true, Ordering::Release);
            if let Some(claim) = self.access.claim {
                table.downgrade(claim);
            }
        }
    }

    /// Counts out one entry of each key, and releases together those that had no other.
    pub fn leave_all(
        keys: &[Arc<HeldKey>],
        locker: &Locker,
        mut confirm: impl FnMut() -> Option<Confirm>,
    ) -> Option<Moment> {
        let last_out = keys.iter().filter(|held| held.entries.fetch_sub(1, Ordering::AcqRel) == 1);
        let mut claims = last_out.filter_map(|held| held.access.claim).peekable();
        claims.peek()?;
        let engine = locker.engine();
        Some(engine.change(|table| {
            for claim in claims {
                match (confirm(), engine.immediate_store()) {
                    (None, Some(store)) => table.release_at_once(claim, store),
                    (confirm, _) => table.release(claim, confirm),
                }
            }
            table.now()
        }))
    }
}
