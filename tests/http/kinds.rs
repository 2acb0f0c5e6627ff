//! Methods, modes, sets and nested layers.

use std::sync::Arc;

use axum::extract::Request;
use futures_util::future::join_all;
use http::Method;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower_lock::{Hold, LockLayer, Wait, key};

use crate::rig::*;

fn preflight() -> Request {
    let request = with_header(request("OPTIONS", "/7"), "origin", "https://shop.example");
    with_header(request, "access-control-request-method", "POST")
}

/// The methods that `layer` refuses while the key is taken.
async fn locked_methods(layer: impl Fn(LockLayer) -> LockLayer) -> Vec<&'static str> {
    let rig = Rig::new();
    let app = app(layer(rig.layer().wait(Wait::NEVER)), show_keys);
    let _holder = rig.locker.lock(("order", 7)).await.unwrap();
    let mut locked = vec![];
    for method in ["GET", "HEAD", "OPTIONS", "POST", "DELETE", "PURGE"] {
        if send(&app, request(method, "/7")).await.status == 409 {
            locked.push(method);
        }
    }
    locked
}

#[tokio::test(start_paused = true)]
async fn every_method_locks_unless_filtered() {
    let all = ["GET", "HEAD", "OPTIONS", "POST", "DELETE", "PURGE"];
    assert_eq!(locked_methods(|layer| layer).await, all);
    assert_eq!(locked_methods(LockLayer::only_writes).await, all[3..]);
    assert_eq!(locked_methods(|l| l.only_methods(|m| m == Method::DELETE)).await, ["DELETE"]);
}

/// How many requests with these methods get inside at once, across two instances.
async fn most_at_once(layer: fn(LockLayer) -> LockLayer, methods: &[&str]) -> usize {
    let (rig, probe) = (Rig::new(), Probe::default());
    let apps = [rig.layer(), rig.other().layer()].map(|l| probe.app(layer(l), secs(1)));
    let calls = methods.iter().zip(apps.iter().cycle()).map(|(m, app)| send(app, request(m, "/7")));
    join_all(calls).await;
    assert_eq!((probe.finished(), rig.held().await), (methods.len(), 0));
    probe.most_inside()
}

#[tokio::test(start_paused = true)]
async fn readers_overlap_and_writers_exclude() {
    assert_eq!(most_at_once(LockLayer::shared, &["POST"; 3]).await, 3);
    assert_eq!(most_at_once(LockLayer::shared_reads, &["GET", "HEAD", "GET"]).await, 3);
    assert_eq!(most_at_once(LockLayer::shared_reads, &["GET", "POST", "PUT"]).await, 1);
}

#[tokio::test(start_paused = true)]
async fn permits_let_in_that_many() {
    assert_eq!(most_at_once(|layer| layer.permits(2), &["POST"; 6]).await, 2);
}

#[tokio::test(start_paused = true)]
async fn strict_order_serves_in_order_of_arrival_across_instances() {
    let rig = Rig::new();
    let served = Arc::new(Mutex::new(vec![]));
    let apps = [rig.layer(), rig.other().layer()].map(|layer| {
        let served = served.clone();
        app(layer.strict_order(), async move |name: String| served.lock().push(name))
    });
    let holder = rig.locker.lock(("order", 7)).await.unwrap();
    let mut calls = vec![];
    for n in 0..6 {
        calls.push(start(&apps[n % 2], json(n.to_string())).await);
    }
    drop(holder);
    join_all(calls).await;
    assert_eq!(served.lock().concat(), "012345");
}

