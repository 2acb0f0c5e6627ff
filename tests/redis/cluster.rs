//! Keys on every shard, through resharding and failover.

use std::{assert_matches, time::Duration};

use tower_lock::{
    Key, Locker,
    store::{Action, Op, Reply, Store},
};

use crate::{
    client::{Client, assert_names, hands_over, is_granted, patient_locker, waiter, with},
    support::{
        process::eventually,
        redis_topologies::{Cluster, Node, Setup},
    },
};

fn many_claims(client: &Client) -> Vec<Op> {
    (0..100).map(|number| client.claim(&format!("key{number}"))).collect()
}

async fn calls_of(node: &Node, command: &str) -> usize {
    let stats: redis::InfoDict = node.query(&["INFO", "commandstats"]).await;
    let line: String = stats.get(&format!("cmdstat_{command}")).unwrap_or_default();
    line.split(['=', ',']).nth(1).map_or(0, |calls| calls.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn names_with_any_braces_stay_distinct_and_a_set_spans_shards() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let client = Client::new(&cluster.url());
    for name in ["{a}b", "{a}", "a", "}x", "{}", "{", "}{", "{}{a}", "{{a}}", "x{}y"] {
        client.take(name).await;
        let second = client.send(Action::Queue, &client.claim(name)).await;
        assert_matches!(second, Ok(Reply::Waiting { .. }), "{name}: {second:?}");
        let owner = &cluster.nodes[cluster.first_shard_of_key(name).await];
        assert!(owner.query::<bool>(&["EXISTS", name]).await);
    }

    let locker = Locker::connect(&cluster.url()).await.unwrap();
    let _set = locker.lock_all((0..30).map(|id| Key::new("item", id))).await.unwrap();
    for node in &cluster.nodes {
        assert!(!node.query::<Vec<String>>(&["KEYS", "lock:item:*"]).await.is_empty());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_batch_is_one_script_for_each_shard_also_with_tls_and_the_documented_acl() {
    let setup = Setup::secured();
    let cluster = Cluster::start(&setup, 1).await;
    let rule = crate::suites::documented_acl() + " +cluster|slots";
    for node in &cluster.nodes {
        node.run(&rule.split_whitespace().collect::<Vec<_>>()).await;
    }
    let url = Setup { password: Some("secret"), ..setup }.url(
        "+cluster",
        &[cluster.nodes[4].address()],
        "",
    );
    let client = Client::new(&url.replace("//:", "//locks:"));
    let batch: Vec<_> = (0..100).map(|number| client.claim(&format!("lock:{number}"))).collect();
    let all_granted =
        async || client.store.apply(&batch).await.is_ok_and(|all| all.iter().all(is_granted));
    eventually("all are granted", all_granted).await;

    let primaries = &cluster.nodes[..Cluster::SHARDS];
    for primary in primaries {
        primary.run(&["CONFIG", "RESETSTAT"]).await;
    }
    client.store.apply(&batch).await.unwrap();
    for primary in primaries {
        assert_eq!(calls_of(primary, "wait").await, 1);
        assert_eq!(calls_of(primary, "evalsha").await, 1);
    }
    client.wake_up(&mut client.listen(), "lock:woken").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_holder_and_a_waiter_move_with_their_slot() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let holder = patient_locker(&cluster.url()).lock("key").await.unwrap();
    let waiter = waiter(&patient_locker(&cluster.url()), "key").await;
    let neighbour = Client::new(&cluster.url());
    let (beside, _) = neighbour.take("{lock:key}beside").await;

    let shard = cluster.first_shard_of_key("lock:key").await;
    let (from, to) = (&cluster.nodes[shard], &cluster.nodes[(shard + 1) % Cluster::SHARDS]);
    let renew = async || match neighbour.send(Action::Renew, &beside).await {
        Err(error) => assert!(error.is_transient(), "{error}"),
        reply => assert!(is_granted(&reply), "{reply:?}"),
    };
    cluster.move_slot("lock:key", from, to, renew).await;

    assert!(is_granted(&neighbour.send(Action::Renew, &beside).await));
    assert!(to.query::<bool>(&["EXISTS", "lock:key"]).await);
    hands_over(holder, waiter).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hold_outlives_its_shards_primary_and_the_lone_successor_grants() {
    let cluster = Cluster::start(&Setup::default(), 1).await;
    let [first, other] = [(); 2].map(|()| patient_locker(&cluster.url()));
    let holder = first.lock("key").await.unwrap();
    let waiter = waiter(&other, "key").await;
    let shard = cluster.first_shard_of_key("lock:key").await;
    let (old, new) = (&cluster.nodes[shard], &cluster.nodes[shard + Cluster::SHARDS]);

    old.kill();
    eventually("the replica has taken over", async || new.is_primary().await).await;
    Client::new(&cluster.url()).take("{lock:key}beside").await;
    eventually("it is healthy", async || first.health().await.is_ok()).await;
    hands_over(holder, waiter).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_silent_shard_fails_only_its_own_operations() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let client = Client::new(&cluster.url());
    let batch = many_claims(&client);
    client.store.apply(&batch).await.unwrap();
    let mut shards = Vec::new();
    for op in &batch {
        shards.push(cluster.first_shard_of_key(op.name()).await);
    }

    cluster.nodes[1].freeze();
    let renewals: Vec<_> = batch.iter().map(|op| with(Action::Renew, op)).collect();
    eventually("exactly the other shards renew", async || {
        let replies = client.store.apply(&renewals).await.unwrap();
        replies.iter().zip(&shards).all(|(reply, &shard)| is_granted(reply) == (shard != 1))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_shard_that_lost_its_data_is_closed_as_a_whole_and_alone() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let client = Client::new(&cluster.url());
    let (held, _) = client.take("held").await;
    let lost = cluster.first_shard_of_key("held").await;
    cluster.nodes[lost].run(&["FLUSHALL"]).await;
    assert_eq!(client.send(Action::Renew, &held).await.unwrap(), Reply::Absent);

    let assert_closed = async |client: &Client, batch: &[Op]| {
        for (op, reply) in batch.iter().zip(client.store.apply(batch).await.unwrap()) {
            match cluster.first_shard_of_key(op.name()).await == lost {
                true => assert_names(reply.unwrap_err(), "lost its data"),
                false => assert!(is_granted(&reply), "{reply:?}"),
            }
        }
    };
    let batch = many_claims(&client);
    assert_closed(&client, &batch[..50]).await;

    let newcomer = Client { lease: Duration::from_secs(1), ..Client::new(&cluster.url()) };
    assert_closed(&newcomer, &many_claims(&newcomer)[50..]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_loss_is_noticed_at_once_from_a_slot_that_the_instance_never_used() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let [holder, running, newcomer] = [(); 3].map(|()| Client::new(&cluster.url()));
    holder.take("held").await;
    running.store.check().await.unwrap();
    for node in &cluster.nodes {
        node.run(&["FLUSHALL"]).await;
    }

    let mut beside = 0..;
    let shard = cluster.first_shard_of_key("held").await;
    let neighbour = loop {
        let name = format!("key{}", beside.next().unwrap());
        if cluster.first_shard_of_key(&name).await == shard {
            break name;
        }
    };
    for (client, name) in [(&running, "held"), (&newcomer, &*neighbour)] {
        let claim = client.claim(name);
        for _attempt in 0..2 {
            let error = client.send(Action::Queue, &claim).await.unwrap_err();
            assert!(error.is_transient());
            assert_names(error, "lost its data");
        }
        // The slot itself is closed too, so nobody joins the line to be handed the key.
        client.send(Action::Queue, &client.claim(name)).await.unwrap_err();
        assert_eq!(client.store.inspect(name).await.unwrap().waiting, 0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redirected_claim_is_refused_if_its_new_shard_lost_its_data() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let running = Client::new(&cluster.url());
    running.store.check().await.unwrap();
    let shard = cluster.first_shard_of_key("held").await;
    let (from, to) = (&cluster.nodes[shard], &cluster.nodes[(shard + 1) % Cluster::SHARDS]);
    cluster.move_slot("held", from, to, async || {}).await;
    Client::new(&cluster.url()).take("held").await;
    to.run(&["FLUSHALL"]).await;

    let error = running.send(Action::Queue, &running.claim("held")).await.unwrap_err();
    assert_names(error, "lost its data");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_shard_goes_on_without_its_replica_and_while_its_first_slot_is_half_moved() {
    let cluster = Cluster::start(&Setup::default(), 1).await;
    let client = Client::new(&cluster.url());
    let _signals = client.listen();
    let batch = many_claims(&client);
    let all_granted =
        async || client.store.apply(&batch).await.is_ok_and(|all| all.iter().all(is_granted));
    eventually("all are granted", all_granted).await;

    let (from, to) = (&cluster.nodes[0], &cluster.nodes[1]);
    let in_slot_0 = "{3560}";
    let goes_on = async || {
        let batch = Vec::from_iter((0..30).map(|_| client.claim(&fastrand::u64(..).to_string())));
        let granted = async || {
            let replies = client.store.apply(&batch).await.unwrap_or_default();
            replies.iter().filter(|reply| is_granted(reply)).count() >= 29
        };
        eventually("other slots are served", granted).await;
    };
    cluster.move_slot(in_slot_0, from, to, goes_on).await;
    goes_on().await;

    cluster.nodes[Cluster::SHARDS].kill();
    assert!(!all_granted().await);
    eventually("all are renewed", all_granted).await;
}
