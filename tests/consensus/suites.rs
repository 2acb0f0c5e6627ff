//! The runs that every store has to pass.

use std::{rc::Rc, time::Duration};

use tokio::time::sleep;
use tower_lock::conformance::Suite;

use crate::{
    backend::{Backend, leader},
    support::{chaos::Chaos, sale},
};

/// The shortest lease that etcd gives.
const LEASE: Duration = Duration::from_secs(2);

on_both! {
    the_conformance_suite_passes,
    three_shops_sell_exactly_the_stock,
    no_two_holds_are_ever_valid_while_one_server_fails,
    no_two_holds_are_ever_valid_while_leaders_fail,
}

async fn the_conformance_suite_passes<B: Backend>() {
    let server = Rc::new(B::start().await);
    let suite = Suite::from_url(server.url());
    let entries = move || {
        let server = server.clone();
        async move { server.entries().await }
    };
    suite.leftovers(entries).run().await;
}

async fn three_shops_sell_exactly_the_stock<B: Backend>() {
    let server = B::start().await;
    sale::sells_exactly_the_stock(&server.url()).await;
}

async fn no_two_holds_are_ever_valid_while_one_server_fails<B: Backend>() {
    let chaos = Chaos::enter().await.lease(LEASE);
    let server = B::start().await;
    let (proxy, url) = server.proxied();
    chaos.url(url).url(server.url()).server(&server).proxy(&proxy).run().await;
}

async fn no_two_holds_are_ever_valid_while_leaders_fail<B: Backend>() {
    let chaos = Chaos::enter().await;
    let members = B::three().await;
    let url = B::url_of(members.iter().map(|member| member.address()));
    // One client has no other member to turn to.
    let chaos = chaos.lease(LEASE).url(&url).url(url).url(leader(&members).await.url());
    // Each lasts a lease longer than it is told, so that the others elect a new leader.
    let kill = async |lasting| {
        let leader = leader(&members).await;
        leader.kill();
        sleep(LEASE + lasting).await;
        leader.restart().await;
    };
    let freeze = async |lasting| {
        let leader = leader(&members).await;
        leader.freeze();
        sleep(LEASE + lasting).await;
        leader.thaw();
    };
    chaos.fault("kill leader", kill).fault("freeze leader", freeze).run().await;
}
