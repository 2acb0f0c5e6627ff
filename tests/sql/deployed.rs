//! Databases as they are run: behind balancers, with standbys, tokens and few rights.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tower_lock::{
    Settings,
    store::{Credentials, Login, MySqlStore, PostgresStore, Store},
};

use crate::{
    client::Client,
    support::{
        balancer::{Balancer, SLOW_START, locks_at_once_after_a_pause},
        process::{PATIENCE, eventually},
        proxy::{Direction, Fault, Proxy},
        sql::{Database, Kind},
    },
};

on_both_databases!(
    a_lazy_locker_gets_in_where_connecting_is_slow,
    no_lock_is_refused_after_a_pause_behind_a_balancer,
    sessions_that_the_network_strands_do_not_pile_up,
    each_connection_logs_in_with_the_credentials_of_the_moment,
    health_needs_every_right_that_a_lock_needs,
);

async fn a_lazy_locker_gets_in_where_connecting_is_slow(database: Database) {
    let balancer = Balancer::start(database.server.port(), SLOW_START).await;
    let store = Client::new(&database.url_at(balancer.port)).store;
    let locker = Settings::new().wait(PATIENCE / 2).build(store).unwrap();
    drop(locker.lock("key").await.unwrap());
}

async fn no_lock_is_refused_after_a_pause_behind_a_balancer(database: Database) {
    let balancer = Balancer::start(database.server.port(), Duration::ZERO).await;
    locks_at_once_after_a_pause(&database.url_at(balancer.port)).await;
}

/// How many sessions there are beside the one that asks.
async fn sessions(database: &Database) -> u64 {
    let sql = match database.kind {
        Kind::Postgres => "SELECT count(*) FROM pg_stat_activity WHERE client_port IS NOT NULL",
        Kind::MySql => "SELECT count(*) FROM information_schema.processlist WHERE db = 'shop'",
    };
    database.number(sql).await - 1
}

async fn sessions_that_the_network_strands_do_not_pile_up(database: Database) {
    let proxy = Proxy::start(database.server.port());
    let client = Client::new(&database.url_at(proxy.port()));
    for _ in 0..7 {
        client.store.check().await.unwrap();
        proxy.inject_open(Fault::Drop(Direction::Both));
        assert!(timeout(Duration::from_millis(1100), client.store.check()).await.is_err());
    }
    eventually("few sessions are left", async || sessions(&database).await <= 3).await;
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer"]
async fn commits_that_wait_for_a_missing_standby_do_not_pile_up() {
    let database = Database::start(Kind::Postgres).await;
    let pgbouncer = database.pgbouncer().await;
    let stuck = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let require_standby = async |name: &str| {
        database.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'")).await;
        database.run("SELECT pg_reload_conf()").await;
    };
    for url in [database.url(), database.url_at(pgbouncer.port())] {
        let client = Client::new(&url);
        client.store.check().await.unwrap();
        let says = async |what| client.store.guarantees().await.unwrap().concat().contains(what);
        assert!(says("No standby is synchronous").await);
        require_standby("gone").await;
        eventually("the setting shows", async || says("failover to a synchronous").await).await;
        let give_up = async |_| timeout(Duration::from_millis(300), client.store.check()).await;
        eventually("a commit is stuck", async || {
            give_up(0).await.is_err() && database.number(stuck).await > 0
        })
        .await;
        for _ in 0..8 {
            assert!(!join_all((0..3).map(give_up)).await.iter().any(|it| matches!(it, Ok(Ok(())))));
            let count = database.number(stuck).await;
            assert!(count <= 4, "{count} sessions are stuck");
        }
        require_standby("").await;
        eventually("locks work again", async || matches!(give_up(0).await, Ok(Ok(())))).await;
        sleep(Duration::from_millis(100)).await;
    }
}

async fn each_connection_logs_in_with_the_credentials_of_the_moment(database: Database) {
    let token = Arc::new(AtomicUsize::new(0));
    let current = token.clone();
    let credentials = Credentials::new(move || {
        let token = current.load(SeqCst);
        async move {
            match token {
                0 => Err("the token service is down".into()),
                token => Ok(Login::new("shop", format!("token-{token}"))),
            }
        }
    });
    let proxy = Proxy::start(database.server.port());
    let url = database.tls_url("nobody:wrong", &database.ca_file());
    let url = url.replace(&database.server.address(), &proxy.address());
    let (store, create, rotate): (Box<dyn Store>, _, _) = match database.kind {
        Kind::Postgres => (
            Box::new(PostgresStore::from_url(&url).unwrap().credentials(credentials)),
            "CREATE USER shop SUPERUSER",
            "ALTER USER shop PASSWORD",
        ),
        Kind::MySql => (
            Box::new(MySqlStore::from_url(&url).unwrap().credentials(credentials)),
            "CREATE USER shop@localhost; GRANT ALL ON shop.* TO shop@localhost",
            "ALTER USER shop@localhost IDENTIFIED BY",
        ),
    };
    let error = store.check().await.unwrap_err();
    assert!(error.is_transient() && error.to_string().contains("token service"), "{error}");

    database.run(create).await;
    for next in 1..=2 {
        database.run(&format!("{rotate} 'token-{next}'")).await;
        token.store(next, SeqCst);
        proxy.cut();
        store.check().await.unwrap();
    }
}

async fn health_needs_every_right_that_a_lock_needs(database: Database) {
    let (schema, create, user) = match database.kind {
        Kind::Postgres => (PostgresStore::SCHEMA, "CREATE USER shop PASSWORD 'pw'", "shop"),
        Kind::MySql => {
            (MySqlStore::SCHEMA, "CREATE USER shop@localhost IDENTIFIED BY 'pw'", "shop@localhost")
        }
    };
    database.run(schema).await;
    database.run(create).await;
    database.run(&format!("GRANT ALL ON tower_lock_keys TO {user}")).await;
    database.run(&format!("GRANT SELECT ON tower_lock_counter TO {user}")).await;

    let client = Client::new(&database.tls_url("shop:pw", &database.ca_file()));
    assert!(client.store.apply(&[client.claim("key")]).await.is_err());
    let refusal = client.store.check().await.unwrap_err();
    assert!(refusal.to_string().contains("tower_lock_counter"), "{refusal}");
}
