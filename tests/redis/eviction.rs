//! A full cache lets in no second holder.

use std::{assert_matches, time::Duration};

use tower_lock::store::{Action, Mode, Op, Reply, Store};

use crate::{
    client::{Client, assert_names, is_granted},
    front::{Front, Traits},
    support::{
        process::eventually,
        redis_topologies::{Cluster, Node, Setup},
    },
};

const RECORD: &str = "tower-lock:_holds";

/// Evicts locks before all else.
fn evicting() -> Setup {
    Setup::default().evicting("volatile-ttl")
}

async fn assert_refused(url: &str, name: &str, mode: Mode) {
    let rival = Client::new(url);
    let mut op = rival.claim(name);
    op.mode = mode;
    assert_eq!(rival.send(Action::Try, &op).await.unwrap(), Reply::Absent, "{name} as {mode:?}");
}

async fn holds_of_every_kind_survive(url: &str, node: &Node) {
    let client = Client::new(url);
    let kinds = [(Mode::Exclusive, 1), (Mode::Shared, 1), (Mode::Shared, 3), (Mode::Permits(2), 2)];
    for (number, (mode, count)) in kinds.into_iter().enumerate() {
        let name = &format!("{{key}}{number}");
        let claim = |_| Op::new(Action::Try, name, client.claim(name).claim, mode, client.lease);
        let holds = Vec::from_iter((0..count).map(claim));
        assert!(client.store.apply(&holds).await.unwrap().iter().all(is_granted));

        for hold in &holds {
            node.fill_until_evicted(name).await;
            assert_refused(url, name, Mode::Exclusive).await;
            node.fill_until_evicted(name).await;
            assert!(is_granted(&client.send(Action::Renew, hold).await), "{name}");
        }
        if mode != Mode::Shared {
            node.fill_until_evicted(name).await;
            assert_refused(url, name, mode).await;
        }
        for hold in &holds {
            assert_refused(url, name, Mode::Exclusive).await;
            node.fill_until_evicted(name).await;
            client.send(Action::Withdraw, hold).await.unwrap();
        }
        assert!(is_granted(&client.send(Action::Try, &client.claim(name)).await), "{name}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn holds_survive_a_full_cache_on_one_server() {
    let node = evicting().node("").await;
    holds_of_every_kind_survive(&node.url(), &node).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn holds_survive_a_full_cache_on_a_cluster_and_move_with_their_slot() {
    let cluster = Cluster::start(&evicting(), 0).await;
    let shard = cluster.first_shard_of_key("key").await;
    let (from, to) = (&cluster.nodes[shard], &cluster.nodes[(shard + 1) % Cluster::SHARDS]);
    holds_of_every_kind_survive(&cluster.url(), from).await;

    from.run(&["DEL", "{key}0"]).await;
    from.drop_filling().await;
    cluster.move_slot("key", from, to, async || {}).await;
    assert_refused(&cluster.url(), "{key}0", Mode::Exclusive).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hold_that_was_handed_over_survives_too() {
    let node = evicting().node("").await;
    let client = Client::new(&node.url());
    let _signals = client.listen();
    let (holder, _) = client.take("key").await;
    client.wait_for("key").await;
    client.send(Action::Withdraw, &holder).await.unwrap();
    node.fill_until_evicted("key").await;
    assert_refused(&node.url(), "key", Mode::Exclusive).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_change_of_policy_puts_running_holds_on_record() {
    let node = Setup::default().evicting("noeviction").node("").await;
    let guard = crate::client::patient_locker(&node.url()).lock("key").await.unwrap();
    assert!(!node.query::<bool>(&["EXISTS", RECORD]).await);
    node.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-ttl"]).await;
    eventually("it is recorded", async || node.query(&["HEXISTS", RECORD, "lock:key"]).await).await;
    node.fill_until_evicted("lock:key").await;
    assert_refused(&node.url(), "lock:key", Mode::Exclusive).await;
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_evicted_record_is_a_loss_even_to_a_new_instance_and_an_evicted_counter_is_none() {
    let node = Setup::default().evicting("allkeys-lru").node("").await;
    let client = Client::new(&node.url());
    let (held, first) = client.take("held").await;
    node.run(&["DEL", "held", "tower-lock:_grants"]).await;
    assert!(is_granted(&client.send(Action::Renew, &held).await));
    assert!(client.take("other").await.1 > first);

    node.run(&["DEL", "held", RECORD]).await;
    let newcomer = Client::new(&node.url());
    assert_names(
        newcomer.send(Action::Try, &newcomer.claim("held")).await.unwrap_err(),
        "lost its data",
    );
    assert_eq!(client.send(Action::Renew, &held).await.unwrap(), Reply::Absent);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_a_cluster_only_the_shards_own_record_has_to_stay() {
    let cluster = Cluster::start(&Setup::default().evicting("allkeys-lru"), 0).await;
    let client = Client::new(&cluster.url());
    let names = Vec::from_iter((0..60).map(|number| format!("key{number}")));
    let mut fences = Vec::new();
    for name in &names {
        let (op, fence) = client.take(name).await;
        client.send(Action::Withdraw, &op).await.unwrap();
        fences.push(fence);
    }
    client.take("held").await;

    // What LRU leaves of an instance's keys: those of the slot that it keeps in use.
    for (shard, node) in cluster.nodes.iter().enumerate() {
        for key in node.query::<Vec<String>>(&["KEYS", "*"]).await {
            let slot: usize = node.query(&["CLUSTER", "KEYSLOT", &key]).await;
            if slot > 0 && Cluster::first_shard_of(slot - 1) == shard {
                node.run(&["DEL", &key]).await;
            }
        }
    }
    assert_refused(&cluster.url(), "held", Mode::Exclusive).await;
    for (name, fence) in names.iter().zip(fences) {
        let reply = client.send(Action::Try, &client.claim(name)).await;
        assert_matches!(reply, Ok(Reply::Granted { grant, .. }) if grant > fence);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_one_slot_in_a_script_a_slot_that_is_evicted_whole_is_closed_for_its_leases() {
    let node = Setup::default().evicting("allkeys-lru").node("").await;
    let traits = Traits { one_slot: true, strict: true, ..Traits::default() };
    let front = Front::start(node.port(), traits).await;
    let client = Client::new(&front.url());
    let brief = Client { lease: Duration::from_millis(200), ..Client::new(&front.url()) };
    client.take("held").await;
    brief.take("expired").await;

    // The tag of the first slot, which LRU spares because every grant uses it.
    for key in node.query::<Vec<String>>(&["KEYS", "*"]).await {
        if !key.contains("{3560}") {
            node.run(&["DEL", &key]).await;
        }
    }
    let newcomer = Client::new(&front.url());
    newcomer.take("expired").await;
    let second_holder = newcomer.send(Action::Try, &newcomer.claim("held")).await;
    assert_names(second_holder.unwrap_err(), "lost its data");
    assert!(is_granted(&newcomer.send(Action::Try, &newcomer.claim("other")).await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_record_of_a_dead_holder_is_swept_and_keeps_nobody_out() {
    let node = evicting().node("").await;
    let dead = Client { lease: Duration::from_millis(200), ..Client::new(&node.url()) };
    dead.take("swept").await;
    dead.take("taken").await;
    let client = Client::new(&node.url());
    client.take("taken").await;
    let _signals = client.listen();
    eventually("it is swept", async || !node.query::<bool>(&["HEXISTS", RECORD, "swept"]).await)
        .await;
    assert!(node.query::<bool>(&["HEXISTS", RECORD, "taken"]).await);
    assert_eq!(client.store.force_release("taken").await.unwrap(), 1);
    assert_eq!(node.query::<usize>(&["HLEN", RECORD]).await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn another_clients_lock_on_an_evicted_key_does_not_end_the_record() {
    let node = evicting().node("").await;
    let client = Client::new(&node.url());
    let (held, _) = client.take("key").await;
    assert!(!node.query::<bool>(&["SET", "key", "theirs", "NX", "PX", "100000"]).await);
    node.run(&["SET", "key", "theirs", "PX", "100000"]).await;
    assert_refused(&node.url(), "key", Mode::Exclusive).await;
    node.run(&["DEL", "key"]).await;
    assert_refused(&node.url(), "key", Mode::Exclusive).await;

    node.run(&["SET", "key", "theirs", "PX", "100000"]).await;
    client.send(Action::Withdraw, &held).await.unwrap();
    assert_eq!(node.query::<String>(&["GET", "key"]).await, "theirs");
    node.run(&["DEL", "key"]).await;
    assert!(is_granted(&client.send(Action::Try, &client.claim("key")).await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_operator_sees_an_evicted_hold_its_owner_and_what_the_server_guarantees() {
    let node = evicting().node("").await;
    let settings = tower_lock::Settings::new().lease(crate::client::LONG).owner("till 7");
    let _guard = settings.connect(&node.url()).await.unwrap().lock("key").await.unwrap();
    let store = Client::new(&node.url()).store;
    eventually("its owner shows", async || {
        store.describe("lock:key").await.unwrap().holders[0].owner.as_deref() == Some("till 7")
    })
    .await;
    let owners: Vec<String> = node.query(&["KEYS", "*_owner:*"]).await;
    assert!((1..=20_000).contains(&node.query::<i64>(&["PTTL", &owners[0]]).await));

    node.fill_until_evicted("lock:key").await;
    let (mut names, mut cursor) = (Vec::new(), None);
    loop {
        let page = store.list("lock:", cursor.as_deref(), 10).await.unwrap();
        names.extend(page.items);
        let Some(next) = page.next else { break };
        cursor = Some(next);
    }
    assert_eq!(names, ["lock:key"]);
    let guarantees = store.guarantees().await.unwrap().join(" ");
    assert!(guarantees.contains("No replica") && guarantees.contains("eviction"), "{guarantees}");
}
