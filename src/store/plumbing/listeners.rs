use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::store::{InstanceId, Listener, Signal};

/// The lockers that a store's signals can reach. Clones share them.
#[derive(Clone, Default)]
pub(in crate::store) struct Listeners(Arc<Mutex<HashMap<InstanceId, Listener>>>);

/// Keeps a locker among the [`Listeners`] until it is dropped.
#[must_use]
pub(in crate::store) struct Subscribed<'a>(&'a Listeners, &'a Listener);

impl Listeners {
    /// Adds a locker for as long as it runs, and has it check what it may have missed so far.
    pub fn add(&self, listener: Listener) {
        let mut all = self.0.lock();
        all.retain(|_, other| !other.is_closed());
        listener.send(Signal::CheckAll);
        all.insert(listener.instance(), listener);
    }

    /// Adds a locker while its subscription is up. It checks its claims again when that ends.
    pub fn subscribe<'a>(&'a self, listener: &'a Listener) -> Subscribed<'a> {
        self.add(listener.clone());
        Subscribed(self, listener)
    }

    pub fn contains(&self, instance: InstanceId) -> bool {
        self.0.lock().contains_key(&instance)
    }

    pub fn owner_of(&self, instance: InstanceId) -> Option<String> {
        self.0.lock().get(&instance).map(|listener| listener.owner().to_owned())
    }

    /// What people call each locker that still runs.
    pub fn owners(&self) -> Vec<(InstanceId, String)> {
        let all = self.0.lock();
        let running = all.values().filter(|listener| !listener.is_closed());
        running.map(|listener| (listener.instance(), listener.owner().to_owned())).collect()
    }

    pub fn send(&self, instance: InstanceId, signal: Signal) {
        if let Some(listener) = self.0.lock().get(&instance) {
            listener.send(signal);
        }
    }

    /// Has every locker check its claims.
    pub fn check_all(&self) {
        self.0.lock().values().for_each(|listener| listener.send(Signal::CheckAll));
    }
}

impl Drop for Subscribed<'_> {
    fn drop(&mut self) {
        let Self(listeners, listener) = self;
        listeners.0.lock().remove(&listener.instance());
        listener.send(Signal::CheckAll);
    }
}
