//! A hash tag for each slot.
//!
//! A lock key is exactly its name, whatever braces that holds, so its line key and its counter
//! cannot borrow a tag from it. They carry the smallest number that hashes to the same slot.

use core::fmt::NumBuffer;
use std::sync::LazyLock;

use crc16::{State, XMODEM};

static TAGS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut tags = vec![String::new(); Slot::COUNT.into()];
    let (mut missing, mut candidate) = (Slot::COUNT, 0_u32);
    while missing > 0 {
        let tag = &mut tags[usize::from(hash(candidate.format_into(&mut NumBuffer::new())))];
        if tag.is_empty() {
            *tag = format!("{{{candidate}}}");
            missing -= 1;
        }
        candidate += 1;
    }
    tags
});

/// A set of keys with one counter: a cluster's slot, or a whole database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(u16);

impl Slot {
    pub const COUNT: u16 = 16384;
    pub const WHOLE: Self = Self(u16::MAX);

    pub fn numbered(number: u16) -> Self {
        Self(number % Self::COUNT)
    }

    pub fn of(name: &str) -> Self {
        let tag = name.split_once('{').and_then(|(_, rest)| rest.split_once('}'));
        Self(hash(tag.map(|(tag, _)| tag).filter(|tag| !tag.is_empty()).unwrap_or(name)))
    }

    pub fn number(self) -> u16 {
        self.0
    }

    /// The hash tag, braces included, that puts a key in this slot.
    pub fn tag(self) -> &'static str {
        if self == Self::WHOLE { "" } else { &TAGS[usize::from(self.0)] }
    }

    /// The name of one of this crate's own keys in this slot, such as `_grants`.
    pub fn key(self, kind: &str) -> String {
        ["tower-lock:", self.tag(), kind].concat()
    }
}

fn hash(text: &str) -> u16 {
    State::<XMODEM>::calculate(text.as_bytes()) % Slot::COUNT
}
