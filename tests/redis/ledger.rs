//! The scripts and `Ledger` give the same answers to random sequences of operations.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use tower_lock::store::{Action, ClaimId, Ledger, Mode, Op, Reply, Store};

use crate::{
    client::{Client, with},
    support::redis_topologies::{Cluster, Node, Setup},
};

const MODES: [Mode; 5] =
    [Mode::Exclusive, Mode::Exclusive, Mode::Shared, Mode::Permits(2), Mode::Permits(3)];

/// The ledgers' clock stands still, so a run counts only while no waiting lease can have ended.
const LONGEST_STEP: Duration = Duration::from_millis(450);

struct Run<'a> {
    client: &'a Client,
    rng: Rng,
    names: [String; 3],
    ledgers: HashMap<String, Ledger>,
    claims: Vec<Op>,
    /// The grant number of each exclusive claim, and the highest of each key.
    grants: HashMap<ClaimId, u64>,
    highest: HashMap<String, u64>,
}

impl Run<'_> {
    /// Some withdrawals, a renewal of every other claim, and some new or repeated claims.
    fn next_batch(&mut self) -> Vec<Op> {
        let rng = &mut self.rng;
        let leaving = self.claims.extract_if(.., |_| rng.u8(..4) == 0);
        let mut batch = Vec::from_iter(leaving.map(|op| with(Action::Withdraw, &op)));
        for op in &mut self.claims {
            if self.grants.contains_key(&op.claim) && rng.u8(..6) == 0 {
                op.mode = Mode::Shared;
            }
            batch.push(with(Action::Renew, op));
        }
        for _ in 0..rng.u8(..5) {
            let action = if rng.bool() { Action::Try } else { Action::Queue };
            if self.claims.is_empty() || rng.u8(..5) > 0 {
                let mut op = self.client.claim(rng.choice(&self.names).unwrap());
                op.mode = rng.choice(MODES).unwrap();
                self.claims.push(op);
            }
            batch.push(with(action, self.claims.last().unwrap()));
        }
        batch
    }

    fn compare(&mut self, op: &Op, reply: Reply) -> Result<(), String> {
        let expected = self.ledgers.entry(op.name().into()).or_default().apply(op, 0, &mut 0);
        match (reply, expected) {
            (Reply::Granted { grant, .. }, Reply::Granted { .. }) if op.mode == Mode::Exclusive => {
                let highest = self.highest.entry(op.name().into()).or_default();
                let is_right = match self.grants.insert(op.claim, grant) {
                    Some(before) => before == grant,
                    None => std::mem::replace(highest, grant) < grant,
                };
                is_right.then_some(()).ok_or_else(|| format!("{op:?} got the number {grant}"))
            }
            (Reply::Granted { .. }, Reply::Granted { .. })
            | (Reply::Waiting { .. }, Reply::Waiting { .. }) => Ok(()),
            _ if reply == expected => Ok(()),
            _ => Err(format!("{op:?} got {reply:?} in place of {expected:?}")),
        }
    }
}

/// `evicts` is a server on which lock keys vanish between batches.
async fn agrees(url: &str, evicts: Option<&Node>) {
    let client = Client::new(url);
    client.take("first").await;
    let mut compared = 0;
    for seed in 0..12 {
        let names = ["a", "b", "c"].map(|name| format!("{name}{seed}"));
        let (ledgers, claims, grants, highest) = Default::default();
        let rng = Rng::with_seed(seed);
        let mut run = Run { client: &client, rng, names, ledgers, claims, grants, highest };
        for step in 0..80 {
            let (started, batch) = (Instant::now(), run.next_batch());
            if let Some(node) = evicts {
                node.run(&["DEL", run.rng.choice(&run.names).unwrap()]).await;
            }
            let replies = client.store.apply(&batch).await.unwrap();
            let name = run.rng.choice(&run.names).unwrap().clone();
            let seen = client.store.inspect(&name).await.unwrap();
            if started.elapsed() > LONGEST_STEP {
                break;
            }
            for (op, reply) in batch.iter().zip(replies) {
                let outcome = run.compare(op, reply.unwrap());
                outcome.unwrap_or_else(|why| panic!("seed {seed}, step {step}: {why}"));
                compared += 1;
            }
            let expected = run.ledgers.entry(name).or_default().inspect(0);
            let counts = [seen, expected].map(|it| (it.holders.len(), it.waiting));
            assert_eq!(counts[0], counts[1], "seed {seed}, step {step}");
        }
    }
    assert!(compared > 1000, "only {compared} operations were compared");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_one_server() {
    agrees(&Setup::default().node("").await.url(), None).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_a_server_that_evicts() {
    let node = Setup::default().evicting("volatile-lru").node("").await;
    agrees(&node.url(), Some(&node)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_a_cluster() {
    agrees(&Cluster::start(&Setup::default(), 0).await.url(), None).await;
}
