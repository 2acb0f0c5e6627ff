//! Operations that tests send to a store themselves.

use tower_lock::store::{Action, Op};

/// Another operation on the same claim.
pub fn with(action: Action, op: &Op) -> Op {
    let mut op = op.clone();
    op.action = action;
    op
}
