//! Chaos runs, in which the database never forgets a lease.

use tokio::time::sleep;

use crate::support::{
    chaos::Chaos,
    proxy::Proxy,
    sql::{Database, Kind},
};

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer"]
async fn no_two_holds_are_ever_valid_on_postgres() {
    run(Kind::Postgres).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server"]
async fn no_two_holds_are_ever_valid_on_mysql() {
    run(Kind::MySql).await;
}

async fn run(kind: Kind) {
    let mut chaos = Chaos::enter().await;
    let database = Database::start(kind).await;
    let proxy = Proxy::start(database.server.port());
    let pgbouncer = if kind == Kind::Postgres { Some(database.pgbouncer().await) } else { None };
    if let Some(pgbouncer) = &pgbouncer {
        chaos = chaos.url(database.url_at(pgbouncer.port()));
    }
    chaos
        .url(database.url_at(proxy.port()))
        .url(database.url())
        .proxy(&proxy)
        .fault("freeze database", async |lasting| {
            database.server.freeze();
            sleep(lasting).await;
            database.server.thaw();
        })
        .fault("restart database", async |lasting| {
            database.crash();
            sleep(lasting).await;
            database.restart().await;
        })
        .run()
        .await;
}
