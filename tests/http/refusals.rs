//! What a client that cannot have the lock is told.

use std::time::Duration;

use axum::response::IntoResponse;
use http::StatusCode;
use tokio::time::Instant;
use tower_lock::{Cause, LockLayer, Refusal, Settings, Wait, key};
use uuid::Uuid;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_taken_key_is_a_409_after_the_wait() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let _holder = rig.other().locker.lock(("order", 7)).await.unwrap();
    let began = Instant::now();
    let answer = send(&probe.app(rig.layer(), MOMENT), post("/7")).await;
    assert_eq!((answer.brief().as_str(), probe.started()), ("409 lock_busy", 0));
    assert_eq!(answer.headers["retry-after"], "1");
    assert_eq!(answer.headers["content-type"], "application/problem+json");
    assert!((WAIT..WAIT + MOMENT).contains(&began.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn a_route_chooses_its_own_wait() {
    let ms = Duration::from_millis;
    let attempts = Wait::attempts(3, ms(100)..=ms(500));
    for (wait, took) in [(Wait::NEVER, ms(0)..=ms(0)), (attempts, ms(200)..=ms(1010))] {
        let (rig, began) = (Rig::new(), Instant::now());
        rig.store.set_busy(true);
        assert_eq!(ask(&app(rig.layer().wait(wait), show_keys), post("/7")).await, "409 lock_busy");
        assert!(took.contains(&began.elapsed()), "{wait:?} took {:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn too_many_waiters_is_a_503_at_once() {
    let rig = Rig::with(Settings::new().max_waiters_per_key(2));
    let app = app(rig.layer(), show_keys);
    let _holder = rig.locker.lock(("order", 7)).await.unwrap();
    let _waiters = (start(&app, post("/7")).await, start(&app, post("/7")).await);
    let began = Instant::now();
    assert_eq!(ask(&app, post("/7")).await, "503 lock_overloaded");
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_is_a_503_until_it_is_back() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let (app, began) = (probe.app(rig.layer(), MOMENT), Instant::now());
    rig.store.set_down(true);
    let answer = send(&app, post("/7")).await;
    assert_eq!((answer.brief().as_str(), probe.started()), ("503 lock_unavailable", 0));
    assert!(began.elapsed() < WAIT + MOMENT);
    assert!(!answer.body.contains("memory"), "the store's own words are not for clients");
    rig.store.set_down(false);
    assert_eq!(ask(&app, post("/7")).await, "done");
}

#[tokio::test(start_paused = true)]
async fn a_grpc_request_gets_a_grpc_status() {
    let rig = Rig::new();
    rig.store.set_busy(true);
    let answer = send(&app(rig.layer(), show_keys), post_body("application/grpc+proto", "")).await;
    assert_eq!((answer.status, answer.body.as_str()), (StatusCode::OK, ""));
    assert_eq!(answer.headers["content-type"], "application/grpc");
    assert_eq!(answer.headers["grpc-status"], "10");
}

#[tokio::test]
async fn what_a_client_sent_stays_text() {
    let sent = "\"}<script>\r\nset-cookie: 100%é";
    let echo = key::from_fn(move |_| Err(Refusal::new(Cause::KeyInvalid, sent)));
    let app = app(LockLayer::new(&Rig::new().locker, "order", echo), show_keys);

    let answer = send(&app, post("/7")).await;
    assert_eq!(answer.problem("detail"), sent);
    assert_eq!(answer.headers["x-content-type-options"], "nosniff");

    let answer = send(&app, post_body("application/grpc", "")).await;
    let status = tonic::Status::from_header_map(&answer.headers).unwrap();
    assert_eq!(status.message(), format!("key_invalid: {sent}"));
}

#[tokio::test]
async fn a_refusal_names_the_field_and_does_not_echo_a_whole_body() {
    let rig = Rig::new();
    for id in [key::json::<u64>("order"), key::json::<Uuid>("order")] {
        let app = app(LockLayer::new(&rig.locker, "order", id), show_keys);
        let answer = send(&app, json(format!(r#"{{"order": "{}"}}"#, "é".repeat(50_000)))).await;
        assert!(answer.problem("detail").starts_with("the JSON field `order` is not valid: "));
        assert!(answer.body.len() < 1024);
    }
}

#[tokio::test(start_paused = true)]
async fn one_hook_writes_every_refusal() {
    let rig = Rig::new();
    let layer = rig
        .layer()
        .on_refusal(|refusal| (StatusCode::IM_A_TEAPOT, refusal.cause().code()).into_response());
    let app = Probe::default().app(layer, LEASE * 99);
    let _holder = rig.locker.lock(("order", 8)).await.unwrap();
    for (uri, code) in [("/x", "key_invalid"), ("/8", "lock_busy"), ("/7", "lock_lost")] {
        let answer = send(&app, post(uri)).await;
        assert_eq!((answer.status.as_u16(), answer.body.as_str()), (418, code));
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_web_request_gets_a_grpc_status_in_its_own_content_type() {
    let rig = Rig::new();
    rig.store.set_busy(true);
    let rows = [
        ("application/grpc-web+proto", "application/grpc-web"),
        ("Application/GRPC-Web-Text", "application/grpc-web-text"),
    ];
    for (sent, answered) in rows {
        let answer = send(&app(rig.layer(), show_keys), post_body(sent, "message")).await;
        assert_eq!(answer.status, 200);
        assert_eq!(answer.headers["content-type"], answered);
        assert_eq!(answer.headers["grpc-status"], "10");
    }
}

#[tokio::test(start_paused = true)]
async fn one_layer_writes_the_refusals_of_a_whole_application() {
    use axum::routing::post as on_post;

    let rig = Rig::new();
    rig.store.set_busy(true);
    let own_format = rig.layer().on_refusal(|refusal| refusal.to_response());
    let app = axum::Router::new()
        .route("/1", on_post(show_keys).route_layer(rig.layer()))
        .route("/2", on_post(async |_: tower_lock::Hold| "ran"))
        .route("/3", on_post(async || Refusal::from(tower_lock::Error::Lost)))
        .route("/4", on_post(async || (StatusCode::CONFLICT, "the handler's")))
        .route("/7", on_post(show_keys).route_layer(rig.layer()))
        .route("/8", on_post(show_keys).route_layer(own_format))
        .layer(tower_lock::RefusalLayer::new(|refusal| {
            (refusal.status(), refusal.cause().code()).into_response()
        }));

    let busy = send(&app, post("/1")).await;
    assert_eq!((busy.status.as_u16(), busy.body.as_str()), (409, "lock_busy"));
    assert_eq!(busy.headers["retry-after"], "1");
    assert_eq!(busy.headers["content-length"], "9");
    assert_eq!(busy.headers["content-type"], "text/plain; charset=utf-8");
    for (uri, body) in [("/2", "lock_misconfigured"), ("/3", "lock_lost"), ("/4", "the handler's")]
    {
        assert_eq!(send(&app, post(uri)).await.body, body);
    }
    assert_eq!(ask(&app, post("/8")).await, "409 lock_busy");
    let grpc = send(&app, post_body("application/grpc", "")).await;
    assert_eq!((grpc.status.as_u16(), grpc.body.as_str()), (200, ""));
}
