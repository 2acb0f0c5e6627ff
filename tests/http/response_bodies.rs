//! A response keeps the lock only while its body is being produced.

use std::{convert::Infallible, io, sync::Arc};

use axum::{
    Router,
    body::{Body, Bytes},
    response::Response,
};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower_lock::{LockLayer, Wait};

use crate::rig::*;

/// An app that answers its one request with `response`.
fn serving(layer: LockLayer, response: Response) -> Router {
    let response = Arc::new(Mutex::new(Some(response)));
    app(layer, async move || response.lock().take().unwrap())
}

async fn through(layer: LockLayer, body: Body) -> Body {
    head_of(&serving(layer, Response::new(body)), post("/7")).await.into_body()
}

async fn next_chunk(body: &mut Body) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

/// One message and trailers, with no size hint, as in a unary gRPC response.
fn unary(message: Bytes) -> Body {
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let frames = [Frame::data(message), Frame::trailers(trailers)];
    Body::new(StreamBody::new(stream::iter(frames).map(Ok::<_, Infallible>)))
}

#[tokio::test(start_paused = true)]
async fn a_ready_body_releases_at_the_head_and_keeps_its_size() {
    let rig = Rig::new();
    let body = through(rig.layer(), Body::from("paid")).await;
    assert_eq!((rig.held().await, body.size_hint().exact()), (0, Some(4)));
    sleep(LEASE * 2).await;
    assert_eq!(body.collect().await.unwrap().to_bytes(), "paid");
}

#[tokio::test(start_paused = true)]
async fn a_ready_body_with_no_size_releases_at_the_head_and_keeps_its_trailers() {
    let rig = Rig::new();
    let body = through(rig.layer(), unary(vec![0; 4 << 20].into())).await;
    assert_eq!((rig.held().await, body.size_hint().exact()), (0, None));
    let body = body.collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
    assert_eq!(body.to_bytes().len(), 4 << 20);
}

