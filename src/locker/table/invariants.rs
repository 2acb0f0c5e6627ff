//! What is true of the table whenever it has caught up.

use std::collections::BTreeMap;

use super::{
    Table, claim::Role, request::KeyState, rota::Membership, timers::Owner, waiters::Patience,
};

/// A check takes time in proportion to the table, so larger ones are left alone.
const LARGEST_CHECKED: usize = 200;

impl Table {
    /// Panics if the table contradicts itself. Debug builds call this after every change.
    pub fn check_invariants(&self) {
        let size = self.requests.len() + self.claims.all().len();
        let room = self.requests.capacity() + self.claims.all().capacity();
        if size <= LARGEST_CHECKED && room <= 16 * LARGEST_CHECKED {
            self.check_claims();
            self.check_queues();
            self.check_requests();
        }
    }

    fn check_claims(&self) {
        let mut releasing = 0;
        for (index, slot) in self.claims.all().iter() {
            let (claim, queue) = (&slot.claim, &self.queues[slot.queue]);
            let role = claim.role();
            assert_ne!(role, Role::Gone);
            assert_eq!(queue.asking().contains(&index), role == Role::Asking);
            assert_eq!(queue.exclusive() == Some(index), role == Role::Exclusive);
            let has_holders = matches!(role, Role::Exclusive | Role::Partial | Role::Lost);
            let is_in_use =
                claim.holders() > 0 || claim.turn().is_some_and(|it| it.idles_until().is_some());
            assert_eq!(is_in_use, has_holders, "a key is kept for nobody");
            assert_eq!(slot.is_listed(), claim.is_due(), "a message would never be sent");
            if let Some(needed) = claim.next_timer() {
                let timer = self.timers.due_at(Owner::Claim(index));
                assert!(timer.is_some_and(|at| at <= needed), "a claim's timer is late");
            }
            releasing += usize::from(role == Role::Releasing);
        }
        assert_eq!(releasing, self.releasing);
    }

    fn check_queues(&self) {
        let mut users = BTreeMap::new();
        let of_claims = self.claims.all().iter().map(|(_, slot)| slot.queue);
        let of_requests =
            self.requests.iter().flat_map(|(_, it)| it.keys().map(|(queue, _)| queue));
        let of_private = self.queues.all().iter().filter_map(|(_, queue)| queue.common());
        for queue in of_claims.chain(of_requests).chain(of_private) {
            *users.entry(queue).or_insert(0) += 1;
        }
        for (index, queue) in self.queues.all().iter() {
            assert_eq!(Some(&queue.users()), users.get(&index));
            let needs_claim = queue.waiters.len() > 0 && queue.exclusive().is_none();
            assert_eq!(!queue.asking().is_empty(), needs_claim, "a queue has the wrong claims");
            for waiter in queue.waiters.iter() {
                let request = &self.requests[waiter.request];
                let (its_queue, key) = request.key(waiter.position);
                assert!(
                    its_queue == index && key.is_queued() && request.arrival == waiter.arrival()
                );
                assert_eq!(waiter.patience == Patience::GivesUp, !request.is_patient());
            }
        }
    }

    fn check_requests(&self) {
        let mut queued = 0;
        for (index, request) in self.requests.iter() {
            let count =
                |which: fn(&KeyState) -> bool| request.keys().filter(|it| which(it.1)).count();
            let awaited = count(|key| matches!(key, KeyState::Awaited));
            assert!(awaited <= 1, "a set waits for two keys");
            let is_parked = request.membership == Membership::Parked || request.is_stalled();
            assert!(
                awaited == 1 || is_parked || count(|key| matches!(key, KeyState::Unasked)) == 0
            );
            if let Some(awaited) = request.awaited().filter(|_| request.may_look_ahead()) {
                let mut higher = request.keys().skip(usize::from(awaited) + 1);
                assert!(higher.all(|(_, key)| key.claim().is_none()), "sets could deadlock");
            }
            let is_pending = !request.has_failed() && !request.is_stalled();
            let has_timer = self.timers.due_at(Owner::Request(index)).is_some();
            assert!(has_timer || !is_pending, "a request would wait for ever");
            queued += count(KeyState::is_queued);
        }
        assert_eq!(queued, self.queues.all().iter().map(|(_, it)| it.waiters.len()).sum::<usize>());
    }
}
