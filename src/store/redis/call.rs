//! One run of a script, and the names of the keys that it touches.

use std::{io::Write, sync::LazyLock};

use redis::{Arg, Cmd, RedisWrite};

/// A script's text, and the hash by which a server that has run it knows it.
pub(super) struct Script {
    source: &'static str,
    hash: LazyLock<String>,
}

macro_rules! script {
    ($($file:literal),+) => {{
        const SOURCE: &str =
            concat!(include_str!("counter.lua"), include_str!("line.lua"), $(include_str!($file)),+);
        let hash = || redis::Script::new(SOURCE).get_hash().to_owned();
        Script { source: SOURCE, hash: LazyLock::new(hash) }
    }};
}

pub(super) static CLAIMS: Script = script!("claims.lua");
pub(super) static ADMIN: Script = script!("admin.lua");
pub(super) static VOTES: Script = script!("../redlock/wants.lua", "../redlock/votes.lua");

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
    /// A call with its keys in place: the counter, each name's lock key, each name's line key.
    pub(super) fn new<'a>(
        script: &'static Script,
        slot: Slot,
        effect: Effect,
        names: impl ExactSizeIterator<Item = &'a str> + Clone,
    ) -> Self {
        let bytes: usize = names.clone().map(|name| 2 * name.len() + 80).sum();
        let mut command = Cmd::with_capacity(4 * names.len() + 7, bytes + 128);
        command.arg("EVALSHA").arg(script.hash.as_str()).arg(2 * names.len() + 1);
        write_own_key(&mut command, slot, "_grants", "");
        names.clone().for_each(|name| command.write_arg(name.as_bytes()));
        names.for_each(|name| write_own_key(&mut command, slot, "_line:", name));
        Self { script, command, slot, effect }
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
