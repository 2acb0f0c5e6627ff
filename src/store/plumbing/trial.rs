use crate::store::{Action, ClaimId, InstanceId, Mode, Op, Store, StoreError, WAITING_LEASE};

/// Takes and frees a key that nobody else wants. Only a real lock shows that locks work: a replica,
/// a full store and a user with too few rights all answer less.
pub(in crate::store) async fn trial(store: &impl Store) -> Result<(), StoreError> {
    let claim = ClaimId { instance: InstanceId(fastrand::u64(..)), serial: 0 };
    let name = format!("tower-lock:check:{}", claim.instance);
    let op = |action| Op::new(action, &name, claim, Mode::Exclusive, WAITING_LEASE);
    let replies = store.apply(&[Action::Try, Action::Withdraw].map(op)).await?;
    replies.into_iter().try_for_each(|reply| reply.map(drop))
}
