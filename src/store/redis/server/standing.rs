//! May this server grant now? A pure state machine, for one run of one server.
//!
//! A primary that has a replica can be replaced by it, and the first sign is that the replica goes
//! away. So a grant needs the replicas' acknowledgement, and that demand is lowered only when they
//! have been gone for a while and the server's authority still names it.
//!
//! Sentinels leave a replaced primary its other replicas for a while, so there acknowledgements
//! alone prove nothing: the promoted replica may have come and gone uncounted. Each grant therefore
//! counts the replicas that have ever left, and after any departure the sentinels are asked first.

use std::time::Duration;

use tokio::time::Instant;

use super::Oversight;

/// How long the authority has to learn of a failover, if all replicas are gone or only some.
const GRACE: Duration = Duration::from_secs(2);
const GRACE_WITH_SOME_LEFT: Duration = Duration::from_millis(1500);
/// How long the word of an authority that can promote an absent replica lasts.
const WORD_LASTS: Duration = Duration::from_secs(4);
/// How long a sentinel that cannot be asked has to tell the others of a replica that it promoted.
const ANNOUNCEMENT: Duration = Duration::from_millis(2500);
/// How long a replica is expected back where no authority says that there should be one.
const VIGIL: Duration = Duration::from_mins(5);

/// The replicas that are online. Each acknowledges at least once a second while it can.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replicas {
    /// Those heard from in the last few seconds.
    pub attached: usize,
    /// Those that have not missed a turn.
    pub prompt: usize,
    /// Changes whenever one disconnects, online or not.
    pub departures: u64,
}

impl Replicas {
    pub fn add(&mut self, seconds_of_silence: u64) {
        self.attached += usize::from(seconds_of_silence < 5);
        self.prompt += usize::from(seconds_of_silence < 2);
    }
}

/// What a grant needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Nothing,
    /// That the server still has no replica afterwards: one is expected.
    NoReplica,
    Acknowledgements(usize),
}

impl Demand {
    pub fn replicas(self) -> usize {
        if let Self::Acknowledgements(count) = self { count } else { 0 }
    }
}

pub struct Standing {
    /// The user's own number, which nothing changes.
    fixed: Option<usize>,
    oversight: Oversight,
    needed: usize,
    /// How many replicas keep up, and when enough last did.
    present: usize,
    enough_at: Option<Instant>,
    last_wait_failed: bool,
    has_lowered: bool,
    /// When the authority last named the server, while that is all that lets it grant.
    named_at: Option<Instant>,
    /// Promoted, and seen with no replica since, so that none is missing.
    is_sole_heir: bool,
    vigil_ends: Option<Instant>,
    can_wait: bool,
    departures: Option<u64>,
    doubt: Option<Doubt>,
}

/// A replica has left, and the sentinels have yet to say that it was not promoted.
#[derive(Clone, Copy)]
struct Doubt {
    noticed: Instant,
    /// From when the word of a mere majority ends it.
    announced_by: Instant,
}

impl Standing {
    /// The standing of a server that is met for the first time, and that was `promoted` or not.
    pub fn new(fixed: Option<usize>, oversight: Oversight, promoted: bool) -> Self {
        Self {
            fixed,
            oversight,
            // Under an authority that promotes replicas, a primary without any may be an old one.
            needed: usize::from(oversight != Oversight::None),
            present: 0,
            enough_at: None,
            last_wait_failed: false,
            has_lowered: false,
            named_at: None,
            is_sole_heir: promoted,
            vigil_ends: None,
            can_wait: true,
            departures: None,
            doubt: None,
        }
    }

    pub fn demand(&self, now: Instant) -> Demand {
        let word_has_lapsed = self.lives_on_word()
            && self.named_at.is_none_or(|named_at| now >= named_at + WORD_LASTS);
        let expects_replica =
            self.oversight != Oversight::None || self.vigil_ends.is_some_and(|end| now < end);
        match self.fixed {
            Some(0) => Demand::Nothing,
            Some(count) => Demand::Acknowledgements(count),
            None if !self.can_wait => Demand::Nothing,
            None if self.needed > 0 => Demand::Acknowledgements(self.needed),
            None if word_has_lapsed => Demand::Acknowledgements(1),
            None if expects_replica => Demand::NoReplica,
            None => Demand::Nothing,
        }
    }

    /// Whether grants lack replicas that they still need, or the authority's word.
    pub fn is_short(&self) -> bool {
        self.last_wait_failed
            || self.is_in_doubt()
            || self.fixed.is_none() && self.can_wait && self.present < self.needed
    }

