//! The body arrives before the lock is taken, and reaches the handler unchanged.

use std::{convert::Infallible, io};

use axum::{
    body::{Body, Bytes},
    extract::Request,
};
use http::{HeaderMap, Response, Version};
use http_body::Body as _;
use http_body_util::{BodyExt, Full, Limited};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_lock::{LockLayer, key};

use crate::rig::*;

async fn echo(body: String) -> String {
    body
}

fn by_body(rig: &Rig) -> LockLayer {
    LockLayer::new(&rig.locker, "order", key::json::<u64>("id"))
}

#[tokio::test(start_paused = true)]
async fn a_trickled_body_holds_no_key_and_arrives_unchanged() {
    let rig = Rig::new();
    for layer in [rig.layer(), by_body(&rig)] {
        let (client, body) = channel_body();
        let call = start(&app(layer, echo), json(body)).await;
        for chunk in ["{\"i", "", "d\": ", "7}"] {
            client.send(Ok(chunk.into())).unwrap();
            assert_eq!(rig.held().await, 0);
        }
        drop(client);
        assert_eq!(call.await.unwrap(), r#"{"id": 7}"#);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_body_is_a_408() {
    let (rig, probe, began) = (Rig::new(), Probe::default(), Instant::now());
    let (_client, body) = channel_body();
    assert_eq!(ask(&probe.app(rig.layer(), MOMENT), json(body)).await, "408 body_timeout");
    assert_eq!((began.elapsed(), probe.started()), (secs(20), 0));
}

#[tokio::test(start_paused = true)]
async fn a_cut_body_takes_no_lock() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let (client, body) = channel_body();
    client.send(Ok(r#"{"id": 7}"#.into())).unwrap();
    client.send(Err(io::ErrorKind::ConnectionReset.into())).unwrap();
    assert_eq!(ask(&probe.app(by_body(&rig), MOMENT), json(body)).await, "400 body_unreadable");
    assert_eq!(probe.started(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_bad_id_in_the_head_is_refused_without_waiting_for_the_body() {
    let (_client, body) = channel_body();
    let request = post("/seven").map(|_| body);
    assert_eq!(ask(&app(Rig::new().layer(), echo), request).await, "400 key_invalid");
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_the_rest_streams_under_the_lock() {
    let rig = Rig::new();
    let (client, body) = channel_body();
    let call = start(&app(rig.layer().body_limit(4), echo), json(body)).await;
    for (chunk, held) in [("1234", 0), ("5", 1), ("678", 1)] {
        client.send(Ok(chunk.into())).unwrap();
        assert_eq!(rig.held().await, held);
    }
    drop(client);
    assert_eq!(call.await.unwrap(), "12345678");
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_zero_reads_nothing_ahead() {
    let (_client, body) = channel_body();
    assert_eq!(ask(&app(Rig::new().layer().body_limit(0), show_keys), json(body)).await, "order:7");
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_an_id_in_the_body_is_a_413() {
    let app = app(by_body(&Rig::new()).body_limit(8), echo);
    assert_eq!(ask(&app, json(r#"{"id":7}"#)).await, r#"{"id":7}"#);
    assert_eq!(ask(&app, json(r#"{"id":77}"#)).await, "413 body_too_large");
    let (client, endless) = channel_body();
    client.send(Ok(r#"{"id":7} "#.into())).unwrap();
    assert_eq!(ask(&app, json(endless)).await, "413 body_too_large");
}

#[tokio::test(start_paused = true)]
async fn an_outer_length_limit_is_still_a_413() {
    let rig = Rig::new();
    for layer in [rig.layer(), rig.layer().body_limit(1)] {
        let (client, body) = channel_body();
        client.send(Ok("12".into())).unwrap();
        client.send(Ok("345".into())).unwrap();
        let request = json(Body::new(Limited::new(body, 4)));
        assert_eq!(send(&app(layer, echo), request).await.status, 413);
    }
}

#[tokio::test(start_paused = true)]
async fn buffered_bytes_are_capped_and_given_back() {
    let rig = Rig::new();
    let app = app(rig.layer().body_limit(8).max_buffered(10), echo);
    let (client, body) = channel_body();
    client.send(Ok("123456".into())).unwrap();
    let slow = start(&app, json(body)).await;
    assert_eq!(ask(&app, json("12345")).await, "503 lock_overloaded");
    assert_eq!(ask(&app, json("1234")).await, "1234");
    slow.abort();
    sleep(MOMENT).await;
    for _ in 0..3 {
        assert_eq!(ask(&app, json("12345678")).await, "12345678");
    }
}

#[tokio::test(start_paused = true)]
async fn nested_layers_share_one_copy_of_the_body() {
    let rig = Rig::new();
    let sent = Bytes::from(r#"{"id": 7}"#.to_owned());
    let address = async |body: Bytes| format!("{:p}", body.as_ptr());
    let app = app(by_body(&rig), address).route_layer(by_body(&rig));
    assert_eq!(ask(&app, json(sent.clone())).await, format!("{:p}", sent.as_ptr()));
}

#[tokio::test(start_paused = true)]
async fn the_size_hint_and_trailers_reach_the_handler() {
    let app = app(Rig::new().layer(), async |request: Request| {
        let size = request.body().size_hint().exact();
        let body = request.into_body().collect().await.unwrap();
        format!("{size:?} {:?}", body.trailers().unwrap()["x-sum"])
    });
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 6.into())]);
    let body = Full::from("123").with_trailers(async { Some(Ok(trailers)) });
    assert_eq!(ask(&app, json(Body::new(body))).await, r#"Some(3) "6""#);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_body_is_not_read_ahead() {
    let app = app(Rig::new().layer(), async || "ran");
    for (version, body) in [(Version::HTTP_2, "ran"), (Version::HTTP_11, "")] {
        let (_client, stream) = channel_body();
        let mut request = post_body("application/grpc", stream);
        *request.version_mut() = version;
        assert_eq!(ask(&app, request).await, body);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_rebuilt_is_a_wiring_mistake_only_if_the_id_is_in_it() {
    let rig = Rig::new();
    let echo = service_fn(async |request: Request<Full<Bytes>>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let request = || json("").map(|_| Full::from(r#"{"id": 7}"#));
    let by_path = rig.layer();
    for _ in 0..3 {
        assert_eq!(by_path.layer(echo).oneshot(request()).await.unwrap().status(), 200);
    }
    assert_eq!(crate::log::count("cannot be read ahead"), 1);

    let refused = by_body(&rig).layer(echo).oneshot(request()).await.unwrap();
    assert_eq!(refused.status(), 500);
    let detail = refused.extensions().get::<tower_lock::Refusal>().unwrap().detail();
    assert!(detail.contains("tower_lock::Body::new"), "{detail}");
}
