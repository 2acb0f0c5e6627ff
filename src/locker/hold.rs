use std::{
    fmt,
    panic::Location,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use smol_str::SmolStr;
use tracing::Span;

use super::{
    Acquire, Error, Key, Locker,
    acquire::Wanted,
    clock::Clock,
    family::Family,
    held_key::{HeldKey, HeldKeys},
    table::Access,
    telemetry,
    watch::{Lost, Watch},
};
use crate::store::Mode;

/// What the code inside a lock knows about it: its fence, and whether it still holds.
///
/// A handler gets one from the layer, and a [`Guard`](crate::Guard) dereferences to one. Clones are
/// cheap and can go to other tasks, but they do not keep the lock.
#[derive(Clone)]
pub struct Hold(Arc<HoldState>);

struct HoldState {
    locker: Locker,
    /// Sorted by name, and never empty.
    keys: HeldKeys,
    /// The owner's first hold, unless this is it.
    root: Option<Hold>,
    /// In the root: the owner's later keys. Also keeps re-entry and downgrade apart.
    family: Mutex<Family>,
    ended: AtomicBool,
    /// Whether anyone has called [`Hold::lost`], and may have to be told of the end.
    is_watched: AtomicBool,
    span: Span,
}

impl Hold {
    pub(super) fn new(locker: Locker, keys: HeldKeys, owner: Option<Hold>) -> Self {
        let first = &keys[0];
        let span = telemetry::hold_span(first.key().resource(), first.name(), first.access.fence);
        Self(Arc::new(HoldState {
            locker,
            keys,
            root: owner.map(|owner| owner.root().clone()),
            family: Mutex::default(),
            ended: false.into(),
            is_watched: false.into(),
            span,
        }))
    }

    /// A hold that no store knows of and that is never lost, for calling a handler in a test.
    /// Further keys taken through it come from a memory store of its own.
    ///
    /// ```
    /// let hold = tower_lock::Hold::detached(("order", 7), 42);
    /// assert_eq!((hold.key().as_str(), hold.fence()), ("order:7", 42));
    /// ```
    pub fn detached(key: impl Into<Key>, fence: i64) -> Self {
        Self::detached_all([(key, fence)])
    }

    /// As [`detached`](Self::detached), for a set of keys, each with its fence.
    ///
    /// # Panics
    ///
    /// If there is no key.
    #[track_caller]
    pub fn detached_all(fences: impl IntoIterator<Item = (impl Into<Key>, i64)>) -> Self {
        let locker = Locker::memory();
        let held = fences.into_iter().map(|(key, fence)| {
            HeldKey::new(locker.named(&key.into()), Mode::Exclusive, Access::detached(fence))
        });
        let mut keys: HeldKeys = held.collect();
        assert!(!keys.is_empty(), "a hold has at least one key");
        keys.sort_by(|a, b| a.name().cmp(b.name()));
        keys.dedup_by(|a, b| a.name() == b.name());
        Self::new(locker, keys, None)
    }

    /// A number that is higher for each exclusive hold of the key than for any before it. Have the
    /// resource refuse writes that bear a lower one than it has seen.
    ///
    /// Shared holds and permits have no fence, and give 0.
    ///
    /// A set has a fence for each key: use [`fence_of`](Self::fence_of) or [`fences`](Self::fences).
    /// This gives that of [`key`](Self::key), which is wrong for the others, and warns once.
    #[track_caller]
    pub fn fence(&self) -> i64 {
        if self.0.keys.len() > 1 && self.mode() == Mode::Exclusive {
            static WARNED: Once = Once::new();
            let caller = Location::caller();
            WARNED.call_once(|| {
                tracing::warn!(%caller, "each key of a set has its own fence: use `fence_of`");
            });
        }
        self.0.keys[0].access.fence
    }

    /// The keys, sorted and distinct, each with its fence.
    pub fn fences(&self) -> impl ExactSizeIterator<Item = (&Key, i64)> {
        self.0.keys.iter().map(|held| (held.key(), held.access.fence))
    }

    /// The fence of any key that this hold has, or that its owner holds now, as through an outer
    /// layer. Name a combined id by its parts, and an exact name with [`Key::exact`].
    ///
    /// ```
    /// let hold = tower_lock::Hold::detached_all([("seat:gala:A1", 41), ("seat:gala:B%3A12", 42)]);
    /// assert_eq!(hold.fence_of(("seat", "gala", "B:12")), Some(42));
    /// ```
    pub fn fence_of(&self, key: impl Into<Key>) -> Option<i64> {
        let name = self.0.locker.name_of(&key.into());
        let held = self.0.find(&name).cloned().or_else(|| {
            let root = self.root();
            root.0.find_in_family(&root.0.family.lock(), &self.0.locker, &name)
        });
        held.map(|held| held.access.fence)
    }

    /// The key, or the first of a set in sorted order.
    pub fn key(&self) -> &Key {
        self.0.keys[0].key()
    }

    /// The keys, sorted and distinct.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.0.keys.iter().map(|held| held.key())
    }

    /// How [`key`](Self::key) is held.
    pub fn mode(&self) -> Mode {
        self.0.keys[0].mode()
    }

    /// How many times the owner has entered [`key`](Self::key) and not yet left it.
    pub fn count(&self) -> u32 {
        self.0.keys[0].entries()
    }

    /// Whether every key is still protected, by the clock at this moment. Once false, it stays so.
    pub fn is_held(&self) -> bool {
        let now = self.clock().now();
        !self.0.ended.load(Ordering::SeqCst)
            && self.0.keys.iter().all(|held| held.access.validity.holds_at(now))
    }

    /// Resolves when [`is_held`](Self::is_held) turns false: a key was lost, or the hold is over.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on the hold.
    pub async fn lost(&self) {
        self.0.is_watched.store(true, Ordering::SeqCst);
        Lost { hold: self, watch: Watch::default() }.await;
    }

    /// Locks a key for the same owner. If the owner has it already, that costs no round trip and
    /// keeps its fence, and the key is released when its last guard is dropped.
    ///
    /// The request fails with [`Error::Upgrade`] if the owner has the key in a weaker mode, and
    /// with [`Error::Lost`] if this hold or that key is no longer held.
    pub fn lock(&self, key: impl Into<Key>) -> Acquire {
        self.0.locker.lock(key).within(self)
    }

    /// As [`lock`](Self::lock), for a set of keys.
    pub fn lock_all(&self, keys: impl IntoIterator<Item: Into<Key>>) -> Acquire {
        self.0.locker.lock_all(keys).within(self)
    }

    /// Turns this hold's exclusive keys into shared ones, with no writer getting in between.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the hold is no longer held. [`Error::Upgrade`] if a key has been entered
    /// more than once, since the other entries count on having it alone, or if it is a reservation.
    pub fn downgrade(&self) -> Result<(), Error> {
        let _no_reentry = self.root().0.family.lock();
        let keys = &self.0.keys;
        // Counted first: a guard ends its hold before it gives up its entries.
        let reentered = keys.iter().any(|s| s.mode() == Mode::Exclusive && s.entries() > 1);
        if !self.is_held() {
            return Err(Error::Lost);
        }
        if reentered || keys.iter().any(|held| held.access.is_borrowed) {
            return Err(Error::Upgrade);
        }
        self.0.locker.engine().change(|table| keys.iter().for_each(|held| held.downgrade(table)));
        Ok(())
    }

    /// The `lock.hold` span, for instrumenting the work done inside the lock.
    pub fn span(&self) -> &Span {
        &self.0.span
    }

    /// Re-enters those of `wanted` that the owner holds, and removes them from it.
    pub(super) fn reenter(
        &self,
        locker: &Locker,
        wanted: &mut Wanted,
        mode: Mode,
    ) -> Result<HeldKeys, Error> {
        if !self.is_held() {
            return Err(Error::Lost);
        }
        let root = self.root();
        let family = root.0.family.lock();
        let held = wanted.iter().filter_map(|it| root.0.find_in_family(&family, locker, it.name()));
        let mut keys: HeldKeys = held.collect();
        for held in &keys {
            if !held.access.validity.holds_at(locker.engine().clock.now()) {
                return Err(Error::Lost);
            }
            if held.mode() != Mode::Exclusive && held.mode() != mode {
                return Err(Error::Upgrade);
            }
        }
        keys.retain(|held| held.reenter());
        wanted.retain(|it| keys.binary_search_by(|held| held.name().cmp(it.name())).is_err());
        Ok(keys)
    }

    /// Lets this hold's owner re-enter a key that `locker` has just given it.
    pub(super) fn adopt(&self, locker: &Locker, held: &Arc<HeldKey>) {
        self.root().0.family.lock().add(locker.instance(), held);
    }

    /// Marks the hold as over, and returns whether it was not yet.
    pub(super) fn end(&self) -> bool {
        let was_over = self.0.ended.swap(true, Ordering::SeqCst);
        // A watch that this does not see will itself see the end.
        if self.0.is_watched.load(Ordering::SeqCst) {
            for held in &self.0.keys {
                held.access.validity.wake(self.identity()..=self.identity());
            }
        }
        !was_over
    }

    pub(super) fn has_owner_of(&self, other: &Hold) -> bool {
        Arc::ptr_eq(&self.root().0, &other.root().0)
    }

    /// How this hold has the key that the store calls `name`, if it has it.
    pub(super) fn mode_of(&self, name: &str) -> Option<Mode> {
        self.0.find(name).map(|held| held.mode())
    }

    pub(super) fn locker(&self) -> &Locker {
        &self.0.locker
    }

    /// Tells this hold from every other that is alive.
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn held_keys(&self) -> &HeldKeys {
        &self.0.keys
    }

    pub(super) fn clock(&self) -> &Clock {
        &self.0.locker.engine().clock
    }

    fn root(&self) -> &Hold {
        self.0.root.as_ref().unwrap_or(self)
    }
}

impl HoldState {
    fn find(&self, name: &str) -> Option<&Arc<HeldKey>> {
        let index = self.keys.binary_search_by(|held| held.name().as_str().cmp(name));
        index.ok().map(|index| &self.keys[index])
    }

    fn find_in_family(
        &self,
        family: &Family,
        locker: &Locker,
        name: &SmolStr,
    ) -> Option<Arc<HeldKey>> {
        let own = self.find(name).filter(|held| held.entries() > 0 && self.locker.is(locker));
        own.cloned().or_else(|| family.find(locker.instance(), name))
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold")
            .field("keys", &self.keys().map(Key::as_str).collect::<Vec<_>>())
            .field("mode", &self.mode())
            .field("fences", &self.fences().map(|(_, fence)| fence).collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}
