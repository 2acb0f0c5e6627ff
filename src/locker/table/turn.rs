//! Who is inside one granted claim, and whether it takes anyone else.
//!
//! A finished hold passes its claim to the next local waiter with no round trip, for as long as the
//! turn lasts. An exclusive claim serves readers too, several at once.

use std::time::Duration;

use crate::{
    locker::clock::Moment,
    store::{FENCES_PER_GRANT, Mode},
};

/// The longest that an instance keeps a key from others on a guess.
pub(super) const SHORT_TURN: Duration = Duration::from_millis(12);
/// Long enough to dwarf a hand-off between instances, short enough that none waits long.
const CONTESTED_TURN: Duration = Duration::from_millis(18);
/// For a key that no other instance was seen to want, and for holds so long that a contested turn
/// would have only a few.
pub(super) const LONG_TURN: Duration = Duration::from_millis(40);
const FEW_HOLDS: u32 = 48;
/// A newcomer sits out one such turn, and those after it are contested.
const LONE_TURN: Duration = Duration::from_millis(100);

/// How long a turn takes new holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Length {
    /// Only those that can enter as it begins.
    OneEntry,
    /// Another instance had the key before this one, and may want it back.
    Contested,
    Uncontested,
    /// It follows a turn of this instance, and no other instance was in line.
    Alone,
    /// A contested one that had ended. It takes only those that can enter as it resumes.
    Resumed,
}

/// A writer is inside alone, and no two holds get the same fence.
#[derive(Debug)]
pub(super) struct Turn {
    grant: u64,
    began_at: Moment,
    length: Length,
    /// Those who waited for the grant are still being let in.
    is_opening: bool,
    served: u32,
    inside: Inside,
    /// Until then it goes on with nobody inside.
    stays_until: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Inside {
    Nobody,
    /// A writer, or the holder of a permit.
    One,
    Readers(u32),
}

impl Turn {
    pub fn new(grant: u64, length: Length, now: Moment) -> Self {
        Self {
            grant,
            began_at: now,
            length,
            is_opening: true,
            served: 0,
            inside: Inside::Nobody,
            stays_until: None,
        }
    }

    pub fn grant(&self) -> u64 {
        self.grant
    }

    pub fn is_contested(&self) -> bool {
        matches!(self.length, Length::Contested | Length::Resumed)
    }

    pub fn holders(&self) -> u32 {
        match self.inside {
            Inside::Nobody => 0,
            Inside::One => 1,
            Inside::Readers(readers) => readers,
        }
    }

    pub fn is_unused(&self) -> bool {
        self.served == 0
    }

    /// Whether a claim in mode `held` can take a request in mode `asked`.
    pub fn has_room(&self, held: Mode, asked: Mode, now: Moment) -> bool {
        let fits = match (held, asked) {
            (Mode::Exclusive | Mode::Shared, Mode::Shared) => self.inside != Inside::One,
            _ => held == asked && self.inside == Inside::Nobody,
        };
        fits && (self.is_opening || now < self.ends_at())
    }

    /// Counts in a request that [has room](Self::has_room), and returns its fence.
    pub fn enter(&mut self, asked: Mode) -> i64 {
        let fence = self.grant * FENCES_PER_GRANT + u64::from(self.served);
        self.inside = match asked {
            Mode::Shared => Inside::Readers(self.holders() + 1),
            Mode::Exclusive | Mode::Permits(_) => Inside::One,
        };
        self.served += 1;
        if asked == Mode::Exclusive { fence as i64 } else { 0 }
    }

    pub fn stay_until(&mut self, until: Moment) {
        self.stays_until = Some(until);
    }

    /// If nobody is inside, until when it waits for someone to come.
    pub fn idles_until(&self) -> Option<Moment> {
        self.stays_until.filter(|_| self.inside == Inside::Nobody).map(|it| it.min(self.ends_at()))
    }

    /// Opens the turn again, unless it is as old as `limit` or has run its course.
    pub fn resume(&mut self, limit: Duration, now: Moment) -> bool {
        self.length = Length::Resumed;
        self.is_opening = now < self.began_at + limit.min(SHORT_TURN) && self.has_fence_left();
        self.is_opening
    }

    pub fn finish_opening(&mut self) {
        self.is_opening = false;
    }

    pub fn leave(&mut self) {
        self.inside = match self.inside {
            Inside::Readers(readers @ 2..) => Inside::Readers(readers - 1),
            Inside::Readers(_) | Inside::One => Inside::Nobody,
            Inside::Nobody => unreachable!("only a holder leaves"),
        };
    }

    /// Makes a reader of whoever is inside, and takes nobody else.
    pub fn downgrade(&mut self) {
        if self.inside == Inside::One {
            self.inside = Inside::Readers(1);
        }
        self.length = Length::OneEntry;
    }

    /// If only readers are inside, when they should stop keeping out the readers elsewhere.
    pub fn readers_share_at(&self) -> Option<Moment> {
        matches!(self.inside, Inside::Readers(_))
            .then(|| self.ends_at().min(self.began_at + SHORT_TURN))
    }

    /// How many more holds are likely to begin within [`SHORT_TURN`], going by those so far.
    pub fn holds_to_come(&self, now: Moment) -> usize {
        let Some(usual) = (now - self.began_at).checked_div(self.served.saturating_sub(1)) else {
            return 0;
        };
        let left = (self.ends_at() - now).min(SHORT_TURN);
        left.div_duration_f64(usual) as usize
    }

    fn has_fence_left(&self) -> bool {
        u64::from(self.served) < FENCES_PER_GRANT
    }

    fn ends_at(&self) -> Moment {
        self.began_at
            + match self.length {
                _ if !self.has_fence_left() => Duration::ZERO,
                Length::OneEntry | Length::Resumed => Duration::ZERO,
                Length::Contested if self.served >= FEW_HOLDS => CONTESTED_TURN,
                Length::Contested | Length::Uncontested => LONG_TURN,
                Length::Alone => LONE_TURN,
            }
    }
}
