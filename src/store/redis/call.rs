//! One run of a script, and the names of the keys that it touches.

use std::{
    fmt::{self, Display},
    io::Write,
    sync::LazyLock,
};

use redis::{Arg, Cmd, RedisWrite};

use crate::store::{Action, ClaimId, Op};

/// A script's text, and the hash by which a server that has run it knows it.
pub(super) struct Script {
    source: &'static str,
    hash: LazyLock<String>,
}

macro_rules! script {
    ($($file:literal),+) => {{
        const SOURCE: &str = concat!(include_str!("counter.lua"), $(include_str!($file)),+);
        let hash = || redis::Script::new(SOURCE).get_hash().to_owned();
        Script { source: SOURCE, hash: LazyLock::new(hash) }
    }};
}

pub(super) static CLAIMS: Script = script!("batch.lua", "lone.lua", "line.lua", "claims.lua");
pub(super) static ADMIN: Script = script!("line.lua", "admin.lua");
pub(super) static VOTES: Script =
    script!("batch.lua", "line.lua", "../redlock/wants.lua", "../redlock/votes.lua");

/// A set of keys that one script may touch together: a cluster's slot, or a whole database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) number: u16,
    /// The hash tag, braces included, that puts a key in this slot.
    pub(super) tag: &'static str,
}

/// What a call asks of the connection that carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// Reads or withdraws.
    Plain,
    /// May grant or renew, so replicas must acknowledge it.
    Grants,
    /// Must not be sent again when its reply is lost.
    Once,
}

pub(super) struct Call {
    script: &'static Script,
    pub(super) command: Cmd,
    pub(super) slot: Slot,
    pub(super) effect: Effect,
}

impl Call {
    /// A call with its keys in place: the counter, then each name's lock key. The script names the
    /// line keys itself, but a cluster must be told of them too.
    pub(super) fn new<'a>(
        script: &'static Script,
        slot: Slot,
        effect: Effect,
        names: impl ExactSizeIterator<Item = &'a str> + Clone,
    ) -> Self {
        let lines = names.clone().take(if slot.tag.is_empty() { 0 } else { usize::MAX });
        let keys = 1 + names.len() + lines.len();
        let bytes: usize = names.clone().map(|name| name.len() + 32).sum();
        let mut command = Cmd::with_capacity(keys + 12, bytes + 256);
        command.arg("EVALSHA").arg(script.hash.as_str()).arg(keys);
        write_own_key(&mut command, slot, "_grants", "");
        names.for_each(|name| command.write_arg(name.as_bytes()));
        lines.for_each(|name| write_own_key(&mut command, slot, "_line:", name));
        Self { script, command, slot, effect }
    }

    /// Adds the arguments of `batch.lua`. Each operation comes with its terms.
    pub(super) fn add_batch<'a, Terms: PartialEq + Display>(
        &mut self,
        ops: impl Iterator<Item = (&'a Op, Terms)>,
    ) {
        let (mut runs, mut withdrawals) = (Vec::<(usize, Terms)>::new(), 0);
        let mut ids = self.command.writer_for_next_arg();
        for (index, (op, terms)) in ops.enumerate() {
            ids.write_all(&hex(op.claim)).expect("a command is built in memory");
            withdrawals += usize::from(index == withdrawals && op.action == Action::Withdraw);
            match runs.last_mut() {
                Some((length, same)) if *same == terms => *length += 1,
                _ => runs.push((1, terms)),
            }
        }
        drop(ids);
        self.command.write_arg_fmt(fmt::from_fn(|text| {
            runs.iter().try_for_each(|(length, terms)| write!(text, "{length} {terms},"))
        }));
        self.command.arg(withdrawals);
    }

    /// The same command with the script's text, for a server that does not know its hash.
    pub(super) fn spelled_out(&self) -> Cmd {
        let mut command = redis::cmd("EVAL");
        command.arg(self.script.source);
        for arg in self.command.args_iter().skip(2) {
            if let Arg::Simple(bytes) = arg {
                command.write_arg(bytes);
            }
        }
        command
    }
}

/// The tag comes before the name, so braces in a name cannot move the key to another slot.
fn write_own_key(command: &mut Cmd, slot: Slot, kind: &str, name: &str) {
    let mut key = command.writer_for_next_arg();
    for part in ["tower-lock:", slot.tag, kind, name] {
        key.write_all(part.as_bytes()).expect("a command is built in memory");
    }
}

/// What `Display` writes, without the cost of a formatter.
fn hex(claim: ClaimId) -> [u8; 32] {
    let halves = [claim.instance.0, claim.serial];
    std::array::from_fn(|index| {
        b"0123456789abcdef"[(halves[index / 16] >> (60 - 4 * (index % 16))) as usize & 15]
    })
}
