//! The stored format: `<root>/<length>:<name>/<claim>` holds `<mode> <step>`.

use etcd_client::KeyValue;

use crate::store::{ClaimId, InstanceId, Mode, consensus::Node};

/// The claims of one transaction share a revision, and the number of the step orders them.
const PLACES_PER_REVISION: u64 = 64;

/// With the length in front, no name's prefix is the start of another's.
pub(super) fn prefix(root: &str, name: &str) -> String {
    format!("{root}/{}:{name}/", name.len())
}

/// The name in a claim's key, which is given without the root and its slash.
pub(super) fn name(key: &str) -> Option<&str> {
    let (length, rest) = key.split_once(':')?;
    rest.rsplit_once('/').map(|(name, _)| name).filter(|name| length.parse() == Ok(name.len()))
}

pub(super) fn note(root: &str, instance: InstanceId) -> String {
    format!("{root}/owner/{instance}")
}

/// The first key after all that start with `prefix`.
pub(super) fn end_of(prefix: &str) -> String {
    format!("{}0", &prefix[..prefix.len() - 1])
}

pub(super) fn key(prefix: &str, claim: ClaimId) -> String {
    format!("{prefix}{claim}")
}

/// The value for the claim at `place`, or for the one that step number `place` creates.
pub(super) fn value(mode: Mode, place: u64) -> String {
    format!("{mode} {}", place % PLACES_PER_REVISION)
}

pub(super) fn revision(node: Node) -> i64 {
    (node.place / PLACES_PER_REVISION) as i64
}

pub(super) fn claim(kv: &KeyValue) -> Option<ClaimId> {
    kv.key_str().ok()?.rsplit_once('/')?.1.parse().ok()
}

pub(super) fn node(kv: &KeyValue) -> Option<Node> {
    let (mode, step) = kv.value_str().ok()?.split_once(' ')?;
    let place =
        kv.create_revision() as u64 * PLACES_PER_REVISION + u64::from(step.parse::<u8>().ok()?);
    Some(Node { claim: claim(kv)?, mode: mode.parse().ok()?, place })
}

pub(super) fn line(kvs: &[KeyValue]) -> Vec<Node> {
    let mut line: Vec<_> = kvs.iter().filter_map(node).collect();
    line.sort_by_key(|node| node.place);
    line
}
