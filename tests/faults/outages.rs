//! A store that cannot serve is told apart from a busy key, and is used again once it can.

use tokio::time::sleep;
use tower_lock::{Error, Wait};

use crate::{
    scene::{KEY, SHORT, Scene},
    support::process::eventually,
};

/// Checks that requests are refused as unavailable, and gives the cause.
async fn assert_unavailable(scene: &Scene) -> String {
    let mut causes = String::new();
    for wait in [Wait::NEVER, Wait::up_to(SHORT / 2)] {
        let outcome = scene.locker.lock(KEY).wait(wait).await;
        let Err(Error::Unavailable(cause)) = outcome else { panic!("{wait:?} got {outcome:?}") };
        causes += &format!("{cause} {cause:?}\n");
    }
    causes
}

async fn assert_recovers(scene: Scene) {
    for instance in [&scene.locker, &scene.rival] {
        eventually("the store is healthy", async || instance.health().await.is_ok()).await;
    }
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_stopped_server_is_unavailable_until_it_is_back() {
    let scene = Scene::new(SHORT).await;
    scene.redis.run(&["SAVE"]).await;
    scene.redis.kill();
    scene.proxy.refuse();
    assert_unavailable(&scene).await;
    assert!(scene.locker.health().await.is_err());

    // Longer than a lease and than the store's time limit.
    sleep(SHORT * 3 / 2).await;
    assert_unavailable(&scene).await;
    scene.redis.restart().await;
    scene.proxy.heal();
    assert_recovers(scene).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_frozen_server_is_unavailable_until_it_thaws() {
    let scene = Scene::new(SHORT).await;
    scene.redis.freeze();
    assert_unavailable(&scene).await;
    scene.redis.thaw();
    assert_recovers(scene).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wrong_password_is_unavailable_until_it_is_right() {
    let connect = async |url: &str| crate::scene::settings(SHORT).connect(url).await;
    let scene = Scene::with(&["--requirepass", "first-secret"], connect).await;
    let mut admin = scene.redis.connection().await.unwrap();
    let mut set_password = async move |password| {
        let command = ["CONFIG", "SET", "requirepass", password];
        redis::Cmd::new().arg(&command).exec_async(&mut admin).await.unwrap();
    };
    set_password("second-secret").await;
    scene.proxy.cut();

    let causes = assert_unavailable(&scene).await;
    assert!(causes.to_lowercase().contains("password") && !causes.contains("secret"), "{causes}");
    set_password("first-secret").await;
    drop(set_password);
    assert_recovers(scene).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn full_memory_is_unavailable_until_there_is_room() {
    let scene = Scene::new(SHORT).await;
    scene.redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    let causes = assert_unavailable(&scene).await;
    assert!(causes.contains("maxmemory"), "{causes}");
    scene.redis.run(&["CONFIG", "SET", "maxmemory", "0"]).await;
    assert_recovers(scene).await;
}
