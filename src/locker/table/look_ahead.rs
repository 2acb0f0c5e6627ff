//! Sets that are about to be served in a turn try their other keys beforehand.
//!
//! Otherwise each cart with the hot product in it would keep that key for a round trip to fetch the
//! rest. A set that looks ahead has higher keys while it waits for a lower one, which could be part
//! of a deadlock. So it gives them back when the turn ends, and takes none that is wanted here.

use smallvec::SmallVec;

use super::{Table, queue::Spot, timers::Owner, turn::TURN};
use crate::locker::clock::Moment;

/// Enough short holds to fill a round trip.
const FARTHEST: usize = 16;

impl Table {
    /// For a turn that ends at `end`, and has just passed its claim on.
    pub(super) fn look_ahead(&mut self, lane: usize, end: Moment) {
        // Later, or with longer holds, those behind would not be reached.
        if end - self.now < TURN / 2 {
            return;
        }
        let next = self.lanes[lane].queue.iter(&self.spots).take(FARTHEST);
        let next: SmallVec<[usize; FARTHEST]> =
            next.filter(|&spot| self.may_look_ahead(&self.spots[spot])).collect();
        for spot in next {
            let ticket = self.spots[spot].ticket;
            self.tickets[ticket].has_looked_ahead = true;
            self.ask_for_idle_keys(ticket, true, false);
            self.set_timer(Owner::Ticket(ticket), end);
        }
    }

    fn may_look_ahead(&self, spot: &Spot) -> bool {
        let ticket = &self.tickets[spot.ticket];
        let higher = &ticket.parts[spot.part + 1..];
        !(spot.is_try || ticket.has_looked_ahead || higher.is_empty())
            && higher.iter().all(|part| self.lanes[part.lane].waiters == 1)
    }
}
