//! Naming a lock, setting its terms, and reading what came of it.

use std::iter;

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

fn chain_of(error: &dyn std::error::Error) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source());
    causes.fold(error.to_string(), |chain, cause| format!("{chain}: {cause}"))
}

#[test]
fn an_errors_chain_names_each_cause_once() {
    let down = Error::from(StoreError::transient("cannot connect").with_source("no route"));
    let invalid = Error::InvalidKey("too long".into());
    for (error, cause) in [(&down, "unavailable: cannot connect"), (&invalid, "too long")] {
        for chain in [chain_of(error), chain_of(&Refusal::from(error.clone()))] {
            assert_eq!(chain.matches(cause).count(), 1, "{chain}");
            assert!(chain.matches("connect").count() <= 1, "{chain}");
        }
    }
}
