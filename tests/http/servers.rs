//! One layer type on every kind of server, over real connections.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use axum::{
    Router,
    extract::Request,
    middleware::{Next, from_fn},
    response::Response,
};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::sleep,
};
use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_lock::{Hold, LockLayer, Wait, key};

use crate::rig::*;

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

async fn connect_http2(address: SocketAddr) -> http2::SendRequest<axum::body::Body> {
    let io = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
    tokio::spawn(connection);
    sender
}

#[tokio::test]
async fn the_layer_wraps_a_service_fn() {
    let service = Rig::new().layer().layer(service_fn(async |request: Request<String>| {
        let key = request.extensions().get::<Hold>().unwrap().key().to_string();
        Ok::<_, Infallible>(Response::new(key))
    }));
    let response = service.oneshot(post("/7").map(|_| String::new())).await.unwrap();
    assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), "order:7");
}

#[tokio::test]
async fn the_layer_sits_between_two_from_fn_layers() {
    let pass = || from_fn(async |request: Request, next: Next| next.run(request).await);
    let lock = LockLayer::new(&Rig::new().locker, "order", key::json::<u64>("id"));
    let stack = ServiceBuilder::new().layer(pass()).layer(lock).layer(pass());
    let app = Router::new().route("/7", axum::routing::post(show_keys)).route_layer(stack);
    assert_eq!(ask(&app, json(r#"{"id": 8}"#)).await, "order:8");
}

#[tokio::test]
async fn plain_hyper_reads_an_id_from_the_body_after_one_map_request() {
    let service = ServiceBuilder::new()
        .map_request(|request: Request<Incoming>| request.map(tower_lock::Body::new))
        .layer(LockLayer::new(&Rig::new().locker, "order", key::json::<u64>("id")))
        .service_fn(async |request: Request<tower_lock::Body>| {
            let key = request.extensions().get::<Hold>().unwrap().key().to_string();
            Response::builder().header("x-key", key).body(request.into_body())
        });
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        let io = TokioIo::new(listener.accept().await.unwrap().0);
        let server = auto::Builder::new(TokioExecutor::new());
        server.serve_connection(io, TowerToHyperService::new(service)).await
    });
    let request = json(r#"{"id": 8}"#);
    let response = connect_http2(address).await.send_request(request).await.unwrap();
    assert_eq!(response.headers()["x-key"], "order:8");
    assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), r#"{"id": 8}"#);
}

#[tokio::test]
async fn tonic_serves_unary_and_streaming_calls_and_understands_refusals() {
    let rig = Rig::new();
    let lock = LockLayer::new(&rig.locker, "order", key::header::<u64>("order"));
    let lock = lock.wait(Wait::NEVER).cancel_on_drop();
    let (_reporter, health) = tonic_health::server::health_reporter();
    let (listener, address) = listen().await;
    let server = Server::builder().layer(lock).add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    let order = || {
        let mut request = tonic::Request::new(HealthCheckRequest::default());
        request.metadata_mut().insert("order", 7.into());
        request
    };

    client.check(order()).await.unwrap();
    assert_eq!(rig.store.keys_in_use(), 0);
    let keyless = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(keyless.code(), tonic::Code::InvalidArgument);

    let mut stream = client.watch(order()).await.unwrap().into_inner();
    assert!(stream.message().await.unwrap().is_some());
    assert_eq!(client.check(order()).await.unwrap_err().code(), tonic::Code::Aborted);
    drop(stream);
    eventually("the stream releases", || rig.store.keys_in_use() == 0).await;

    let mut stream = client.watch(order()).await.unwrap().into_inner();
    assert!(stream.message().await.unwrap().is_some());
    rig.store.lose_leases();
    assert!(stream.message().await.is_err());
}

/// Serves a handler that stays inside until the gate opens, and counts dropped requests.
async fn serve_gated(rig: &Rig, handler: &Probe) -> (SocketAddr, Arc<Semaphore>, Probe) {
    let (gate, requests) = (Arc::new(Semaphore::new(0)), Probe::default());
    let (handler, waits, outer) = (handler.clone(), gate.clone(), requests.clone());
    let app = app(rig.layer().lease(secs(60)), move || handler.work(waits.acquire_owned()));
    let count = from_fn(move |request, next: Next| outer.clone().work(next.run(request)));
    (serve(app.layer(count)).await, gate, requests)
}

async fn assert_finishes_after_disconnect(
    rig: &Rig,
    handler: &Probe,
    gate: &Semaphore,
    requests: &Probe,
) {
    eventually("the server drops the request", || requests.inside() == 0).await;
    assert_eq!((rig.held().await, handler.inside()), (1, 1));
    gate.add_permits(1);
    eventually("the key is released", || rig.store.keys_in_use() == 0).await;
    assert_eq!(handler.finished(), 1);
}

#[tokio::test]
async fn a_handler_outlives_an_http1_disconnect() {
    let (rig, handler) = (Rig::new(), Probe::default());
    let (address, gate, requests) = serve_gated(&rig, &handler).await;
    let mut client = TcpStream::connect(address).await.unwrap();
    client.write_all(b"POST /7 HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}").await.unwrap();
    eventually("the handler starts", || handler.started() == 1).await;
    drop(client);
    assert_finishes_after_disconnect(&rig, &handler, &gate, &requests).await;
}

#[tokio::test]
async fn a_handler_outlives_an_http2_reset() {
    let (rig, handler) = (Rig::new(), Probe::default());
    let (address, gate, requests) = serve_gated(&rig, &handler).await;
    let mut client = connect_http2(address).await;
    let call = client.send_request(post("/7"));
    eventually("the handler starts", || handler.started() == 1).await;
    drop(call);
    assert_finishes_after_disconnect(&rig, &handler, &gate, &requests).await;
}

#[tokio::test]
async fn two_requests_on_one_connection_with_one_request_id_take_turns() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let app = probe.app(rig.layer().wait(secs(60)), MOMENT * 10);
    let mut client = connect_http2(serve(app).await).await;
    let mut call = || client.send_request(with_header(post("/7"), "x-request-id", "same"));
    let (first, second) = tokio::try_join!(call(), call()).unwrap();
    assert_eq!([first.status(), second.status()], [StatusCode::OK; 2]);
    assert_eq!(probe.most_inside(), 1);
}