#[tokio::test(start_paused = true)]
async fn sets_in_opposite_orders_take_turns() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let cart = |rig: &Rig| LockLayer::new(&rig.locker, "product", key::json_each::<u64>("[]"));
    let apps = [probe.app(cart(&rig), MOMENT), probe.app(cart(&rig.other()), MOMENT)];
    let calls = (0..12).map(|n| ask(&apps[n % 2], json(["[1,2]", "[2,1]", "[1,1]"][n % 3])));
    assert_eq!(join_all(calls).await, ["done"; 12]);
    assert_eq!((probe.most_inside(), rig.held().await), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn nested_layers_and_the_handler_re_enter() {
    let rig = Rig::new();
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada"));
    let app = app(rig.layer(), async |hold: Hold| {
        let again = hold.lock(("order", 7)).await.unwrap();
        again.count().to_string()
    });
    let (app, began) = (app.route_layer(buyer).route_layer(rig.layer()), Instant::now());
    assert_eq!(ask(&app, post("/7")).await, "3");
    assert_eq!((began.elapsed().as_millis(), rig.held().await), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_outermost_exit_releases() {
    let rig = Rig::new();
    let between = axum::middleware::map_response(async |response| {
        sleep(secs(1)).await;
        response as axum::response::Response
    });
    let app = app(rig.layer(), show_keys).route_layer(between).route_layer(rig.layer());
    let call = start(&app, post("/7")).await;
    assert_eq!(rig.held().await, 1);
    assert_eq!((call.await.unwrap().as_str(), rig.held().await), ("order:7", 0));
}

#[tokio::test(start_paused = true)]
async fn a_writer_inside_a_reader_fails_at_once() {
    let (rig, began) = (Rig::new(), Instant::now());
    let app = app(rig.layer(), show_keys).route_layer(rig.layer().shared());
    assert_eq!(ask(&app, post("/7")).await, "500 lock_misconfigured");
    assert_eq!(began.elapsed().as_millis(), 0);
}

#[tokio::test(start_paused = true)]
async fn losing_the_outer_lock_stops_a_handler_under_the_inner_one() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada"));
    let buyer = buyer.lease(tower_lock::Lease::fixed(secs(1)));
    let app = probe.app(rig.layer(), secs(3)).route_layer(buyer);
    assert_eq!(ask(&app, post("/7")).await, "500 lock_lost");
    assert_eq!((probe.inside(), rig.held().await), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_request_keeps_nested_locks_until_its_handler_ends() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada"));
    start(&probe.app(rig.layer(), LEASE * 9).route_layer(buyer), post("/7")).await.abort();
    sleep(LEASE * 9 - secs(1)).await;
    assert_eq!((rig.held().await, probe.inside()), (2, 1));
    sleep(secs(1)).await;
    assert_eq!((rig.held().await, probe.finished()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_request_dropped_while_an_inner_layer_waits_gives_up_both_locks() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada"));
    let holder = rig.locker.lock(("order", 7)).await.unwrap();
    start(&probe.app(rig.layer(), MOMENT).route_layer(buyer), post("/7")).await.abort();
    assert_eq!(rig.held().await, 1);
    drop(holder);
    assert_eq!((rig.held().await, probe.started()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_between_two_layers_leaves_the_handler_to_finish_under_both_locks() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada"));
    let app = probe.app(rig.layer(), secs(3));
    let service = tower::ServiceBuilder::new().layer(buyer).timeout(secs(1)).service(app);
    tower::ServiceExt::oneshot(service, post("/7")).await.unwrap_err();
    assert_eq!((rig.held().await, probe.inside()), (2, 1));
    sleep(secs(2)).await;
    assert_eq!((rig.held().await, probe.finished()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn an_outer_layer_that_cancels_takes_the_inner_handler_with_it() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada")).cancel_on_drop();
    start(&probe.app(rig.layer(), secs(3)).route_layer(buyer), post("/7")).await.abort();
    assert_eq!((rig.held().await, probe.inside()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_looks_like_a_preflight_is_locked() {
    assert_eq!(ask(&app(Rig::new().layer(), show_keys), preflight()).await, "order:7");
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_asks_the_locker_for_its_own_key_is_told_at_once() {
    let (rig, began) = (Rig::new(), Instant::now());
    let buyer = LockLayer::new(&rig.locker, "buyer", key::fixed("ada"));
    for key in ["order:7", "buyer:ada"] {
        let locker = rig.locker.clone();
        let app = app(rig.layer(), async move || {
            tokio::task::yield_now().await;
            locker.lock_all(["free", key]).await.unwrap_err().to_string()
        });
        let error = ask(&app.route_layer(buyer.clone()), post("/7")).await;
        assert!(error.contains("`hold.lock`") && error.contains(key), "{error}");
    }
    assert_eq!((began.elapsed().as_millis(), rig.held().await), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_the_handler_spawned_waits_for_the_handlers_key() {
    let rig = Rig::new();
    let (locker, (spawned, mut tasks)) = (rig.locker.clone(), tokio::sync::mpsc::channel(1));
    let app = app(rig.layer(), async move || {
        spawned.try_send(tokio::spawn(locker.lock(("order", 7)).into_future())).unwrap();
        sleep(secs(1)).await;
    });
    ask(&app, post("/7")).await;
    assert!(tasks.recv().await.unwrap().await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_handler_may_ask_the_locker_for_a_key_that_it_shares() {
    let rig = Rig::new();
    let locker = rig.locker.clone();
    let app = app(rig.layer().shared(), async move || {
        locker.lock(("order", 7)).shared().await.is_ok().to_string()
    });
    assert_eq!(ask(&app, post("/7")).await, "true");
}
