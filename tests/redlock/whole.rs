//! The suites that every store goes through.

use futures_util::future::join_all;
use tower_lock::conformance::Suite;

use crate::{
    nodes::{LONG, Nodes, connect},
    support::{chaos::Chaos, sale},
};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn five_nodes_conform() {
    let nodes = std::rc::Rc::new(Nodes::start().await);
    let suite = Suite::from_url(nodes.url()).leftovers(move || {
        let nodes = nodes.clone();
        async move {
            let keys = async |node: &crate::support::redis::RedisServer| {
                node.query::<Vec<Vec<u8>>>(&["KEYS", "*conformance*"]).await.len()
            };
            join_all(nodes.iter().map(keys)).await.into_iter().sum()
        }
    });
    suite.run().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_bare_majority_conforms() {
    let nodes = Nodes::start().await;
    drop(connect(&nodes.url(), LONG).await.lock("first").await.unwrap());
    nodes.until_count_with("tower-lock:_grants:founders", 5).await;
    nodes[0].freeze();
    nodes[3].kill();
    Suite::from_url(nodes.url()).run().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn three_shops_sell_exactly_the_stock() {
    let nodes = Nodes::start().await;
    sale::sells_exactly_the_stock(&nodes.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn chaos_loses_no_update() {
    let chaos = Chaos::enter().await;
    let nodes = Nodes::start().await;
    let (proxies, url) = nodes.proxied();
    let restart_three = async |_| drop(join_all(nodes[2..].iter().map(|n| n.restart())).await);
    let chaos = chaos.url(url).url(nodes.url()).server(&nodes[0]).proxy(&proxies[1]);
    chaos.fault("restart a majority", restart_three).run().await;
}
