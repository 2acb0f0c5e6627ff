//! The layer beside a program that locks with `SET NX PX`.

use std::sync::Arc;

use tower_lock::{LockLayer, Locker, Wait, key};

use crate::{rig::*, support::redis::RedisServer};

async fn set_nx(redis: &RedisServer, name: &str) -> bool {
    redis.query::<Option<String>>(&["SET", name, "theirs", "NX", "PX", "60000"]).await.is_some()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_layer_and_a_plain_client_exclude_each_other() {
    let redis = Arc::new(RedisServer::start().await);
    let locker = Locker::connect(&redis.url()).await.unwrap();
    let layer = LockLayer::new(&locker, "order", key::path_segment::<u64>(0)).wait(Wait::NEVER);
    let renamed = layer.clone().exact_name(|_, id| format!("ORDER_LOCK_{id}"));

    for (layer, name) in [(layer, "lock:order:7"), (renamed, "ORDER_LOCK_7")] {
        let theirs = redis.clone();
        let app = app(layer, async move || format!("they got in: {}", set_nx(&theirs, name).await));
        assert_eq!(ask(&app, post("/007")).await, "they got in: false");

        assert!(set_nx(&redis, name).await, "the layer has released");
        assert_eq!(ask(&app, post("/7")).await, "409 lock_busy");
        assert_eq!(redis.query::<String>(&["GET", name]).await, "theirs");

        redis.run(&["DEL", name]).await;
        assert_eq!(ask(&app, post("/7")).await, "they got in: false");
    }
}
