use std::assert_matches;

use tower_lock::{Error, Key, Locker, Settings, store::MAX_NAME_LEN};

use crate::world::World;

#[tokio::test(start_paused = true)]
async fn every_spelling_of_a_key_is_one_lock() {
    let locker = Locker::memory();
    let _guard = locker.lock(("order", 7)).await.unwrap();
    let text = String::from("order:7");
    for key in ["order:7".into(), text.into(), Key::exact("order", "lock:order:7")] {
        assert_matches!(locker.try_lock(key).await, Err(Error::Busy));
    }
}

#[tokio::test(start_paused = true)]
async fn prefixes_keep_environments_apart() {
    let world = World::default();
    let _live = world.locker().lock("k").await.unwrap();
    assert!(world.locker_with(Settings::new().prefix("staging:")).try_lock("k").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_held_key_does_not_carry_its_lockers_prefix() {
    let world = World::default();
    let staging = world.locker_with(Settings::new().prefix("préparation:"));
    let live = world.locker();
    for key in [Key::new("order", 7), Key::new("order", "7".repeat(1024)), "report".into()] {
        let staged = staging.lock(&key).await.unwrap();
        assert_eq!((staged.key(), staged.key().to_string()), (&key, key.to_string()));
        let _same_in_live = live.try_lock(staged.key()).await.unwrap();
        assert_matches!(live.try_lock(&key).await, Err(Error::Busy));
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_key_or_set_is_refused_with_its_cause() {
    let locker = Locker::memory();
    let refusals = [
        (locker.lock(("order", "")), "empty"),
        (locker.lock(("order", "x".repeat(1025))), "1025 bytes"),
        (locker.lock(("order:line", 1)), "contains `:`"),
        (locker.lock_all([""; 0]), "not 0"),
        (locker.lock_all((0..257).map(|id| ("order", id))), "not 257"),
    ];
    for (request, cause) in refusals {
        let error = request.await.unwrap_err();
        assert_matches!(&error, Error::InvalidKey(text) if text.contains(cause), "{error}");
    }
    assert!(locker.lock(("order", "x".repeat(1024))).await.is_ok());
    assert!(locker.lock_all((0..1000).map(|id| ("order", id % 256))).await.is_ok());
}

#[test]
fn the_longest_name_fits_every_store() {
    let longest_prefix = (1..).take_while(|&length| {
        Settings::new().prefix("p".repeat(length)).connect_lazy("memory://").is_ok()
    });
    assert!(longest_prefix.count() + Key::MAX_RESOURCE_LEN + Key::MAX_ID_LEN < MAX_NAME_LEN);
}
