//! One run of a script, and its answer.

use std::{fmt::Display, io::Write, sync::LazyLock};

use redis::{Arg, Cmd, RedisWrite, Value};

use super::{Context, Shape, Slot};
use crate::store::{Action, ClaimId, Op, StoreError};

/// A script's text, and the hash by which a server that has run it knows it.
pub struct Script {
    pub source: &'static str,
    pub hash: LazyLock<String>,
}

/// Makes a [`Script`] from its main file and the modules that it uses. A module is the body of a
/// function, so it gets what it needs as arguments and shares only what it returns.
macro_rules! script {
    ($main:literal with $($loader:ident = $module:literal),+ $(,)?) => {{
        const SOURCE: &str = concat!(
            $("local function ", stringify!($loader), "(...)\n", include_str!($module), "end\n",)+
            include_str!($main),
        );
        let hash = || redis::Script::new(SOURCE).get_hash().to_owned();
        Script { source: SOURCE, hash: std::sync::LazyLock::new(hash) }
    }};
}
pub(in crate::store) use script;

/// What a call asks of the connection that carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Reads or withdraws.
    Plain,
    /// May grant or renew, so replicas must acknowledge it.
    Grants,
    /// Must not be sent again when its reply is lost.
    Once,
}

/// What has to be known of a server to write a call for it.
pub struct View<'a> {
    pub context: &'a Context,
    pub shape: Shape,
    /// Whether holds are recorded, because the server may evict their keys.
    pub records: bool,
    /// The slot whose counter shows the server's loss of data.
    pub witness: Slot,
    /// Whether a waiter may enter on the word of a wake-up.
    pub trusts_wakeups: bool,
}

pub struct Call {
    pub(super) script: &'static Script,
    pub command: Cmd,
    /// The slot whose counter the reply begins with.
    pub(super) slot: Slot,
    pub(super) effect: Effect,
}

/// A script's reply.
pub struct Answer {
    /// The last number on the counter.
    pub counter: u64,
    pub(super) items: Vec<Value>,
    /// Whether the grants in this answer count.
    pub acknowledged: Result<(), StoreError>,
}

impl Answer {
    /// What follows the two items that every reply begins with.
    pub fn rest(&self) -> &[Value] {
        &self.items[2..]
    }
}

impl Call {
    /// A call within one slot. Its keys are the counter, then each name's lock key, and then, for
    /// a server that demands it, the others that the script may touch.
    pub fn within<'a>(
        slot: Slot,
        script: &'static Script,
        view: &View<'_>,
        effect: Effect,
        names: impl ExactSizeIterator<Item = &'a str> + Clone,
    ) -> Self {
        const OTHERS: [&str; 2] = ["_holds", "_grants:founders"];
        let declares_all = view.shape != Shape::Whole;
        let keys = if declares_all { 2 * names.len() + OTHERS.len() } else { names.len() };
        let mut call = Self::start(script, slot, effect, 1 + keys, names.clone());
        write_own_key(&mut call.command, slot, "_grants", "");
        names.clone().for_each(|name| call.command.write_arg(name.as_bytes()));
        if declares_all {
            names.for_each(|name| write_own_key(&mut call.command, slot, "_line:", name));
            OTHERS.iter().for_each(|kind| write_own_key(&mut call.command, slot, kind, ""));
        }
        call.briefed(view)
    }

    /// A call that declares no keys. The names only size it.
    pub fn across_slots<'a>(
        script: &'static Script,
        view: &View<'_>,
        effect: Effect,
        names: impl ExactSizeIterator<Item = &'a str>,
    ) -> Self {
        Self::start(script, view.witness, effect, 0, names).briefed(view)
    }

    fn start<'a>(
        script: &'static Script,
        slot: Slot,
        effect: Effect,
        keys: usize,
        names: impl ExactSizeIterator<Item = &'a str>,
    ) -> Self {
        let arguments = keys.max(names.len()) + 14;
        let bytes: usize = names.map(|name| name.len() + 40).sum();
        let mut command = Cmd::with_capacity(arguments, bytes + 256);
        command.arg("EVALSHA").arg(script.hash.as_str()).arg(keys);
        Self { script, command, slot, effect }
    }

    /// Adds the arguments of `counter.lua`.
    fn briefed(mut self, view: &View<'_>) -> Self {
        let is_witness = self.slot == view.witness;
        let seen = match view.shape {
            _ if is_witness => view.context.seen(self.slot),
            Shape::BySlot => view.context.seen_lately(self.slot),
            _ => 0,
        };
        let records = match view.records {
            false => "",
            true if is_witness => "anchor",
            true => "record",
        };
        self.command.arg(seen).arg(view.context.closure().as_millis() as u64).arg(records);
        self
    }

    /// Adds the arguments of `batch.lua`. Each operation comes with its terms.
    pub fn add_batch<'a, Terms: PartialEq + Display>(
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
        let mut text = self.command.writer_for_next_arg();
        for (length, terms) in runs {
            write!(text, "{length} {terms},").expect("a command is built in memory");
        }
        drop(text);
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
    for part in ["tower-lock:", slot.tag(), kind, name] {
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
