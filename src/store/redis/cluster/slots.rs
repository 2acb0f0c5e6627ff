//! A hash tag for each slot.
//!
//! A lock key is exactly its name, whatever braces that holds, so its line key and its counter
//! cannot borrow a tag from it. They carry the smallest number that hashes to the same slot.

use std::sync::LazyLock;

use hashbrown::HashMap;
use redis::cluster_routing::Slot as HashSlot;

use crate::store::redis::call::Slot;

pub(in crate::store::redis) const SLOT_COUNT: u16 = 16384;

static TAGS: LazyLock<Tags> = LazyLock::new(Tags::search);

struct Tags {
    numbers: HashMap<HashSlot, u16>,
    tags: Vec<String>,
}

impl Tags {
    fn search() -> Self {
        let numbers: HashMap<_, _> =
            (0..SLOT_COUNT).filter_map(|number| Some((HashSlot::new(number)?, number))).collect();
        let mut tags = vec![String::new(); SLOT_COUNT.into()];
        let (mut missing, mut candidate) = (SLOT_COUNT, 0_u32);
        while missing > 0 {
            let slot = HashSlot::for_key(itoa::Buffer::new().format(candidate));
            let tag = &mut tags[usize::from(numbers[&slot])];
            if tag.is_empty() {
                *tag = format!("{{{candidate}}}");
                missing -= 1;
            }
            candidate += 1;
        }
        Self { numbers, tags }
    }
}

/// Searches for the tags now, so that no request waits for it.
pub(super) fn prepare() {
    LazyLock::force(&TAGS);
}

pub(super) fn numbered(number: u16) -> Slot {
    Slot { number, tag: &TAGS.tags[usize::from(number)] }
}

pub(in crate::store::redis) fn slot_of(name: &str) -> Slot {
    numbered(TAGS.numbers[&HashSlot::for_key(name)])
}
