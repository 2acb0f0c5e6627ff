//! The scripts of the first release beside today's, on the same keys.

use std::{assert_matches, process::Command, sync::LazyLock, time::Duration};

use futures_util::StreamExt;
use tower_lock::store::{Action, Mode, Op, Reply, Signal};

use crate::{
    client::{Client, is_granted},
    support::{
        process::eventually,
        redis_topologies::{Cluster, Node, Setup},
    },
};

const RELEASE: &str = "c2979e3";
const ABSENT: i64 = 0;
const GRANTED: i64 = 1;
const WAITING: i64 = 2;

static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let files = ["counter", "batch", "lone", "line", "claims"];
    let files = files.map(|file| format!("{RELEASE}:src/store/redis/{file}.lua"));
    let shown = Command::new("git").arg("show").args(files).output().expect("git runs");
    assert!(shown.status.success(), "the history has the release: {shown:?}");
    String::from_utf8(shown.stdout).unwrap()
});

/// An instance of the release, with claims on the key called `key`.
struct Old<'a> {
    node: &'a Node,
    /// The slot's hash tag, on a cluster.
    tag: String,
    seen: i64,
}

impl<'a> Old<'a> {
    const INSTANCE: &'static str = "00000000000001d0";

    fn new(node: &'a Node, tag: &str) -> Self {
        Self { node, tag: tag.into(), seen: 0 }
    }

    /// Returns the status and its value. `terms` are the action and the mode.
    async fn send(&mut self, serial: u64, terms: &str) -> (i64, i64) {
        let [counter, line] =
            ["_grants", "_line:key"].map(|it| format!("tower-lock:{}{it}", self.tag));
        let (id, seen) = (format!("{}{serial:016x}", Self::INSTANCE), self.seen.to_string());
        let (run, withdraws) = (format!("1 {terms} 120000 60000,"), terms.starts_with('w'));
        let command = ["EVAL", &SCRIPT, "3", &counter, "key", &line, &seen, "120000", &id, &run];
        let withdrawals = if withdraws { "1" } else { "0" };
        let reply: Vec<i64> = self.node.query(&[&command[..], &[withdrawals]].concat()).await;
        assert_eq!(reply[1], 0, "the release sees a loss of data");
        self.seen = reply[0];
        match reply[2..] {
            [_, _, status, value] => (status, value),
            [grant] => (if withdraws { ABSENT } else { GRANTED }, grant),
            _ => panic!("{reply:?}"),
        }
    }
}

async fn wait(new: &Client, mode: Mode) -> Op {
    let mut op = new.claim("key");
    op.mode = mode;
    let reply = new.send(Action::Queue, &op).await;
    assert_matches!(reply, Ok(Reply::Waiting { .. }));
    op
}

async fn grant_of(new: &Client, op: &Op) -> i64 {
    // On a stalled machine its waiting lease may have run out, which frees the key all the same.
    match new.send(Action::Queue, op).await {
        Ok(Reply::Granted { grant, .. }) => grant as i64,
        reply => panic!("{reply:?}"),
    }
}

async fn take_turns(mut old: Old<'_>, new: Client) {
    let mut fence = old.send(1, "t x").await.1 as u64;
    old.send(1, "w x").await;
    let mut rises = |next: i64| assert!(std::mem::replace(&mut fence, next as u64) < next as u64);
    for serial in [10, 20, 30] {
        let (idle, grant) = new.take("key").await;
        rises(grant as i64);
        new.send(Action::Withdraw, &idle).await.unwrap();

        let (status, grant) = old.send(serial, "t x").await;
        assert_eq!(status, GRANTED);
        rises(grant);
        let waiter = wait(&new, Mode::Exclusive).await;
        old.send(serial, "w x").await;
        rises(grant_of(&new, &waiter).await);

        assert_eq!(old.send(serial + 1, "q x").await.0, WAITING);
        new.send(Action::Withdraw, &waiter).await.unwrap();
        let (status, grant) = old.send(serial + 1, "r x").await;
        assert_eq!(status, GRANTED);
        rises(grant);
        let reader = wait(&new, Mode::Shared).await;
        old.send(serial + 1, "w x").await;
        grant_of(&new, &reader).await;

        assert_eq!(old.send(serial + 2, "t s").await.0, GRANTED);
        new.send(Action::Withdraw, &reader).await.unwrap();
        assert_eq!(new.send(Action::Try, &new.claim("key")).await.unwrap(), Reply::Absent);
        let writer = wait(&new, Mode::Exclusive).await;
        old.send(serial + 2, "w s").await;
        rises(grant_of(&new, &writer).await);
        assert_eq!(old.send(serial + 3, "t s").await.0, ABSENT);
        new.send(Action::Withdraw, &writer).await.unwrap();
    }
}

