//! A loopback balancer with the habits of hosted ones, and what every store must do behind it.

use std::{net::Ipv4Addr, time::Duration};

use futures_util::future::{join_all, pending};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_lock::Locker;

use super::process::free_port;

/// Longer than a locker waits for an answer by default.
pub const SLOW_START: Duration = Duration::from_millis(2500);
/// Longer than any store leaves a connection quiet.
const FORGETS_AFTER: Duration = Duration::from_secs(9);

/// Holds up each new connection, and silently forgets each that is quiet for long.
pub struct Balancer {
    pub port: u16,
    _acceptor: JoinSet<()>,
}

impl Balancer {
    pub async fn start(target: u16, start_delay: Duration) -> Self {
        let port = free_port();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let mut acceptor = JoinSet::new();
        acceptor.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                links.spawn(relay(client, target, start_delay));
            }
        });
        Self { port, _acceptor: acceptor }
    }
}

async fn relay(mut client: TcpStream, target: u16, start_delay: Duration) -> std::io::Result<()> {
    sleep(start_delay).await;
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut request, mut reply) = (vec![0; 16 * 1024], vec![0; 16 * 1024]);
    loop {
        let traffic = async {
            tokio::select! {
                len = client.read(&mut request) => (len, true),
                len = server.read(&mut reply) => (len, false),
            }
        };
        match timeout(FORGETS_AFTER, traffic).await {
            Ok((Ok(len @ 1..), true)) => server.write_all(&request[..len]).await?,
            Ok((Ok(len @ 1..), false)) => client.write_all(&reply[..len]).await?,
            Ok(_) => return Ok(()),
            Err(_) => pending().await,
        }
    }
}

/// After a pause behind a [`Balancer`], no lock of a free key is refused.
pub async fn locks_at_once_after_a_pause(url: &str) {
    let locker = Locker::connect(url).await.unwrap();
    // Staggered, so that they go out in several batches and over all connections.
    let burst = async |round: u32| {
        let lock = async |key: u32| {
            sleep(Duration::from_millis(key.into())).await;
            locker.try_lock(("order", 100 * round + key)).await?.release().await
        };
        join_all((0..12).map(lock)).await
    };
    burst(0).await;
    sleep(FORGETS_AFTER + Duration::from_secs(2)).await;
    let refusals: Vec<_> = burst(1).await.into_iter().filter_map(Result::err).collect();
    assert!(refusals.is_empty(), "{refusals:?}");
}
