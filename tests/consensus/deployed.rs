//! Clusters as they are run: behind balancers, with quotas, tokens and other tenants.

use std::{
    assert_matches,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tower_lock::{
    Settings,
    store::{Credentials, EtcdStore, Login, Reply, Signal, Store, ZooKeeperStore},
};
use zookeeper_client::{Acls, CreateMode};

use crate::{
    backend::Backend,
    instance::Instance,
    support::{
        balancer::{Balancer, SLOW_START, locks_at_once_after_a_pause},
        etcd::EtcdServer,
        process::{PATIENCE, eventually},
        zookeeper::ZooKeeperServer,
    },
};

on_both! {
    a_lazy_locker_gets_in_where_connecting_is_slow,
    no_lock_is_refused_after_a_pause_behind_a_balancer,
}

async fn balanced<B: Backend>(server: &B, start_delay: Duration) -> (Balancer, String) {
    let balancer = Balancer::start(server.port(), start_delay).await;
    let url = B::url_of([format!("127.0.0.1:{}", balancer.port)]);
    (balancer, url)
}

async fn a_lazy_locker_gets_in_where_connecting_is_slow<B: Backend>() {
    let server = B::start().await;
    let (_balancer, url) = balanced(&server, SLOW_START * 5 / 2).await;
    let locker = Settings::new().wait(PATIENCE * 2 / 3).build(B::store(&url).unwrap()).unwrap();
    drop(locker.lock("key").await.unwrap());
}

async fn no_lock_is_refused_after_a_pause_behind_a_balancer<B: Backend>() {
    let server = B::start().await;
    let (_balancer, url) = balanced(&server, Duration::ZERO).await;
    locks_at_once_after_a_pause(&url).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_over_its_quota_is_unhealthy() {
    let server = EtcdServer::start_with(&["--quota-backend-bytes=1000000".into()]).await;
    let instance = Instance::start::<EtcdServer>(&server.url()).await;
    let mut client = server.client().await;
    let is_full = async || client.put("filler", vec![0; 400_000], None).await.is_err();
    eventually("etcd is full", is_full).await;
    eventually("locks fail", async || instance.send_once(&[instance.queue("key")]).await.is_none())
        .await;

    let error = instance.store.check().await.unwrap_err();
    assert!(error.to_string().contains("space exceeded"), "{error}");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_logs_in_with_the_credentials_of_the_moment() {
    let server = EtcdServer::start().await;
    let mut admin = server.client().await;
    admin.user_add("root", "token-0", None).await.unwrap();
    admin.role_add("root").await.unwrap();
    admin.user_grant_role("root", "root").await.unwrap();
    admin.auth_enable().await.unwrap();

    let token = Arc::new(AtomicUsize::new(0));
    let current = token.clone();
    let store =
        EtcdStore::from_url(&server.url()).unwrap().credentials(Credentials::new(move || {
            std::future::ready(Ok(Login::new("root", format!("token-{}", current.load(SeqCst)))))
        }));
    store.check().await.unwrap();

    let login = etcd_client::ConnectOptions::new().with_user("root", "token-0");
    let mut admin = etcd_client::Client::connect([server.address()], Some(login)).await.unwrap();
    admin.user_change_password("root", "token-1").await.unwrap();
    token.store(1, SeqCst);
    // A permanent error would refuse the requests that wait.
    eventually("the store has logged in again", async || match store.check().await {
        Err(error) if !error.is_transient() => panic!("{error}"),
        outcome => outcome.is_ok(),
    })
    .await;
}

#[tokio::test]
#[ignore = "needs zookeeper"]
async fn zookeeper_keeps_the_root_alone_to_its_user_and_needs_the_right_to_create_there() {
    let server = ZooKeeperServer::start().await;
    let url = format!("{}/shop/locks", server.url());
    let credentials = Credentials::new(|| async { Ok(Login::new("app", "secret")) });
    ZooKeeperStore::from_url(&url).unwrap().credentials(credentials).check().await.unwrap();

    let tenant = server.client().await;
    let readable = CreateMode::Persistent.with_acls(Acls::anyone_read());
    tenant.create("/shop/other", &[], &readable).await.unwrap();
    assert!(tenant.list_children("/shop/locks").await.is_err());

    let read_only = ZooKeeperStore::from_url(&format!("{}/shop/other", server.url())).unwrap();
    assert!(!read_only.check().await.unwrap_err().is_transient());
}

#[tokio::test]
#[ignore = "needs zookeeper"]
async fn zookeeper_hands_over_with_a_lease_that_outlasts_the_waiting_one() {
    let server = ZooKeeperServer::start().await;
    let holder = Instance::start::<ZooKeeperServer>(&server.url()).await;
    let mut waiter = Instance::start::<ZooKeeperServer>(&server.url()).await;
    let (held, _) = holder.take("key").await;
    let claim = waiter.queue("key");
    assert_matches!(waiter.send(&claim).await, Reply::Waiting { .. });
    holder.withdraw(&held).await;

    let signal = loop {
        match timeout(PATIENCE, waiter.signals.recv()).await.unwrap().unwrap() {
            Signal::CheckAll => {}
            signal => break signal,
        }
    };
    assert_matches!(signal, Signal::Leased { valid_for, .. } if valid_for.as_secs() >= 30);
    sleep(claim.waiting_lease() * 2).await;
    assert_eq!(holder.claims("key").await, (1, 0));
}
