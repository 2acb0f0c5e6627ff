//! Starts one instance of the shop, and stops it gracefully.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use axum::{Router, routing::get, serve::ListenerExt};
use humantime::parse_duration;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;
use tower::BoxError;
use tower_lock::{Locker, Refusal, Settings};

use crate::shop::{self, Locking, Shop};
use crate::{books::Books, page, sandbox::Sandbox};

/// In seconds, from a round trip on loopback to the longest hold.
const BUCKETS: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0, 300.0,
];

/// How long open connections get, once the locker has shut down.
const CONNECTION_GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The address to serve on.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:3000")]
    listen: String,
    /// Where the locks live: memory://, redis://, rediss://, redis+sentinel://, redis+cluster://,
    /// redlock://, postgres://, mysql://, zookeeper://, or etcd:// (built with --features etcd).
    #[arg(long, value_name = "URL", default_value = "memory://")]
    store: String,
    /// The SQLite file that instances share [default: a temporary one]
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
    /// How long a lock outlives an instance that has died.
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    lease: Duration,
    /// How long a request waits for its lock.
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    wait: Duration,
    /// A pause between reading the stock and writing it, standing for a payment call.
    #[arg(long, default_value = "0ms", value_parser = parse_duration)]
    work: Duration,
    /// Leave the locks out, to see the shop oversell.
    #[arg(long)]
    no_lock: bool,
    /// Serve all the buyers who wait for a product in one hold. Nothing waits under --no-lock.
    #[arg(long)]
    batch: bool,
}

pub async fn serve(args: ServerArgs) -> Result<(), BoxError> {
    let metrics = metrics()?; // Before the locker, which looks for the recorder.
    let settings = Settings::new().lease(args.lease).wait(args.wait);
    let locker = settings.clone().connect(&args.store).await?;
    let books = Books::open(args.db).await.map_err(|e| format!("cannot open --db: {e}"))?;
    let stop_signal = stop_signal()?;
    let listener = listen(&args.listen).await;
    let listener = listener.map_err(|e| format!("cannot listen on {}: {e}", args.listen))?;
    let address = listener.local_addr()?;

    let shop = Arc::new(Shop {
        books: Arc::new(books),
        name: address.to_string(),
        work: args.work,
        locking: match (args.no_lock, args.batch) {
            (true, _) => Locking::Unlocked,
            (false, false) => Locking::Locked,
            (false, true) => Locking::Batched,
        },
    });
    let app = shop::routes(shop.clone(), &locker)
        .merge(page::routes(shop, Sandbox::new(args.store, settings)))
        .merge(health(locker.clone()))
        .merge(metrics);

    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    let server = axum::serve(listener, app).with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());
    print_what_to_try(address);

    stop_signal.await;
    tracing::info!("stopping: purchases under way will finish");
    drop(stop_accepting);
    locker.shutdown().await;
    if tokio::time::timeout(CONNECTION_GRACE, server).await.is_err() {
        tracing::warn!("closing connections that are still open");
    }
    Ok(())
}

async fn listen(address: &str) -> io::Result<TcpListener> {
    let address = tokio::net::lookup_host(address).await?.next();
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(4096) // A sale opens with more connections than the default backlog holds.
}

fn metrics() -> Result<Router, BoxError> {
    let recorder = PrometheusBuilder::new().set_buckets(BUCKETS)?.install_recorder()?;
    let upkeep = recorder.clone();
    tokio::spawn(async move {
        // Histogram samples pile up until this, or a scrape, folds them into buckets.
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(Router::new().route("/metrics", get(async move || recorder.render())))
}

fn health(locker: Locker) -> Router {
    let check = async move || locker.health().await.map(|()| "ok\n").map_err(Refusal::from);
    Router::new().route("/health", get(check))
}

/// Starts listening for SIGTERM and Ctrl-C, and returns a future for the first of them.
#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

fn print_what_to_try(address: SocketAddr) {
    let url = format!("http://{address}");
    let json = "-H 'content-type: application/json' -d";
    println!(
        r#"The shop is open at {url}

Open that page to watch one rush with no lock, locked and batched. Or, from another terminal:

  curl -X PUT {url}/products/7 {json} '{{"stock": 3}}'
  curl {url}/products/7/buy {json} '{{"buyer": "Ada"}}'
  curl {url}/products/7
  curl {url}/metrics
  cargo run --example shop -- rush {url}

Start it with --no-lock and the same rush oversells. With --work 5ms it is slow, until you add
--batch. For several instances, give each its own --listen, and all the same --db and --store
(such as redis://127.0.0.1)."#
    );
}
