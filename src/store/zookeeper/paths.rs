//! The stored format: `<root>/<escaped name>.lock/<claim>-<mode>-<sequence>`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha2::{Digest, Sha256};

use crate::store::{ClaimId, InstanceId, Mode, consensus::Node};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b':').remove(b'-').remove(b'_');

/// Longer names are hashed, which keeps a whole batch far below the server's limit of 1 MB.
const LONGEST_READABLE: usize = 128;

pub(super) fn directory(root: &str, name: &str) -> String {
    if name.len() <= LONGEST_READABLE {
        return format!("{root}/{}.lock", utf8_percent_encode(name, ESCAPED));
    }
    let hash: String = Sha256::digest(name).iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{root}/{hash}.sha256.lock")
}

/// A directory holds its key's name only where its path does not.
pub(super) fn directory_data(name: &str) -> &[u8] {
    if name.len() <= LONGEST_READABLE { &[] } else { name.as_bytes() }
}

/// The name that a child of the root spells, or `None` if it is in the child's data.
pub(super) fn name(child: &str) -> Option<String> {
    let escaped = child.strip_suffix(".lock").filter(|stem| !stem.ends_with(".sha256"))?;
    Some(percent_decode_str(escaped).decode_utf8_lossy().into())
}

pub(super) fn note(root: &str, instance: InstanceId) -> String {
    format!("{root}/{instance}.owner")
}

/// What ZooKeeper appends the sequence number to.
pub(super) fn stem(directory: &str, claim: ClaimId, mode: Mode) -> String {
    format!("{directory}/{claim}-{mode}-")
}

pub(super) fn path(directory: &str, node: Node) -> String {
    format!("{}{:010}", stem(directory, node.claim, node.mode), node.place)
}

pub(super) fn node(child: &str) -> Option<Node> {
    let (claim, rest) = child.split_once('-')?;
    let (mode, place) = rest.split_once('-')?;
    Some(Node { claim: claim.parse().ok()?, mode: mode.parse().ok()?, place: place.parse().ok()? })
}