#[tokio::test]
async fn an_upgrade_goes_through_and_releases_at_the_head() {
    let rig = Rig::new();
    let app = app(rig.layer(), async |request: Request| {
        tokio::spawn(async move {
            let mut io = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            io.write_all(b"upgraded").await.unwrap();
        });
        (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "chat")])
    });
    let mut client = TcpStream::connect(serve(app).await).await.unwrap();
    let request = b"GET /7 HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: chat\r\n\r\n";
    client.write_all(request).await.unwrap();
    let mut received = String::new();
    client.read_to_string(&mut received).await.unwrap();
    assert!(received.starts_with("HTTP/1.1 101") && received.ends_with("upgraded"), "{received}");
    assert_eq!(rig.held().await, 0);
}

#[tokio::test]
async fn a_server_that_waits_for_a_quiet_producer_is_not_taken_for_stalled() {
    let lease = secs(2);
    let quiet = async move || {
        axum::body::Body::from_stream(futures_util::stream::once(async move {
            sleep(lease * 3 / 2).await;
            Ok::<_, Infallible>("late")
        }))
    };
    let address = serve(app(Rig::new().layer().lease(lease), quiet)).await;
    let over_http1 = async {
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(b"GET /1 HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n").await.unwrap();
        let mut received = String::new();
        client.read_to_string(&mut received).await.unwrap();
        assert!(received.ends_with("late\r\n0\r\n\r\n"), "{received}");
    };
    let over_http2 = async {
        let response = connect_http2(address).await.send_request(post("/2")).await.unwrap();
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), "late");
    };
    tokio::join!(over_http1, over_http2);
}
