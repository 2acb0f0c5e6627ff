//! A shift on call, on real servers.

use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tower_lock::Settings;

use crate::{
    run, service,
    support::{
        process::eventually,
        redis::RedisServer,
        redis_topologies::{Cluster, Setup},
        sql::{Database, Kind},
    },
};

/// More than one page.
const SEATS: usize = 250;

async fn a_stuck_key_is_found_and_freed(url: &str) {
    assert!(run(url, &["check", "--json"]).json()["guarantees"].as_array().unwrap().len() > 2);
    assert_eq!(run(url, &["list"]).text(), "No key is in use under the prefix \"lock:\".\n");

    let web1 = service(url, Settings::new().owner("web-1")).await;
    let web2 = service(url, Settings::new().owner("web-2")).await;
    let staging = service(url, Settings::new().prefix("staging:")).await;
    let stuck = web1.lock(("order", 7)).await.unwrap();
    let waiter = tokio::spawn(web2.lock(("order", 7)).into_future());
    let _permit = web2.lock("reports").permits(3).await.unwrap();
    let _seats =
        try_join_all((0..SEATS).map(|id| staging.lock(("seat", id)).into_future())).await.unwrap();

    let order = || run(url, &["inspect", "order:7", "--json"]).json();
    eventually("the waiter and the owner show", async || {
        let order = order();
        order["waiting"] == 1 && order["holders"][0]["owner"] == "web-1"
    })
    .await;
    let holder = order()["holders"][0].take();
    assert!(holder["held_for_ms"].is_u64() && holder["mode"] == "exclusive", "{holder}");

    let table = run(url, &["list"]).text();
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.len(), 3, "{table}");
    assert_eq!(rows[1][..4], ["lock:order:7", "exclusive", "web-1", &web1.instance().to_string()]);
    assert_eq!(rows[2][..2], ["lock:reports", "permits(3)"]);
    let seats: Value = run(url, &["--prefix", "staging:", "list", "--json"]).json();
    assert_eq!(seats.as_array().unwrap().len(), SEATS);

    let released = run(url, &["release", rows[1][0], "--json"]).json();
    assert_eq!(released, json!({ "name": "lock:order:7", "released": 1 }));
    let next = waiter.await.unwrap().unwrap();
    assert!(next.fence() > stuck.fence());
    next.release().await.unwrap();
    assert_eq!(run(url, &["inspect", "order:7"]).text(), "lock:order:7 is free.\n");
    assert_eq!(run(url, &["release", "order:7"]).status, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis() {
    a_stuck_key_is_found_and_freed(&RedisServer::start().await.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cluster() {
    a_stuck_key_is_found_and_freed(&Cluster::start(&Setup::default(), 0).await.url()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres() {
    a_stuck_key_is_found_and_freed(&Database::start(Kind::Postgres).await.url()).await;
}
