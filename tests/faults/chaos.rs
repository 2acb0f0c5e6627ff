//! Chaos runs on a single Redis.

use crate::support::{chaos::Chaos, redis::RedisServer};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_two_holds_are_ever_valid_on_a_redis_that_keeps_its_data() {
    let chaos = Chaos::enter().await;
    let redis = RedisServer::start_with(&["--appendonly", "yes", "--appendfsync", "always"]).await;
    let (proxy, url) = redis.proxied();
    chaos.url(url).url(redis.url()).server(&redis).proxy(&proxy).run().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn fences_keep_every_update_on_a_redis_that_restarts_empty() {
    let chaos = Chaos::enter().await;
    let redis = RedisServer::start().await;
    chaos.url(redis.url()).server(&redis).may_lose_leases().run().await;
}