/// Puts a counter an hour ahead of the clock, so that only it can keep fences rising.
async fn set_ahead(node: &Node, counter: &str) {
    let (seconds, _): (u64, u64) = node.query(&["TIME"]).await;
    node.run(&["SET", counter, &format!("{} 1 0 0", (seconds + 3600) * 1_000_000)]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn they_take_turns_under_rising_fences_whatever_the_eviction_policy() {
    for policy in ["noeviction", "volatile-lru"] {
        let node = Setup::default().evicting(policy).node("").await;
        set_ahead(&node, "tower-lock:_grants").await;
        take_turns(Old::new(&node, ""), Client::new(&node.url())).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn they_take_turns_under_rising_fences_on_a_cluster() {
    let cluster = Cluster::start(&Setup::default(), 0).await;
    let node = &cluster.nodes[cluster.first_shard_of_key("key").await];
    let slot = redis::cluster_routing::Slot::for_key;
    let tag =
        (0..).map(|it| format!("{{{it}}}")).find(|tag| slot(tag.clone()) == slot("key".into()));
    let tag = tag.unwrap();
    take_turns(Old::new(node, &tag), Client::new(&cluster.url())).await;
    set_ahead(node, &format!("tower-lock:{tag}_grants")).await;
    take_turns(Old::new(node, &tag), Client::new(&cluster.url())).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_understands_the_others_wake_ups() {
    let node = Setup::default().node("").await;
    let (mut old, new) = (Old::new(&node, ""), Client::new(&node.url()));
    let mut subscription =
        redis::Client::open(node.url()).unwrap().get_async_pubsub().await.unwrap();
    subscription.subscribe(format!("tower-lock:wake:{}", Old::INSTANCE)).await.unwrap();
    let mut signals = new.listen();

    let (holder, _) = new.take("key").await;
    old.send(1, "q x").await;
    new.send(Action::Withdraw, &holder).await.unwrap();
    let message: String = subscription.on_message().next().await.unwrap().get_payload().unwrap();
    assert_eq!(message, format!("{}{:016x}/{}", Old::INSTANCE, 1, old.send(1, "r x").await.1));

    let waiter = new.wait_for("key").await;
    old.send(1, "w x").await;
    let signal = signals.about_a_claim().await;
    assert_matches!(signal, Signal::Granted { claim, .. } if claim == waiter.claim);
    assert!(node.query::<i64>(&["PTTL", "key"]).await <= 1001);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hold_that_the_release_handed_over_survives_eviction_once_it_is_confirmed() {
    let node = Setup::default().evicting("volatile-ttl").node("").await;
    let (mut old, new) = (Old::new(&node, ""), Client::new(&node.url()));
    let mut signals = new.listen();
    old.send(1, "t x").await;
    let waiter = new.wait_for("key").await;
    old.send(1, "w x").await;
    assert_eq!(signals.about_a_claim().await, Signal::Check(waiter.claim));
    grant_of(&new, &waiter).await;

    node.fill_until_evicted("key").await;
    assert!(is_granted(&new.send(Action::Renew, &waiter).await));
    assert_eq!(old.send(2, "t x").await.0, ABSENT);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_closure_stops_the_release_too() {
    let node = Setup::default().node("").await;
    let new = Client { lease: Duration::from_mins(1), ..Client::new(&node.url()) };
    new.take("key").await;
    node.run(&["FLUSHALL"]).await;
    eventually("it is noticed", async || new.send(Action::Try, &new.claim("any")).await.is_err())
        .await;
    assert_eq!(Old::new(&node, "").send(1, "t x").await.0, 4);
}
