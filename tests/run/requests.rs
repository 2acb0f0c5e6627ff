//! Naming a lock, setting its terms, and reading what came of it.

use std::{error::Error as _, io, iter};

use tower_lock::{Error, Key, Refusal, store::StoreError};

use crate::*;

#[tokio::test(start_paused = true)]
async fn borrowed_text_names_a_lock_and_never_a_metric() {
    let (locker, name) = (Locker::memory(), String::from(" order:7 "));
    let guard = locker.lock(name.trim()).await.unwrap();
    assert_eq!((guard.key(), guard.key().resource()), (&Key::new("order", 7), "unnamed"));
    let labelled = Key::from_static("order:7");
    assert_eq!((&labelled, labelled.resource()), (guard.key(), "order"));
    assert_eq!(Key::from(("seat", "a:b", 1, "%")).as_str(), "seat:a%3Ab:1:%25");
}

#[test]
fn an_errors_chain_names_each_cause_once() {
    let down = StoreError::transient("cannot connect").with_source(io::Error::other("no route"));
    for (error, cause) in
        [(down.into(), "no route"), (Error::InvalidKey("too long".into()), "too long")]
    {
        let refusal = Refusal::from(error);
        let causes = iter::successors(refusal.source(), |&cause| cause.source());
        let chain = causes.fold(refusal.to_string(), |chain, cause| format!("{chain}: {cause}"));
        assert_eq!(chain.matches(cause).count(), 1, "{chain}");
    }
}
