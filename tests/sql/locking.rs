//! Whole lockers on the SQL stores.

use std::{
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use sqlx::{Database as Driver, Pool, pool::PoolOptions};
use tokio::{sync::watch, time::sleep};
use tower_lock::{
    Locker, Settings,
    conformance::Suite,
    store::{MySqlStore, PostgresStore, Store},
};

use crate::support::{
    process::{PATIENCE, eventually},
    proxy::Proxy,
    sale::sells_exactly_the_stock,
    sql::{Database, Kind},
};

on_both_databases!(
    the_store_conforms,
    three_shops_sell_exactly_the_stock,
    renewals_get_through_while_handlers_use_up_a_shared_pool,
    holders_and_waiters_tie_up_no_connection,
);

async fn the_store_conforms(database: Database) {
    conforms(database.url(), database).await;
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer"]
async fn the_store_conforms_through_pgbouncer() {
    let database = Database::start(Kind::Postgres).await;
    let pgbouncer = database.pgbouncer().await;
    conforms(database.url_at(pgbouncer.port()), database).await;
}

async fn conforms(url: String, database: Database) {
    let database = Rc::new(database);
    let rows = move || {
        let database = Rc::clone(&database);
        async move { database.keys().await as usize }
    };
    Suite::from_url(url).leftovers(rows).run().await;
}

async fn three_shops_sell_exactly_the_stock(database: Database) {
    sells_exactly_the_stock(&database.url()).await;
}

async fn renewals_get_through_while_handlers_use_up_a_shared_pool(database: Database) {
    match database.kind {
        Kind::Postgres => share_a_pool(&database.url(), PostgresStore::from_pool).await,
        Kind::MySql => share_a_pool(&database.url(), MySqlStore::from_pool).await,
    }
}

async fn share_a_pool<D: Driver, S: Store>(url: &str, from_pool: fn(&Pool<D>) -> S) {
    const LEASE: Duration = Duration::from_secs(3);
    let pool = PoolOptions::new().max_connections(4).acquire_timeout(PATIENCE);
    let pool = pool.connect_lazy(url).unwrap();
    let locker = Settings::new().lease(LEASE).wait(PATIENCE).build(from_pool(&pool)).unwrap();

    let (go_on, held_up) = watch::channel(false);
    let in_database = AtomicUsize::new(0);
    let requests = (0..20).map(async |request| {
        let guard = locker.lock(("order", request % 10)).await.unwrap();
        let _connection = pool.acquire().await.unwrap();
        in_database.fetch_add(1, Ordering::Relaxed);
        held_up.clone().wait_for(|go_on| *go_on).await.unwrap();
        guard.release().await.unwrap();
    });
    tokio::join!(join_all(requests), async {
        eventually("the pool is used up", async || in_database.load(Ordering::Relaxed) == 4).await;
        sleep(LEASE + LEASE / 4).await;
        go_on.send_replace(true);
    });
    assert_eq!(in_database.into_inner(), 20);
}

async fn holders_and_waiters_tie_up_no_connection(database: Database) {
    let proxy = Proxy::start(database.server.port());
    let url = database.url_at(proxy.port());
    let (holder, waiter) = tokio::try_join!(Locker::connect(&url), Locker::connect(&url)).unwrap();
    let lock_all = async |locker: &Locker| {
        let locks = (0..300).map(|order| locker.lock(("order", order)).wait(PATIENCE));
        join_all(locks.map(async |lock| lock.await.unwrap())).await
    };

    let guards = lock_all(&holder).await;
    let (handed_over, ()) = tokio::join!(lock_all(&waiter), async {
        eventually("the last key has a waiter", async || {
            holder.inspect(("order", 299)).await.unwrap().waiting == 1
        })
        .await;
        eventually("each instance has at most five", async || proxy.connections() <= 10).await;
        drop(guards);
    });
    assert!(handed_over.iter().all(|guard| guard.is_held()));
}
