//! Naming a lock, setting its terms, and reading what came of it.

use std::{assert_matches, iter};

use tower_lock::{Error, Hold, Key, Mode, Refusal, store::StoreError};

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
    for (error, cause) in [(&down, "cannot connect"), (&down, "no route"), (&invalid, "too long")] {
        for chain in [chain_of(error), chain_of(&Refusal::from(error.clone()))] {
            assert_eq!(chain.matches(cause).count(), 1, "{chain}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn options_leave_alone_what_a_setter_chose() {
    let (locker, began) = (Locker::memory(), tokio::time::Instant::now());
    let mut readers = locker.options();
    readers.mode = Mode::Shared;
    let writer = locker.lock("k").mode(Mode::Exclusive).options(readers).await.unwrap();
    assert_matches!(locker.try_lock("k").options(readers).await, Err(Error::Busy));
    assert_eq!((writer.mode(), began.elapsed()), (Mode::Exclusive, secs(0)));
    assert_eq!(locker.try_lock("free").options(readers).await.unwrap().mode(), Mode::Shared);
}

#[test]
fn a_set_has_a_fence_for_each_key_and_warns_of_one_for_all() {
    crate::log::capture();
    let set = Hold::detached_all([(("account", 2), 20), (("account", 1), 90)]);
    let fences: Vec<_> = set.fences().map(|(key, fence)| (key.as_str(), fence)).collect();
    assert_eq!(fences, [("account:1", 90), ("account:2", 20)]);
    assert_eq!((set.fence_of(("account", 2)), Hold::detached("k", 7).fence()), (Some(20), 7));
    assert_eq!(crate::log::count("use `fence_of`"), 0);
    assert_eq!([set.fence(), set.fence()], [90, 90]);
    assert_eq!((crate::log::count("use `fence_of`"), crate::log::count(file!())), (1, 1));
}
