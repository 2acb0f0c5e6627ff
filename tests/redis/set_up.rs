//! URLs, credentials, certificates, and servers that cannot keep locks.

use std::assert_matches;

use tower_lock::{
    Locker,
    store::{Action, RedisStore, Reply, Store, StoreError},
};

use crate::{
    client::{Client, Log, assert_names, hands_over, patient_locker, waiter},
    support::{
        process::{eventually, free_port},
        proxy::Proxy,
        redis::RedisServer,
        redis_topologies::{Certificates, Replicated, Setup},
        role,
    },
};

async fn failure(url: &str) -> StoreError {
    let error = RedisStore::from_url(url).unwrap().check().await.unwrap_err();
    assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
    error
}

#[test]
fn a_wrong_url_is_refused_with_its_cause_and_without_its_password() {
    for (url, cause) in [
        ("redis://:hunter2@127.0.0.1?replica=1", "`replica`"),
        ("redis://:hunter2@127.0.0.1?replicas=all", "`replicas`"),
        ("rediss://:hunter2@127.0.0.1?tlsca=ca.pem", "`tlsca`"),
        ("redis+cluster://:hunter2@127.0.0.1?family=6", "`family`"),
        ("redis://:hunter2@127.0.0.1:port", "port"),
        ("redis://:hunter2@127.0.0.1/zero", "database"),
        ("redis://:hunter2@", "host"),
        ("redis://", "host"),
        ("redis://:hunter2@127.0.0.1:1,127.0.0.1:2", "several hosts"),
        ("redis://user:1?hunter2@127.0.0.1", "percent-encode"),
        ("redis://:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://:x#hunter2@127.0.0.1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1?tls_ca=ca.pem", "`rediss`"),
        ("redis://127.0.0.1?sentinel_password=hunter2", "`sentinel_password`"),
        ("rediss://:hunter2@127.0.0.1?tls_ca=missing.pem", "missing.pem"),
        ("rediss://:hunter2@127.0.0.1?tls_ca=Cargo.toml", "Cargo.toml"),
        ("rediss://:hunter2@127.0.0.1?tls_key=key.pem", "`tls_cert`"),
        ("redis+sentinel://:hunter2@127.0.0.1", "service"),
        ("redis+sentinel://127.0.0.1/locks?sentinel_password=x&hunter2", "%26"),
        ("redis+sentinel://:ab?hunter2@127.0.0.1/locks?sentinel_password=x", "percent-encode"),
        ("redis+sentinel://a:1/hunter2@127.0.0.1/0?sentinel_password=x", "percent-encode"),
        ("redis+sentinel://:a?hunter2=&sentinel_password=@127.0.0.1/locks", "invalid"),
        ("redis+sentinel://127.0.0.1/locks?sentinel_password:hunter2", "unknown parameter"),
        ("hunter2", "must start with"),
    ] {
        let error = RedisStore::from_url(url).expect_err(url);
        assert!(!error.is_transient() && !format!("{error:?}").contains("hunter2"), "{error:?}");
        assert_names(error, cause);
    }
}

#[test]
fn urls_as_people_write_them_are_read_without_a_runtime() {
    for url in [
        " REDIS://127.0.0.1:6379/ ",
        "redis://user:hunter2@[::1]:6379/2?Replicas=2&allow_eviction=TRUE",
        "redis://:hunter2@with,comma@127.0.0.1",
        "rediss://127.0.0.1",
        "valkey://127.0.0.1?protocol=resp3&family=6",
        "valkeys://default:hunter2@127.0.0.1/#insecure",
        "unix:/run/redis.sock",
        "redis+unix:///run/redis.sock?db=1&user=me&pass=hunter2",
        "redis+sentinel://127.0.0.1, 127.0.0.1:26380/locks/1?sentinel_password=a@b+c",
        "rediss+cluster://:hunter2@127.0.0.1:7000,[::1]:7001",
    ] {
        let store = RedisStore::from_url(url).unwrap_or_else(|error| panic!("{url}: {error}"));
        assert!(!format!("{store:?}").contains("hunter2"));
    }
}