    /// Whether each grant has to be followed by a count of departures.
    pub fn minds_departures(&self) -> bool {
        self.oversight == Oversight::Sentinels && self.fixed.is_none() && self.can_wait
    }

    /// Whether no grant counts, however many replicas acknowledge it.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt_ends_at().is_some()
    }

    /// When the word of a mere majority will end the doubt, if there is one.
    pub fn doubt_ends_at(&self) -> Option<Instant> {
        self.doubt.filter(|_| self.minds_departures()).map(|doubt| doubt.announced_by)
    }

    /// Whether so many replicas keep up, and no fewer than grants need.
    pub fn has_replicas(&self, count: usize) -> bool {
        self.present >= count.max(self.needed).max(1)
    }

    /// Whether it grants without a replica that exists, and could be promoted.
    pub fn is_orphaned(&self) -> bool {
        self.has_lowered && self.needed == 0 && !self.is_sole_heir
    }

    /// Whether it grants only for as long as its authority goes on naming it. So does a promoted
    /// server, which may have had a replica before this instance met it.
    pub fn lives_on_word(&self) -> bool {
        self.has_lowered && self.needed == 0 && self.oversight != Oversight::None
    }

    pub fn has_had_replicas(&self) -> bool {
        self.needed > 0 || self.vigil_ends.is_some()
    }

    /// Whether it has replicas that may lack grants, since it cannot wait for them.
    pub fn outruns_replicas(&self) -> bool {
        !self.can_wait
    }

    pub fn counted(&mut self, replicas: Replicas, now: Instant) {
        let before = self.departures.replace(replicas.departures);
        if before != self.departures {
            let has_lost_none = before.is_none() && replicas.departures == 0;
            let announced_by = if has_lost_none { now } else { now + ANNOUNCEMENT };
            self.doubt = Some(Doubt { noticed: now, announced_by });
        }
        // One that was given up on has to keep up before it is relied on again.
        let reliable = if self.has_lowered { replicas.prompt } else { replicas.attached };
        let wanted =
            if self.oversight == Oversight::Sentinels { reliable } else { reliable.min(1) };
        if wanted > self.needed {
            (self.needed, self.enough_at) = (wanted, Some(now));
        }
        self.is_sole_heir &= reliable == 0;
        self.present = replicas.prompt;
        if reliable >= self.needed && self.present >= self.needed && !self.last_wait_failed {
            self.enough_at = Some(now);
        }
    }

    /// Takes note of the reply to a `WAIT`.
    pub fn waited(&mut self, asked: usize, acknowledged: usize, now: Instant) {
        // A reply to a demand that has since been lowered says nothing new.
        if self.fixed.is_none() && asked > self.needed {
            return;
        }
        self.last_wait_failed = acknowledged < asked;
        if !self.last_wait_failed && asked >= self.needed {
            self.enough_at = Some(now);
        }
    }

    /// The server has no `WAIT`. Returns whether that is news, and grants go on without it.
    pub fn cannot_wait(&mut self) -> bool {
        self.fixed.is_none() && std::mem::replace(&mut self.can_wait, false)
    }

    /// As [`named`](Self::named), by an authority that rules out a promotion.
    pub fn assured(&mut self, asked_at: Instant) -> bool {
        self.doubt.take_if(|doubt| asked_at >= doubt.noticed);
        self.named(asked_at)
    }

    /// The authority, asked at `asked_at`, named this server. Returns whether that makes it give up
    /// on a replica.
    pub fn named(&mut self, asked_at: Instant) -> bool {
        self.doubt.take_if(|doubt| asked_at >= doubt.announced_by);
        self.named_at = Some(asked_at);
        let grace = if self.present > 0 { GRACE_WITH_SOME_LEFT } else { GRACE };
        let lowers = self.fixed.is_none()
            && !self.is_in_doubt()
            && self.present < self.needed
            && self.enough_at.is_none_or(|enough_at| asked_at >= enough_at + grace);
        if lowers {
            (self.needed, self.has_lowered, self.last_wait_failed) = (self.present, true, false);
            self.expect_replica(asked_at);
        }
        lowers && !self.is_sole_heir
    }

    /// An authority that promotes replicas named another server.
    pub fn replaced(&mut self, now: Instant) {
        if self.oversight != Oversight::None {
            (self.needed, self.enough_at) = (self.needed.max(1), Some(now));
        }
    }

    pub fn expect_replica(&mut self, now: Instant) {
        self.vigil_ends = Some(now + VIGIL);
    }
}

#[cfg(test)]
mod tests {
    use super::{Demand::*, *};

    fn online(count: usize) -> Replicas {
        Replicas { attached: count, prompt: count, departures: 0 }
    }

