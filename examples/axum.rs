//! One lock per order, on axum.
//!
//! `cargo run --example axum`, or with `-- redis://127.0.0.1` to share the locks between instances.

use std::time::Duration;

use axum::{Router, extract::Path, routing::post};
use tokio::net::TcpListener;
use tower::BoxError;
use tower_lock::{Hold, LockLayer, Locker, key};

async fn pay(Path(id): Path<u64>, hold: Hold) -> String {
    tokio::time::sleep(Duration::from_secs(1)).await;
    format!("paid order {id} under fence {}\n", hold.fence())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let store = std::env::args().nth(1).unwrap_or("memory://".into());
    let locker = Locker::connect(&store).await?;

    let lock = LockLayer::new(&locker, "order", key::path::<u64>("id"));
    let app = Router::new().route("/orders/{id}/pay", post(pay).route_layer(lock));

    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    println!("Three payments of one order, a second apart:");
    println!("  for n in 1 2 3; do curl -X POST 127.0.0.1:3000/orders/7/pay & done; wait");
    axum::serve(listener, app)
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    locker.shutdown().await;
    Ok(())
}