#[tokio::test]
async fn an_unreachable_server_is_named_in_every_topology() {
    let closed = Proxy::start(free_port());
    closed.refuse();
    let address = closed.address();
    for (scheme, path) in [("redis", ""), ("redis+sentinel", "locks"), ("redis+cluster", "")] {
        let error = failure(&format!("{scheme}://:hunter2@{address}/{path}")).await;
        assert!(error.is_transient(), "{error}");
        assert_names(&error, &address);
        assert_names(&error, "refused");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn wrong_credentials_are_a_lasting_error() {
    let server = RedisServer::start_with(&["--requirepass", "right"]).await;
    let address = server.address();
    for (url, cause) in [
        (format!("redis://:hunter2@{address}"), "WRONGPASS"),
        (format!("redis://nobody:hunter2@{address}"), "WRONGPASS"),
        (format!("redis+cluster://:hunter2@{address}"), "WRONGPASS"),
        (format!("redis://{address}"), "NOAUTH"),
        (format!("redis://:right@{address}/99"), "out of range"),
    ] {
        let error = failure(&url).await;
        assert!(!error.is_transient(), "{url}: {error}");
        assert_names(error, cause);
    }

    let without_auth = RedisServer::start_with(&["--rename-command", "AUTH", ""]).await;
    let error = failure(&format!("redis://:hunter2@{}", without_auth.address())).await;
    assert_names(error, "unknown command");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_wrong_kind_of_server_is_named() {
    let setup = Setup::default();
    let servers = Replicated::start(&setup, 1).await;
    assert_names(failure(&servers.nodes[1].url()).await, "is a replica");
    let as_cluster = servers.url().replace("redis:", "redis+cluster:");
    assert_names(failure(&as_cluster).await, "cluster support disabled");

    let sentinel = RedisServer::start_with(&["--sentinel"]).await;
    assert_names(failure(&sentinel.url()).await, "redis+sentinel://");
    let member = setup.node("cluster-enabled yes").await;
    assert_names(failure(&member.url()).await, "no slots assigned");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_certificate_from_another_authority_is_refused_with_no_crypto_provider_installed() {
    // Other tests install a provider for the whole process.
    if role::assigned::<()>().is_none() {
        return assert!(role::command(&[], &()).status().unwrap().success());
    }
    let setup = Setup::secured();
    let node = setup.node("").await;
    let stranger = Certificates::new();
    let url = node.url().replace(&setup.tls.unwrap().path("ca"), &stranger.path("ca"));
    let error = failure(&url).await;
    assert!(!error.is_transient());
    assert_names(error, "certificate");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn databases_have_their_own_locks_and_wake_ups() {
    let server = RedisServer::start().await;
    let [one, two] = [1, 2].map(|database| format!("redis://{}/{database}", server.address()));
    let holder = patient_locker(&one).lock("key").await.unwrap();
    let waiter = waiter(&patient_locker(&one), "key").await;

    let elsewhere = Client::new(&two);
    elsewhere.wake_up(&mut elsewhere.listen(), "lock:key").await;
    assert_eq!(server.query::<usize>(&["DBSIZE"]).await, 0);
    hands_over(holder, waiter).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_user_without_channels_retries_and_is_told_once() {
    let (log, server) = (Log::capture(), RedisServer::start().await);
    let rule = crate::suites::documented_acl().replace("&tower-lock:wake:*", "");
    server.run(&rule.split_whitespace().collect::<Vec<_>>()).await;
    let url = format!("redis://locks:secret@{}", server.address());

    let client = Client::new(&url);
    let _signals = client.listen();
    eventually("it is refused", async || log.count("cannot subscribe") > 0).await;
    client.take("lock:held").await;
    let reply = client.send(Action::Queue, &client.claim("lock:held")).await;
    assert_matches!(reply, Ok(Reply::Waiting { will_wake: false, .. }));
    assert_eq!(log.count("cannot subscribe"), 1);

    let holder = patient_locker(&url).lock("key").await.unwrap();
    hands_over(holder, waiter(&patient_locker(&url), "key").await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_socket_is_reached_by_its_url() {
    let server =
        RedisServer::start_with(&["--unixsocket", "redis.sock", "--requirepass", "pw"]).await;
    let url = format!("redis+unix://{}/redis.sock?db=2&pass=pw", server.dir().display());
    // It listens there a moment after it does on its port.
    server.run(&["PING"]).await;
    let holder = Locker::connect(&url).await.unwrap().lock("key").await.unwrap();
    assert!(server.query::<String>(&["INFO", "keyspace"]).await.contains("db2:"));
    hands_over(holder, waiter(&patient_locker(&url), "key").await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_setter_changes_no_clone() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let client = Client::new(&servers.url());
    let (op, _) = client.take("key").await;
    let lax = Client::on(client.store.clone().replicas(0));
    servers.nodes[1].freeze();
    assert_names(client.send(Action::Renew, &op).await.unwrap_err(), "replicas acknowledged");
    lax.send(Action::Renew, &op).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_check_tries_what_waiting_and_eviction_need() {
    let node = Setup::default().evicting("volatile-lru").node("").await;
    for command in ["zadd", "zrem", "pexpireat", "del", "hset", "hmget", "hscan"] {
        node.run(&["ACL", "SETUSER", "default", "+@all", &format!("-{command}")]).await;
        assert!(!failure(&node.url()).await.is_transient(), "{command}");
    }
}
