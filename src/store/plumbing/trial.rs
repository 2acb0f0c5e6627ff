use crate::store::{Action, ClaimId, InstanceId, Mode, Op, WAITING_LEASE};

/// Takes and frees a key that nobody else wants. Only a real lock shows that locks work: a replica,
/// a full store and a user with too few rights all answer less.
pub(in crate::store) fn trial() -> [Op; 2] {
    let claim = ClaimId { instance: InstanceId(fastrand::u64(..)), serial: 0 };
    let name = format!("tower-lock:check:{}", claim.instance);
    [Action::Try, Action::Withdraw]
        .map(|it| Op::new(it, &name, claim, Mode::Exclusive, WAITING_LEASE))
}
