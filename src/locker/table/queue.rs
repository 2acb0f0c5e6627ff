//! A first-in, first-out list from which any entry can leave in constant time.

use slab::Slab;

/// One ticket's place in the queue of one key.
pub(super) struct Spot {
    pub ticket: usize,
    /// Which of the ticket's keys this is.
    pub part: usize,
    /// Stays only until it is known whether the key is free.
    pub is_try: bool,
    /// Waits if the key is taken, so it may as well ask for a place in the store's line.
    pub would_wait: bool,
    pub heard: Heard,
    previous: Option<usize>,
    next: Option<usize>,
}

impl Spot {
    pub fn new(ticket: usize, part: usize, is_try: bool, would_wait: bool) -> Self {
        Self { ticket, part, is_try, would_wait, heard: Heard::Nothing, previous: None, next: None }
    }
}

/// What has passed between lane and store since a try arrived. An older answer does not refuse it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Heard {
    Nothing,
    Question,
    Refusal,
}

/// The ends of a list whose entries live in a slab that all lanes share.
#[derive(Default)]
pub(super) struct Queue {
    first: Option<usize>,
    last: Option<usize>,
    len: usize,
    tries: usize,
}

impl Queue {
    pub fn first(&self) -> Option<usize> {
        self.first
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn has_tries(&self) -> bool {
        self.tries > 0
    }

    pub fn push(&mut self, spots: &mut Slab<Spot>, spot: Spot) -> usize {
        self.tries += usize::from(spot.is_try);
        let spot = spots.insert(Spot { previous: self.last, ..spot });
        match self.last.replace(spot) {
            Some(previous) => spots[previous].next = Some(spot),
            None => self.first = Some(spot),
        }
        self.len += 1;
        spot
    }

    pub fn remove(&mut self, spots: &mut Slab<Spot>, spot: usize) -> Spot {
        let spot = spots.remove(spot);
        match spot.previous {
            Some(previous) => spots[previous].next = spot.next,
            None => self.first = spot.next,
        }
        match spot.next {
            Some(next) => spots[next].previous = spot.previous,
            None => self.last = spot.previous,
        }
        self.len -= 1;
        self.tries -= usize::from(spot.is_try);
        spot
    }

    /// Turns a try into a spot that waits.
    pub fn stay(&mut self, spots: &mut Slab<Spot>, spot: usize) {
        self.tries -= usize::from(std::mem::take(&mut spots[spot].is_try));
        spots[spot].would_wait = true;
    }

    /// Moves the spots that have heard `before` on to `now`.
    pub fn hear(&self, spots: &mut Slab<Spot>, before: Heard, now: Heard) {
        let mut cursor = self.last.filter(|_| self.has_tries());
        while let Some(spot) = cursor.map(|spot| &mut spots[spot])
            && spot.heard < now
        {
            if spot.heard == before {
                spot.heard = now;
            }
            cursor = spot.previous;
        }
    }

    pub fn iter(&self, spots: &Slab<Spot>) -> impl Iterator<Item = usize> {
        std::iter::successors(self.first, |&spot| spots[spot].next)
    }

    /// The tries, last first. They do not stay long, so they are all near the end.
    pub fn tries(&self, spots: &Slab<Spot>) -> impl Iterator<Item = usize> {
        std::iter::successors(self.last, |&spot| spots[spot].previous)
            .filter(|&spot| spots[spot].is_try)
            .take(self.tries)
    }
}
