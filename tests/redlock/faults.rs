//! Nodes that are down, silent, restarted, doubled or ahead of the others.

use std::{
    assert_matches,
    cell::RefCell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_lock::{Error, Locker, store::RedlockStore};

use crate::{
    nodes::{LONG, Nodes, connect, url_of},
    support::proxy::{Direction, Fault},
};

const LEASE: Duration = Duration::from_secs(4);

#[test]
fn an_address_given_twice_is_an_error() {
    let url = "redlock://:secret@localhost:6379,127.0.0.1:1,LOCALHOST";
    let error = RedlockStore::from_url(url).unwrap_err().to_string();
    assert!(error.contains("given twice") && !error.contains("secret"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_names_for_one_server_are_an_error() {
    let nodes = Nodes::start().await;
    let (alias, _) = nodes[0].proxied();
    nodes[1].kill();
    let url = url_of([nodes[0].address(), nodes[1].address(), alias.address()]);
    let error = Locker::connect(&url).await.unwrap_err().to_string();
    assert!(error.contains("are one server"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_quorum_counts_configured_nodes() {
    let nodes = Nodes::start().await;
    let locker = connect(&nodes.url(), LONG).await;
    nodes[2..].iter().for_each(|node| node.kill());
    let refusal = locker.try_lock("key").await.unwrap_err();
    assert_matches!(refusal, Error::Unavailable(_));
    assert!(locker.health().await.unwrap_err().to_string().contains("3 of 5"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_silent_and_a_refusing_node_are_not_waited_for_and_pile_up_nothing() {
    let nodes = Nodes::start().await;
    let (proxies, url) = nodes.proxied();
    let locker = connect(&url, LONG).await;
    proxies[0].blackhole();
    proxies[1].refuse();
    let sent = |node: usize| proxies[node].bytes(Direction::Requests);
    for _ in 0..600 {
        locker.lock("key").await.unwrap().release().await.unwrap();
    }
    assert!(sent(0) < sent(2) / 2, "the silent node got {} of {} bytes", sent(0), sent(2));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_minority_is_withdrawn() {
    let nodes = Nodes::start().await;
    let locker = connect(&nodes.url(), LONG).await;
    for node in &nodes[..3] {
        node.run(&["SET", "lock:key", "another client"]).await;
    }
    assert_matches!(locker.try_lock("key").await, Err(Error::Busy));
    drop(locker.lock("later").await.unwrap());
    nodes.until_count_with("lock:key", 3).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_node_that_was_away_gets_the_release() {
    let nodes = Nodes::start().await;
    let (proxies, url) = nodes.proxied();
    let locker = connect(&url, LONG).await;
    let guard = locker.lock("key").await.unwrap();
    nodes.until_count_with("lock:key", 5).await;
    proxies[0].refuse();
    guard.release().await.unwrap();
    nodes.until_count_with("lock:key", 1).await;
    proxies[0].heal();
    nodes.until_count_with("lock:key", 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_that_starts_after_a_restart_waits_out_the_forgotten_lease() {
    let nodes = Nodes::start().await;
    let (proxies, url) = nodes.proxied();
    let first = connect(&url, LEASE).await;
    proxies[3..].iter().for_each(|proxy| proxy.refuse());
    let held = first.lock("key").await.unwrap();
    // The holder stays unaware, and tells no node of the loss.
    proxies.iter().for_each(|proxy| proxy.inject(Fault::Drop(Direction::Both)));
    let restarted = Instant::now();
    nodes[2].restart().await;
    nodes[..2].iter().for_each(|node| node.kill());

    let next = connect(&nodes.url(), LEASE).await.lock("key").await.unwrap();
    assert!(!held.is_held() && restarted.elapsed() >= LEASE, "two holders");
    assert!(next.fence() > held.fence());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_long_hold_is_repaired_through_a_rolling_restart_and_lost_with_a_majority() {
    let nodes = Nodes::start().await;
    let locker = connect(&nodes.url(), LEASE * 3).await;
    let writer = locker.lock("key").await.unwrap();
    let permit = locker.lock("permits").permits(3).await.unwrap();
    for node in nodes.iter() {
        node.restart().await;
        nodes.until_count_with("lock:key", 5).await;
        nodes.until_count_with("lock:permits", 5).await;
    }
    assert!(writer.is_held());
    permit.release().await.unwrap();

    nodes[..3].iter().for_each(|node| node.kill());
    join_all(nodes[..3].iter().map(|node| node.restart())).await;
    writer.lost().await;
    assert_matches!(writer.release().await, Err(Error::Lost));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn fences_rise_after_the_node_that_was_far_ahead_is_gone() {
    const AHEAD: i64 = 8_000_000_000_000_000;
    let nodes = Nodes::start().await;
    let (proxies, url) = nodes.proxied();
    let first = connect(&url, LONG).await;
    proxies[3..].iter().for_each(|proxy| proxy.refuse());
    nodes[0].run(&["SET", "tower-lock:_grants", &format!("{AHEAD} 1 0 0")]).await;
    let held = first.lock("key").await.unwrap();
    let fence = held.fence();
    assert!(fence / 1024 > AHEAD);
    held.release().await.unwrap();

    nodes[..2].iter().for_each(|node| node.kill());
    assert!(connect(&nodes.url(), LONG).await.lock("key").await.unwrap().fence() > fence);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_instance_starves_although_one_is_further_away() {
    let nodes = Nodes::start().await;
    let (proxies, far) = nodes.proxied();
    let delay = Fault::Delay(Direction::Both, Duration::from_millis(3));
    proxies.iter().for_each(|proxy| proxy.inject(delay));
    let near = nodes.url();
    let lockers = join_all([&far, &near, &near, &near].map(|url| connect(url, LONG))).await;
    let served = RefCell::new([0; 4]);
    join_all((0..16).map(async |client| {
        while served.borrow().iter().sum::<usize>() < 200 {
            let _guard = lockers[client % 4].lock("key").await.unwrap();
            sleep(Duration::from_millis(8)).await;
            served.borrow_mut()[client % 4] += 1;
        }
    }))
    .await;
    assert!(served.borrow().iter().all(|&holds| holds >= 20), "{served:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn holds_and_permits_outlast_their_eviction_from_every_node() {
    let nodes = Nodes::start_with(&["--maxmemory-policy", "volatile-lru"]).await;
    let (locker, rival) = (connect(&nodes.url(), LONG).await, connect(&nodes.url(), LONG).await);
    let exclusive = locker.lock("one").await.unwrap();
    let permits =
        [locker.lock("two").permits(2).await.unwrap(), rival.lock("two").permits(2).await.unwrap()];
    for node in nodes.iter() {
        node.run(&["DEL", "lock:one", "lock:two", "tower-lock:_line:lock:two"]).await;
    }

    let third = connect(&nodes.url(), LONG).await;
    assert_matches!(third.try_lock("one").await, Err(Error::Busy));
    assert_matches!(third.try_lock("two").permits(2).await, Err(Error::Busy));
    drop((exclusive, permits));
    third.lock_all(["one", "two"]).await.unwrap().release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_instance_does_not_take_nodes_that_all_lost_their_data_for_new_ones() {
    let nodes = Nodes::start().await;
    let older = connect(&nodes.url(), LONG).await;
    let _held = older.lock("key").await.unwrap();
    join_all(nodes.iter().map(|node| node.run(&["FLUSHALL"]))).await;

    let newcomer = Locker::connect_lazy(&nodes.url()).unwrap();
    assert_matches!(newcomer.try_lock("key").await, Err(Error::Unavailable(_)));
    assert!(older.health().await.unwrap_err().to_string().contains("does not vote"));
}
