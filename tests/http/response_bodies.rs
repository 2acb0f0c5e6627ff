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
    assert_eq!(rig.store.keys_in_use(), 0);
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
    let (producer, body) = channel_body();
    let mut body = through(rig.layer(), body).await;
    sleep(secs(3)).await;
    producer.send(Ok("a".into())).unwrap();
    next_chunk(&mut body).await;
    sleep(LEASE - MOMENT * 2).await;
    assert_eq!(rig.held().await, 1);
    sleep(MOMENT).await;
    assert_eq!((rig.held().await, producer.is_closed()), (0, true));
    assert!(body.frame().await.unwrap().is_err());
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
async fn a_layer_that_does_not_wait_confirms_its_release_before_the_body_ends() {
    let rig = Rig::with_slow_releases();
    let (producer, body) = channel_body();
    let mut body = through(rig.layer().wait(Wait::NEVER), body).await;
    drop(producer);
    assert!(body.frame().await.is_none());
    assert_eq!(rig.store.keys_in_use(), 0);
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
