//! One lock per order, on plain hyper: `cargo run --example hyper`.

use std::time::Duration;

use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder};
use tower_lock::{Body, Hold, LockLayer, Locker, key};

async fn pay(request: Request<Body>) -> Result<Response<String>, BoxError> {
    let hold = request.extensions().get::<Hold>().ok_or("the request is not locked")?.clone();
    tokio::time::sleep(Duration::from_secs(1)).await;
    Ok(Response::new(format!("paid {} under fence {}\n", hold.key(), hold.fence())))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let service = ServiceBuilder::new()
        // Lets the layer receive the body before it locks, and hand it on afterwards.
        .map_request(|request: Request<Incoming>| request.map(Body::new))
        .layer(LockLayer::new(&Locker::memory(), "order", key::path_segment::<u64>(1)))
        .service_fn(pay);

    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    println!("Three payments of one order, a second apart:");
    println!("  for n in 1 2 3; do curl -X POST 127.0.0.1:3000/orders/7/pay & done; wait");
    loop {
        let io = TokioIo::new(listener.accept().await?.0);
        let service = TowerToHyperService::new(service.clone());
        tokio::spawn(http1::Builder::new().serve_connection(io, service));
    }
}
