//! The faults that other tests inject really happen.

use std::time::Duration;

use redis::{AsyncTypedCommands, aio::MultiplexedConnection};
use tokio::time::timeout;

use crate::support::{
    process::{eventually, is_listening},
    proxy::{Direction, Fault},
    redis::RedisServer,
};

const A_WHILE: Duration = Duration::from_millis(200);

async fn connect(url: &str) -> MultiplexedConnection {
    let config =
        redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = redis::Client::open(url).unwrap();
    client.get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_freezes_restarts_empty_and_dies_on_drop() {
    let redis = RedisServer::start().await;
    let mut client = connect(&redis.url()).await;
    redis.freeze();
    assert!(timeout(A_WHILE, client.set("key", 1)).await.is_err());
    redis.thaw();
    assert!(client.exists("key").await.unwrap());

    redis.restart().await;
    assert!(!redis.query::<bool>(&["EXISTS", "key"]).await);

    let port = redis.port();
    drop(redis);
    assert!(!is_listening(port));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_proxy_delivers_a_held_request_after_its_sender_left() {
    let redis = RedisServer::start().await;
    let (proxy, url) = redis.proxied();
    let mut client = connect(&url).await;
    let held = proxy.inject_once("late", Fault::Hold(Direction::Requests));
    assert!(timeout(A_WHILE, client.set("late", 1)).await.is_err());
    held.fired().await;
    drop(client);
    assert!(!redis.query::<bool>(&["EXISTS", "late"]).await);

    proxy.heal();
    eventually("the request arrives", async || redis.query(&["EXISTS", "late"]).await).await;
    eventually("the connection ends", async || proxy.connections() == 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_proxy_cuts_before_a_request_or_in_place_of_its_reply() {
    let redis = RedisServer::start().await;
    let (proxy, url) = redis.proxied();
    let mut bystander = connect(&url).await;
    for (fault, arrives) in [(Fault::Cut, false), (Fault::CutAtReply, true)] {
        proxy.inject_once("key", fault);
        assert!(connect(&url).await.set("key", 1).await.is_err());
        assert_eq!(bystander.exists("key").await.unwrap(), arrives);
    }

    proxy.refuse();
    assert!(!is_listening(proxy.port()));
    assert!(bystander.ping().await.is_err());
    proxy.heal();
    connect(&url).await.ping().await.unwrap();
}
