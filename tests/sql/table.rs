//! What the tables keep: names, grant numbers, and nothing for dead instances.

use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tower_lock::{
    Locker,
    store::{Action, MAX_NAME_LEN, Reply},
};

use crate::{
    client::{Client, grant_of, with},
    support::{
        process::eventually,
        proxy::{Fault, Proxy},
        sql::{Database, Kind},
    },
};

on_both_databases!(
    names_that_differ_in_any_byte_are_different_keys,
    grants_rise_under_contention_while_the_clock_is_behind_the_counter,
    sessions_in_different_time_zones_agree_on_a_lease,
    expired_rows_are_swept_and_live_ones_stay,
    an_owners_row_is_not_listed_and_is_swept_after_its_instance,
    uncontended_keys_take_one_round_trip_and_raise_the_counter,
);

async fn names_that_differ_in_any_byte_are_different_keys(database: Database) {
    let long = "n".repeat(MAX_NAME_LEN - 1);
    let mut names = vec![format!("{long}a"), format!("{long}b"), long];
    let short = ["a", "A", "a ", "a\0", "a\0b", "á", "a\u{301}", "🔒", "🔓", "'", "\\", "$1", "$2"];
    names.extend(short.map(String::from));

    let client = Client::new(&database.url());
    let claims: Vec<_> = names.iter().map(|name| client.claim(name)).collect();
    for reply in client.store.apply(&claims).await.unwrap() {
        grant_of(reply.unwrap());
    }
    for name in &names {
        assert_eq!(client.send(Action::Try, &client.claim(name)).await, Reply::Absent);
    }
    assert_eq!(database.keys().await, names.len() as u64);
}

/// With the counter far ahead, as after a clock was set back, the clock cannot hide a stale read.
async fn grants_rise_under_contention_while_the_clock_is_behind_the_counter(database: Database) {
    let clients: Vec<_> = (0..4).map(|_| Client::new(&database.url())).collect();
    let ahead = clients[0].hold("other").await.1 + 3_600_000_000;
    database.run(&format!("UPDATE tower_lock_counter SET last_grant = {ahead}")).await;

    let grants = Mutex::new(vec![ahead]);
    join_all(clients.iter().map(async |client| {
        while grants.lock().len() < 100 {
            let claim = client.claim("key");
            if let Reply::Granted { grant, .. } = client.send(Action::Try, &claim).await {
                grants.lock().push(grant);
                client.send(Action::Withdraw, &claim).await;
            }
        }
    }))
    .await;

    database.run("DELETE FROM tower_lock_keys").await;
    database.restart().await;
    let mut grants = grants.into_inner();
    grants.push(clients[0].hold("key").await.1);
    assert!(grants.is_sorted_by(|earlier, later| earlier < later), "{grants:?}");
}

async fn sessions_in_different_time_zones_agree_on_a_lease(database: Database) {
    let [east, west] = ["%2B12:00", "-11:00"].map(|zone| {
        let parameter = match database.kind {
            Kind::Postgres => "options[TimeZone]",
            Kind::MySql => "timezone",
        };
        Client::new(&format!("{}&{parameter}={zone}", database.url()))
    });
    for (holder, other, name) in [(&east, &west, "a"), (&west, &east, "b")] {
        let (claim, _) = holder.hold(name).await;
        assert_eq!(other.send(Action::Try, &other.claim(name)).await, Reply::Absent);
        let left = other.store.inspect(name).await.unwrap().holders[0].lease_left.unwrap();
        assert!(left <= claim.lease && left > claim.lease / 2, "{left:?}");
    }
}

async fn expired_rows_are_swept_and_live_ones_stay(database: Database) {
    let dead = Client::new(&database.url());
    let mut claims: Vec<_> = (0..600).map(|key| dead.claim(&key.to_string())).collect();
    claims.iter_mut().for_each(|claim| claim.lease = Duration::from_millis(100));
    for batch in claims.chunks(dead.store.capabilities().max_batch) {
        dead.store.apply(batch).await.unwrap();
    }
    let mut alive = Client::new(&database.url());
    let (claim, grant) = alive.hold("alive").await;
    let rows = async || database.keys().await;
    assert_eq!(rows().await, 601);

    let _signals = alive.listen(Duration::from_secs(1));
    eventually("only the live row is left", async || rows().await == 1).await;
    assert_eq!(grant_of(alive.send(Action::Renew, &claim).await), grant);
    alive.store.apply(&[with(Action::Withdraw, &claim)]).await.unwrap();
    assert_eq!(rows().await, 0);
}

async fn uncontended_keys_take_one_round_trip_and_raise_the_counter(database: Database) {
    let proxy = Proxy::start(database.server.port());
    let client = Client::new(&database.url_at(proxy.port()));
    let mut last = client.hold("other").await.1 + 3_600_000_000;
    database.run(&format!("UPDATE tower_lock_counter SET last_grant = {last}")).await;

    // Only the first of two round trips reads the claims.
    let asked_twice = proxy.inject_once("), claims, expires", Fault::Cut);
    let mut held = Vec::new();
    for name in ["a", "b", "a", "b"] {
        let mut batch: Vec<_> =
            held.pop().map(|it| with(Action::Withdraw, &it)).into_iter().collect();
        held.push(client.claim(name));
        batch.extend([with(Action::Withdraw, &client.claim("absent")), held[0].clone()]);
        let grant = grant_of(client.store.apply(&batch).await.unwrap().pop().unwrap().unwrap());
        assert!(std::mem::replace(&mut last, grant) < grant);
    }
    assert!(!asked_twice.has_fired());
    assert_eq!(database.keys().await, 2);
    assert_eq!(grant_of(client.send(Action::Renew, &held[0]).await), last);
    assert!(asked_twice.has_fired());
}

async fn an_owners_row_is_not_listed_and_is_swept_after_its_instance(database: Database) {
    let locker = Locker::connect(&database.url()).await.unwrap();
    let guard = locker.lock("key").await.unwrap();
    let rows = async || database.number("SELECT count(*) FROM tower_lock_keys").await;
    eventually("the owner has a row", async || rows().await == 2).await;
    let mut other = Client::new(&database.url());
    assert_eq!(other.store.list("", None, 9).await.unwrap().items, ["lock:key"]);
    guard.release().await.unwrap();
    locker.shutdown().await;

    database.run("UPDATE tower_lock_keys SET expires = expires - 30000000").await;
    let _signals = other.listen(Duration::from_secs(1));
    eventually("the row is gone", async || rows().await == 0).await;
}
