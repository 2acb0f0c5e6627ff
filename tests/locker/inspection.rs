use tokio::time::sleep;
use tower_lock::{
    Key, Locker, Settings,
    store::{MemoryStore, Store},
};

use crate::world::{ms, secs};

#[tokio::test(start_paused = true)]
async fn pages_show_each_key_once_with_its_owner_and_age() {
    let locker = Locker::memory();
    let _guards = (locker.lock_all((0..256).map(|id| ("a", id))).await, locker.lock("b").await);
    sleep(secs(42)).await;
    let first = locker.list(None).await.unwrap();
    let second = locker.list(first.next.as_deref()).await.unwrap();
    assert_eq!((first.items.len() + second.items.len(), second.next), (257, None));
    let holder = &first.items[0].holders[0];
    assert!(holder.owner.as_ref().unwrap().ends_with(&format!(":{}", std::process::id())));
    assert_eq!(holder.held_for, Some(secs(42)));
}

#[tokio::test(start_paused = true)]
async fn a_name_from_a_log_finds_its_key() {
    let locker = Locker::memory();
    for (key, name) in [(("order", 7).into(), "lock:order:7"), (Key::exact("order", "O_7"), "O_7")]
    {
        let guard = locker.lock(key).await.unwrap();
        assert_eq!(locker.inspect(name).await.unwrap().holders.len(), 1);
        assert_eq!(locker.force_release(name).await.unwrap(), 1);
        guard.lost().await;
    }
    assert_eq!(format!("{:?}", locker.instance()), locker.instance().to_string());
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_forgets_keys_that_were_never_released() {
    let store = MemoryStore::new();
    let seats = Settings::new().build(store.clone()).unwrap().reservations("seat").unwrap();
    for id in 0..2000 {
        seats.reserve(id, ms(10)).await.unwrap();
        sleep(ms(1)).await;
    }
    let kept = store.list("", None, 2000).await.unwrap().items.len();
    assert!((1..100).contains(&kept), "{kept} keys are kept");
}
