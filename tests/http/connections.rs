//! What one request does to the others on its connection.

use axum::{
    Router,
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
};
use futures_util::future::join_all;
use http::Version;
use http_body_util::BodyExt;
use hyper::client::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    time::{Instant, sleep},
};
use tower_lock::{LockLayer, Wait};

use crate::rig::*;

const PIPE: usize = 64 << 10;

fn connect(app: Router) -> DuplexStream {
    let (client, server) = duplex(PIPE);
    tokio::spawn(async move {
        let builder = auto::Builder::new(TokioExecutor::new());
        builder.serve_connection(TokioIo::new(server), TowerToHyperService::new(app)).await
    });
    client
}

/// Sends four bodies of 4 MiB for one key at once, and gives the statuses.
async fn upload_four(layer: LockLayer) -> Vec<u16> {
    let upload = Bytes::from_iter((0..4u32 << 20).map(|n| (n % 251) as u8));
    let expected = upload.clone();
    let app = app(layer, async move |body: Bytes| {
        sleep(MOMENT).await;
        assert!(body == expected);
    });
    let io = TokioIo::new(connect(app.layer(DefaultBodyLimit::disable())));
    let (mut client, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
    tokio::spawn(connection);
    let calls =
        [(); 4].map(|()| client.send_request(post("/7").map(|_| Body::from(upload.clone()))));
    join_all(calls).await.into_iter().map(|answer| answer.unwrap().status().as_u16()).collect()
}

#[tokio::test(start_paused = true)]
async fn large_uploads_for_one_key_on_one_connection_are_all_served() {
    for layer in [|layer| layer, |layer: LockLayer| layer.body_limit(0)] {
        let began = Instant::now();
        assert_eq!(upload_four(layer(Rig::new().layer())).await, [200; 4]);
        assert!(began.elapsed() < MOMENT * 5);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_uploads_that_overflow_the_buffer_are_refused_and_stall_nobody() {
    let began = Instant::now();
    let mut statuses = upload_four(Rig::new().layer().body_limit(0).max_buffered(1 << 20)).await;
    statuses.sort_unstable();
    assert_eq!((statuses[0], statuses[3]), (200, 503));
    assert!(began.elapsed() < MOMENT * 5);
}

#[tokio::test(start_paused = true)]
async fn a_streaming_call_gets_what_it_sent_while_it_waited_and_then_the_rest() {
    let rig = Rig::new();
    let holder = rig.locker.lock(("order", 7)).await.unwrap();
    let (client, stream) = channel_body();
    let mut call = post_body("application/grpc", stream);
    *call.version_mut() = Version::HTTP_2;
    let echo = app(rig.layer(), async |body: Body| body);
    let call = tokio::spawn(async move { head_of(&echo, call).await });
    client.send(Ok("early".into())).unwrap();
    sleep(MOMENT).await;
    drop(holder);
    let mut echoed = call.await.unwrap().into_body();
    assert_eq!(echoed.frame().await.unwrap().unwrap().into_data().unwrap(), "early");
    client.send(Ok("late".into())).unwrap();
    assert_eq!(echoed.frame().await.unwrap().unwrap().into_data().unwrap(), "late");
}

#[cfg(feature = "tonic")]
#[tokio::test(start_paused = true)]
async fn grpc_calls_for_one_key_on_one_connection_are_all_served() {
    use futures_util::{StreamExt, stream};
    use tonic::transport::{Endpoint, Server};
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    use tower_lock::key;

    let name = "x".repeat(64 << 10);
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(&name, tonic_health::ServingStatus::Serving).await;
    let lock = LockLayer::new(&Rig::new().locker, "order", key::header::<u64>("order"));
    let slow = tower::util::MapFutureLayer::new(async |call| {
        sleep(MOMENT).await;
        Box::pin(call).await
    });
    let (near, far) = duplex(PIPE);
    let incoming = stream::iter([std::io::Result::Ok(far)]).chain(stream::pending());
    let server = Server::builder().layer(lock).layer(slow).add_service(health);
    tokio::spawn(server.serve_with_incoming(incoming));
    let mut near = Some(TokioIo::new(near));
    let pipe = tower::service_fn(move |_| std::future::ready(near.take().ok_or("one connection")));
    let channel = Endpoint::from_static("http://pipe").connect_with_connector(pipe).await.unwrap();

    let began = Instant::now();
    let call = async |order: u64| {
        let mut request = tonic::Request::new(HealthCheckRequest { service: name.clone() });
        request.metadata_mut().insert("order", order.into());
        HealthClient::new(channel.clone()).check(request).await.unwrap();
        began.elapsed()
    };
    let took = join_all((0..100).map(|_| 7).chain([8]).map(call)).await;
    assert!(took[100] < MOMENT * 3, "the call for another key took {:?}", took[100]);
    assert!(began.elapsed() < MOMENT * 120);
}

async fn receive(client: &mut DuplexStream) -> String {
    let mut received = vec![0; PIPE];
    let len = client.read(&mut received).await.unwrap();
    String::from_utf8_lossy(&received[..len]).into()
}

/// Sends a head and, a moment later, its body. The connection must then serve another request.
async fn assert_kept_alive_after(app: Router, path: &str, status: &str) {
    let mut client = connect(app);
    let head = format!("POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: 4\r\n\r\n");
    client.write_all(format!("{head}12").as_bytes()).await.unwrap();
    sleep(MOMENT).await;
    client.write_all(b"34").await.unwrap();
    let answer = receive(&mut client).await;
    assert!(answer.contains(status) && !answer.contains("connection: close"), "{answer}");
    client.write_all(b"GET /8 HTTP/1.1\r\nhost: x\r\n\r\n").await.unwrap();
    assert!(receive(&mut client).await.ends_with("order:8"));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_before_a_small_body_keeps_the_connection() {
    let rig = Rig::new();
    assert_kept_alive_after(app(rig.layer(), show_keys), "/seven", "400 Bad Request").await;
    let _holder = rig.locker.lock(("order", 7)).await.unwrap();
    let unread = rig.layer().wait(Wait::NEVER).body_limit(1);
    assert_kept_alive_after(app(unread, show_keys), "/7", "409 Conflict").await;
}

#[tokio::test(start_paused = true)]
async fn an_early_answer_of_the_users_keeps_the_connection() {
    use axum::{extract::Request, middleware::Next, response::IntoResponse};

    let sold_out = axum::middleware::from_fn(async |request: Request, next: Next| {
        if request.uri() != "/7" {
            return next.run(request).await;
        }
        tower_lock::answer_early(request, http::StatusCode::GONE.into_response()).await
    });
    let app = app(Rig::new().layer(), show_keys).layer(sold_out);
    assert_kept_alive_after(app, "/7", "410 Gone").await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_leaves_the_body_unread_says_that_the_connection_closes() {
    let rows = [
        ("/seven", "content-length: 900000000", secs(0)),
        ("/seven", "content-length: 4\r\nexpect: 100-Continue", secs(0)),
        ("/seven", "content-length: 4", secs(1)),
        ("/seven", "transfer-encoding: chunked", secs(1)),
        ("/7", "content-length: 4", secs(20)),
    ];
    for (path, headers, after) in rows {
        let (mut client, began) = (connect(app(Rig::new().layer(), show_keys)), Instant::now());
        let head = format!("POST {path} HTTP/1.1\r\nhost: x\r\n{headers}\r\n\r\n");
        client.write_all(head.as_bytes()).await.unwrap();
        let answer = receive(&mut client).await;
        assert!(answer.starts_with("HTTP/1.1 40"), "{answer}");
        assert!(answer.contains("connection: close"), "{answer}");
        assert_eq!(began.elapsed(), after, "{headers}");
    }
}
