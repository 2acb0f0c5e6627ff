use tokio::time::sleep;
use tower_lock::{Key, Locker};

use crate::world::secs;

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