    fn clock() -> impl Fn(f64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs_f64(seconds)
    }

    #[test]
    fn a_replica_that_left_is_given_up_on_only_after_the_grace_and_the_authoritys_word() {
        let (mut standing, at) = (Standing::new(None, Oversight::None, false), clock());
        assert_eq!(standing.demand(at(0.0)), Nothing);
        standing.counted(online(2), at(0.0));
        standing.counted(online(0), at(1.0));
        assert!(!standing.named(at(1.9)));
        assert_eq!(standing.demand(at(60.0)), Acknowledgements(1));

        assert!(standing.named(at(60.0)) && !standing.named(at(61.0)), "one warning");
        standing.waited(1, 0, at(61.0));
        assert!(!standing.is_short());
        assert_eq!(standing.demand(at(61.0)), NoReplica);
        assert_eq!(standing.demand(at(600.0)), Nothing);
        standing.counted(online(1), at(601.0));
        assert_eq!(standing.demand(at(601.0)), Acknowledgements(1));
    }

    #[test]
    fn a_slow_replica_is_still_needed_and_a_silent_one_is_not() {
        let (mut standing, at) = (Standing::new(None, Oversight::None, false), clock());
        standing.counted(online(1), at(0.0));
        standing.waited(1, 0, at(1.0));
        standing.counted(online(1), at(9.0));
        assert!(!standing.named(at(9.0)));

        let silent = Replicas { prompt: 0, ..online(1) };
        standing.counted(silent, at(10.0));
        assert!(standing.named(at(10.0)));
        standing.counted(silent, at(11.0));
        assert_eq!(standing.demand(at(11.0)), NoReplica);
    }

    #[test]
    fn under_sentinel_every_replica_is_needed() {
        let (mut standing, at) = (Standing::new(None, Oversight::Sentinels, false), clock());
        standing.counted(online(2), at(0.0));
        standing.counted(online(1), at(1.0));
        standing.named(at(1.0));
        assert_eq!(standing.demand(at(1.0)), Acknowledgements(2));
        assert!(!standing.has_replicas(1), "the sentinels' last count may be out of date");
        standing.named(at(2.0));
        assert_eq!(standing.demand(at(99.0)), Acknowledgements(1));
    }

    #[test]
    fn under_sentinel_a_departure_is_doubted_until_all_deny_a_promotion_or_it_would_be_known() {
        let (mut standing, at) = (Standing::new(None, Oversight::Sentinels, false), clock());
        standing.counted(online(1), at(0.0));
        assert!(standing.is_in_doubt(), "it may have been replaced just before it was met");
        standing.named(at(0.0));
        assert!(!standing.is_in_doubt());

        standing.counted(Replicas { departures: 1, ..online(1) }, at(10.0));
        standing.assured(at(9.9));
        standing.named(at(12.0));
        assert!(standing.is_in_doubt() && standing.is_short());
        standing.named(at(12.5));
        assert!(!standing.is_in_doubt());

        standing.counted(Replicas { departures: 2, ..online(0) }, at(20.0));
        assert!(!standing.named(at(20.0)), "lowered on a word that may be out of date");
        assert!(standing.assured(at(20.0)) && !standing.is_in_doubt());
    }

    #[test]
    fn a_departure_from_before_the_first_meeting_is_doubted_too() {
        let (mut standing, at) = (Standing::new(None, Oversight::Sentinels, false), clock());
        standing.counted(Replicas { departures: 1, ..online(1) }, at(0.0));
        standing.named(at(0.0));
        assert_eq!(standing.doubt_ends_at(), Some(at(2.5)));
    }

    #[test]
    fn a_primary_with_no_replica_needs_the_word_again_and_again() {
        for promoted in [false, true] {
            let (mut standing, at) = (Standing::new(None, Oversight::Cluster, promoted), clock());
            standing.counted(online(0), at(0.0));
            assert_eq!(standing.demand(at(0.0)), Acknowledgements(1));
            assert_eq!(standing.named(at(0.0)), !promoted);
            assert_eq!(standing.demand(at(3.0)), NoReplica);
            assert_eq!(standing.demand(at(5.0)), Acknowledgements(1));
            standing.named(at(5.0));
            standing.replaced(at(5.0));
            assert_eq!(standing.demand(at(5.0)), Acknowledgements(1));
        }
    }

    #[test]
    fn the_users_number_is_strict() {
        let (mut standing, at) = (Standing::new(Some(2), Oversight::None, true), clock());
        standing.counted(online(0), at(0.0));
        assert!(!standing.named(at(99.0)) && !standing.cannot_wait());
        assert_eq!(standing.demand(at(99.0)), Acknowledgements(2));
    }
}