#[tokio::test(start_paused = true)]
async fn a_streaming_body_keeps_the_lock_until_it_ends() {
    let rig = Rig::new();
    let (producer, body) = channel_body();
    producer.send(Ok("a".into())).unwrap();
    let mut body = through(rig.layer(), body).await;
    producer.send(Ok("b".into())).unwrap();
    assert_eq!([next_chunk(&mut body).await, next_chunk(&mut body).await], ["a", "b"]);
    assert_eq!(rig.held().await, 1);
    drop(producer);
    assert!(body.frame().await.is_none());
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn an_endless_ready_body_is_a_stream_and_releases_when_dropped() {
    let rig = Rig::new();
    let endless = Body::from_stream(stream::repeat("tick").map(Ok::<_, Infallible>));
    let body = through(rig.layer(), endless).await;
    assert_eq!(rig.held().await, 1);
    drop(body);
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_releases_and_passes_its_error_on() {
    let rig = Rig::new();
    let (producer, body) = channel_body();
    let mut body = through(rig.layer(), body).await;
    producer.send(Err(io::Error::other("disk full"))).unwrap();
    assert_eq!(body.frame().await.unwrap().unwrap_err().to_string(), "disk full");
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_stalls_for_a_lease_loses_the_lock_and_the_body() {
    let rig = Rig::new();
    let endless = Body::from_stream(stream::repeat([0; 999].as_slice()).map(Ok::<_, Infallible>));
    let mut body = through(rig.layer(), endless).await;
    sleep(secs(3)).await;
    next_chunk(&mut body).await;
    sleep(LEASE - MOMENT * 2).await;
    assert_eq!(rig.held().await, 1);
    sleep(MOMENT).await;
    assert_eq!(rig.held().await, 0);
    assert!(body.frame().await.unwrap().is_err());
}

/// A body that reports two steps of work, each of which takes two leases.
fn two_steps(probe: &Probe) -> Body {
    let steps = stream::iter([probe.clone(), probe.clone()]);
    Body::from_stream(steps.then(|probe| probe.work(sleep(LEASE * 2))).map(Ok::<_, Infallible>))
}

/// An app that answers with [`two_steps`] after a second, under the keys of two layers.
fn two_steps_under_two_layers(
    rig: &Rig,
    probe: &Probe,
    outer: fn(LockLayer) -> LockLayer,
) -> Router {
    let buyer = LockLayer::new(&rig.locker, "buyer", tower_lock::key::fixed("ada"));
    let probe = probe.clone();
    let app = app(rig.layer(), async move || {
        sleep(secs(1)).await;
        two_steps(&probe)
    });
    app.route_layer(outer(buyer))
}

#[tokio::test(start_paused = true)]
async fn work_in_a_body_finishes_under_its_locks_whenever_the_client_leaves() {
    for leaves in ["before the head", "after the head", "by not reading"] {
        let (rig, probe) = (Rig::new(), Probe::default());
        let app = two_steps_under_two_layers(&rig, &probe, |layer| layer);
        let mut unread = None;
        match leaves {
            "before the head" => start(&app, post("/7")).await.abort(),
            "after the head" => drop(head_of(&app, post("/7")).await),
            _ => unread = Some(head_of(&app, post("/7")).await),
        }
        sleep(LEASE * 4 - secs(1)).await;
        assert_eq!((rig.held().await, probe.finished(), probe.inside()), (2, 1, 1), "{leaves}");
        sleep(secs(3)).await;
        assert_eq!((rig.held().await, probe.finished()), (0, 2), "{leaves}");
        drop(unread);
    }
}

#[tokio::test(start_paused = true)]
async fn cancel_on_drop_ends_the_work_in_a_body_at_once() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let app = two_steps_under_two_layers(&rig, &probe, LockLayer::cancel_on_drop);
    drop(head_of(&app, post("/7")).await);
    assert_eq!((rig.store.keys_in_use(), probe.started(), probe.inside()), (0, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn the_loss_of_an_outer_lock_ends_the_work_in_a_body_that_nobody_reads() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let fixed = |layer: LockLayer| layer.lease(tower_lock::Lease::fixed(secs(3)));
    drop(head_of(&two_steps_under_two_layers(&rig, &probe, fixed), post("/7")).await);
    sleep(secs(3)).await;
    assert_eq!((rig.held().await, probe.inside(), probe.finished()), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_producer_is_not_a_stalled_reader() {
    let rig = Rig::new();
    let (producer, body) = channel_body();
    let reader = tokio::spawn(through(rig.layer(), body).await.collect());
    sleep(LEASE * 5).await;
    assert_eq!(rig.held().await, 1);
    producer.send(Ok("late".into())).unwrap();
    drop(producer);
    assert_eq!(reader.await.unwrap().unwrap().to_bytes(), "late");
}

#[tokio::test(start_paused = true)]
async fn a_lost_lock_ends_the_body_in_an_error() {
    let rig = Rig::new();
    let (producer, body) = channel_body();
    let reader = tokio::spawn(through(rig.layer(), body).await.collect());
    sleep(MOMENT).await;
    let began = Instant::now();
    rig.store.lose_leases();
    assert!(reader.await.unwrap().is_err());
    assert!(producer.is_closed() && began.elapsed() < secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_body_is_not_polled_past_the_deadline() {
    let (producer, body) = channel_body();
    let watched = body.map_frame(|_| -> Frame<Bytes> { panic!("polled without the lock") });
    let body = through(Rig::new().layer(), Body::new(watched)).await;
    producer.send(Ok("a".into())).unwrap();
    block_for(LEASE);
    assert!(body.collect().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_frame_produced_past_the_deadline_is_an_error() {
    let (producer, body) = channel_body();
    let slow = body.map_frame(|frame| {
        block_for(LEASE);
        frame
    });
    let mut body = through(Rig::new().layer(), Body::new(slow)).await;
    producer.send(Ok("a".into())).unwrap();
    assert!(body.frame().await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn release_at_head_streams_unlocked() {
    let rig = Rig::new();
    let (producer, body) = channel_body();
    let mut body = through(rig.layer().release_at_head(), body).await;
    assert_eq!(rig.held().await, 0);
    producer.send(Ok("a".into())).unwrap();
    assert_eq!(next_chunk(&mut body).await, "a");
}

#[tokio::test(start_paused = true)]
async fn a_release_that_is_confirmed_comes_before_the_end_of_the_body() {
    let rig = Rig::with_slow_releases();
    for layer in [rig.layer().wait(Wait::NEVER), rig.layer().confirm_release()] {
        let (producer, body) = channel_body();
        let mut body = through(layer, body).await;
        drop(producer);
        assert!(body.frame().await.is_none());
        assert_eq!(rig.store.keys_in_use(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_does_not_wait_confirms_its_release_before_the_last_declared_byte() {
    let rig = Rig::with_slow_releases();
    let (producer, body) = channel_body();
    let response = Response::builder().header("content-length", 2).body(body).unwrap();
    let app = serving(rig.layer().wait(Wait::NEVER), response);
    let mut body = head_of(&app, post("/7")).await.into_body();
    producer.send(Ok("a".into())).unwrap();
    producer.send(Ok("b".into())).unwrap();
    drop(producer);
    assert_eq!((next_chunk(&mut body).await, rig.store.keys_in_use()), ("a".into(), 1));
    assert_eq!((next_chunk(&mut body).await, rig.store.keys_in_use()), ("b".into(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_does_not_wait_confirms_its_release_before_it_answers_head() {
    let rig = Rig::with_slow_releases();
    let (_producer, body) = channel_body();
    let app = serving(rig.layer().wait(Wait::NEVER), Response::new(body));
    head_of(&app, request("HEAD", "/7")).await;
    assert_eq!(rig.store.keys_in_use(), 0);
}

#[tokio::test]
async fn a_blocked_runtime_is_not_a_stalled_reader() {
    let (lease, (producer, body)) = (secs(1), channel_body());
    let reader = tokio::spawn(through(Rig::new().layer().lease(lease), body).await.collect());
    sleep(MOMENT).await;
    std::thread::sleep(lease * 2);
    sleep(MOMENT).await;
    producer.send(Ok("late".into())).unwrap();
    drop(producer);
    assert_eq!(reader.await.unwrap().unwrap().to_bytes(), "late");
}
