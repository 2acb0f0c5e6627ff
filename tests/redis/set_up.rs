//! URLs, credentials, certificates, and servers that cannot keep locks.

use std::{io, sync::Arc};

use parking_lot::Mutex;
use tower_lock::{
    Locker,
    store::{Action, RedisStore, Reply, Store, StoreError},
};

use crate::{
    client::{Client, assert_names, hands_over, is_granted, patient_locker, waiter},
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
        ("redis://:hunter2@127.0.0.1?allow_eviction=maybe", "`allow_eviction`"),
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
        ("redis+sentinel://:a?hunter2=&sentinel_password=@127.0.0.1/locks", "unknown parameter"),
        ("redis+sentinel://127.0.0.1/locks?sentinel_password:hunter2", "unknown parameter"),
        ("hunter2", "scheme"),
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
    assert_names(failure(&member.url()).await, "redis+cluster://");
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
async fn a_server_that_may_evict_is_refused_unless_that_is_accepted() {
    let server = RedisServer::start_with(&["--maxmemory-policy", "volatile-lru"]).await;
    assert_names(Locker::connect(&server.url()).await.unwrap_err(), "maxmemory-policy");
    let lazy = Locker::connect_lazy(&server.url()).unwrap();
    assert_names(lazy.lock("key").await.unwrap_err(), "volatile-lru");

    Client::new(&format!("{}?allow_eviction=true", server.url())).take("key").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_later_change_of_eviction_policy_is_noticed() {
    let server = RedisServer::start().await;
    let [reconnecting, connected] = [(); 2].map(|()| Client::new(&server.url()));
    let (op, _) = reconnecting.take("key").await;
    server.run(&["CLIENT", "KILL", "TYPE", "normal"]).await;
    let _signals = connected.listen();
    connected.take("other").await;
    server.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]).await;

    assert_names(reconnecting.send(Action::Renew, &op).await.unwrap_err(), "maxmemory-policy");
    eventually("it is noticed", async || connected.send(Action::Renew, &op).await.is_err()).await;
    server.run(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]).await;
    assert!(is_granted(&reconnecting.send(Action::Renew, &op).await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_info_the_url_has_to_settle_what_it_would_show() {
    let server = RedisServer::start_with(&["--rename-command", "INFO", ""]).await;
    assert_names(failure(&server.url()).await, "INFO");
    Client::new(&format!("{}?replicas=0&allow_eviction=true", server.url())).take("key").await;
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_user_without_channels_retries_and_is_told_once() {
    let (log, server) = (Log::default(), RedisServer::start().await);
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
    let _capture = tracing::subscriber::set_default(subscriber);
    let warnings = || String::from_utf8_lossy(&log.0.lock()).matches("cannot subscribe").count();
    let rule = crate::suites::documented_acl().replace("&tower-lock:wake:*", "");
    server.run(&rule.split_whitespace().collect::<Vec<_>>()).await;
    let url = format!("redis://locks:secret@{}", server.address());

    let client = Client::new(&url);
    let _signals = client.listen();
    for refusals in ["rejected_calls=1", "rejected_calls=2"] {
        server.run(&["CLIENT", "KILL", "USER", "locks"]).await;
        let stats = async || server.info("cmdstat_subscribe").await.unwrap_or_default();
        eventually("it is refused", async || stats().await.contains(refusals)).await;
    }
    client.take("lock:held").await;
    let reply = client.send(Action::Queue, &client.claim("lock:held")).await;
    assert!(matches!(reply, Ok(Reply::Waiting { will_wake: false, .. })), "{reply:?}");
    assert_eq!(warnings(), 1);

    let holder = patient_locker(&url).lock("key").await.unwrap();
    hands_over(holder, waiter(&patient_locker(&url), "key").await).await;
}
