//! The words that a locker and a store exchange.

use std::{fmt, num::ParseIntError, str::FromStr, time::Duration};

use smol_str::SmolStr;

use super::WAITING_LEASE;

/// How a key is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// One holder, alone.
    #[default]
    Exclusive,
    /// Any number of shared holders, and nobody else.
    Shared,
    /// At most this many holders, and nobody else.
    Permits(u32),
}

impl Mode {
    /// The claim rule: whether a claim in this mode is granted when everything ahead of it is
    /// `count` granted claims in mode `ahead`.
    pub fn may_join(self, ahead: Mode, count: usize) -> bool {
        count == 0
            || match self {
                Mode::Exclusive => false,
                Mode::Shared => ahead == self,
                Mode::Permits(permits) => ahead == self && count < permits as usize,
            }
    }

    /// The downgrade rule: whether a granted claim in this mode becomes shared when it is renewed
    /// in mode `asked`. No other change of mode takes effect.
    pub fn downgrades_to(self, asked: Mode) -> bool {
        (self, asked) == (Mode::Exclusive, Mode::Shared)
    }

    /// How many claims at the front of a line are granted.
    pub fn granted_in(line: impl IntoIterator<Item = Mode>) -> usize {
        let mut line = line.into_iter().peekable();
        let first = line.peek().copied().unwrap_or_default();
        line.enumerate().take_while(|&(count, mode)| mode.may_join(first, count)).count()
    }

    /// The refusal that a new claim in this mode gets from holders in mode `held`, if the two
    /// disagree on a semaphore's size.
    pub fn mismatch(self, held: Mode) -> Option<Reply> {
        match (self, held) {
            (Mode::Permits(asked), Mode::Permits(permits)) if asked != permits => {
                Some(Reply::Mismatch { permits })
            }
            _ => None,
        }
    }
}

/// Writes the form that stores keep: `x`, `s`, or the number of permits.
impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Mode::Exclusive => f.write_str("x"),
            Mode::Shared => f.write_str("s"),
            Mode::Permits(permits) => permits.fmt(f),
        }
    }
}

impl FromStr for Mode {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "x" => Ok(Mode::Exclusive),
            "s" => Ok(Mode::Shared),
            permits => permits.parse().map(Mode::Permits),
        }
    }
}

/// The random identity of one locker. Written as 16 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct InstanceId(pub u64);

/// The same digits, so that one search finds an instance in every log.
impl fmt::Debug for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The identity of one claim, never reused. Written as 32 hexadecimal digits, instance first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClaimId {
    /// The locker that placed the claim, and that its wake-ups go to.
    pub instance: InstanceId,
    /// Tells that locker's claims apart.
    pub serial: u64,
}

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:016x}", self.instance, self.serial)
    }
}

impl FromStr for ClaimId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = u128::from_str_radix(text, 16)?;
        Ok(Self { instance: InstanceId((bits >> 64) as u64), serial: bits as u64 })
    }
}

/// What an [`Op`] does to its claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Removes the claim, granted or waiting. Always answered with [`Reply::Absent`].
    Withdraw,
    /// Extends the claim, granted or waiting, and reports on it. Never creates one.
    ///
    /// A granted exclusive claim that is renewed as [`Mode::Shared`] becomes shared and keeps its
    /// place. No other change of mode takes effect.
    Renew,
    /// Places the claim if it can be granted at once. If it is already there, renews it.
    Try,
    /// Places the claim at the end of the line. If it is already there, renews it.
    Queue,
}

/// One operation on one claim.
#[derive(Clone, Debug)]
pub struct Op {
    name: SmolStr,
    /// What to do.
    pub action: Action,
    /// The claim to do it to.
    pub claim: ClaimId,
    /// The claim's mode.
    pub mode: Mode,
    /// How long the claim lasts from now if it is granted. Whole milliseconds.
    pub lease: Duration,
    /// For an [`Action::Try`] that is repeated when refused, how long its request has been trying,
    /// under any id. A store without queues can use it to wake and favour the longest waiter.
    pub waited: Option<Duration>,
}

impl Op {
    /// An operation on the key called `name`.
    pub fn new(action: Action, name: &str, claim: ClaimId, mode: Mode, lease: Duration) -> Self {
        Self::named(action, name.into(), claim, mode, lease)
    }

    pub(crate) fn named(
        action: Action,
        name: SmolStr,
        claim: ClaimId,
        mode: Mode,
        lease: Duration,
    ) -> Self {
        Self { name, action, claim, mode, lease, waited: None }
    }

    /// The key's full name, prefix included.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn shared_name(&self) -> &SmolStr {
        &self.name
    }

    /// How long the claim lasts from now if it has to wait.
    pub fn waiting_lease(&self) -> Duration {
        self.lease.min(WAITING_LEASE)
    }
}

/// Where a claim stands after an [`Op`].
///
/// `valid_for` is the least time that the store keeps the claim, counted from when the locker
/// handed over the operation. It is what the store really gave, which may differ from what was
/// asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The claim holds the key.
    Granted {
        /// The number that fences are made from: below 2⁵³, and the same in every reply about one
        /// grant. Only that of an exclusive claim is read.
        grant: u64,
        /// How long the claim lasts.
        valid_for: Duration,
    },
    /// The claim is in line.
    Waiting {
        /// How long the claim lasts.
        valid_for: Duration,
        /// Whether a [`Signal`](super::Signal) is expected when it is granted. If not, the locker
        /// asks again sooner.
        will_wake: bool,
    },
    /// The store has no such claim: it was withdrawn, it expired, or a try found the key taken.
    Absent,
    /// The claim was not placed, because the key is held as a semaphore of another size.
    Mismatch {
        /// The size that the holders use.
        permits: u32,
    },
}

/// Who holds a key, and how many claims wait for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inspection {
    /// The granted claims. Readers that entered together in one instance share a claim.
    pub holders: Vec<Holder>,
    /// The waiting claims. One claim can stand for all the requests that wait in an instance.
    pub waiting: usize,
}

/// One granted claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The locker that holds it, or `None` for a client other than this crate.
    pub instance: Option<InstanceId>,
    /// How it is held.
    pub mode: Mode,
    /// How long it lasts without renewal, or `None` if the store cannot tell.
    pub lease_left: Option<Duration>,
}
