//! The connections to one server, which are opened and given up together.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};

use bb8_redis::{
    RedisConnectionManager,
    bb8::{ManageConnection, Pool, RunError},
};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, Pipeline, RedisError, RedisResult, Value,
    aio::MultiplexedConnection,
};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::store::Capabilities;

pub(super) const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(4);
const SPARE_IDLE_LIMIT: Duration = Duration::from_secs(30);

/// The caller decides how long a reply may take.
const NO_RESPONSE_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);

/// Opens connections to one server: bb8-redis's manager without its half-second limit on replies.
#[derive(Clone)]
pub(super) enum Dialer {
    Client(Box<Client>),
    Pool(Pool<RedisConnectionManager>),
}

impl Dialer {
    pub(super) fn address(&self) -> Option<&ConnectionAddr> {
        self.client().map(|client| client.get_connection_info().addr())
    }

    pub(super) fn client(&self) -> Option<&Client> {
        match self {
            Dialer::Client(client) => Some(client),
            Dialer::Pool(_) => None,
        }
    }
}

impl ManageConnection for Dialer {
    type Connection = MultiplexedConnection;
    type Error = RedisError;

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        match self {
            Dialer::Client(client) => {
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(Some(CONNECT_TIME_LIMIT))
                    .set_response_timeout(None);
                client.get_multiplexed_async_connection_with_config(&config).await
            }
            // Unlike `get`, this sends no PING, cannot return a dead connection, and gives the
            // real error.
            Dialer::Pool(pool) => {
                let mut connection = pool.dedicated_connection().await?;
                connection.set_response_timeout(NO_RESPONSE_LIMIT);
                Ok(connection)
            }
        }
    }

    async fn is_valid(&self, _: &mut MultiplexedConnection) -> RedisResult<()> {
        Ok(())
    }

    /// A failure ends the whole [`Session`], and its pool with it.
    fn has_broken(&self, _: &mut MultiplexedConnection) -> bool {
        false
    }
}

/// One main connection, on which commands are pipelined in order, and spare ones for the times
/// when a `WAIT` blocks it.
pub(super) struct Session {
    pub(super) dialer: Dialer,
    main: MultiplexedConnection,
    /// Its one permit is out while a `WAIT` is on the main connection.
    unblocked: Semaphore,
    spares: OnceLock<Pool<Dialer>>,
    pub(super) most_replicas: AtomicUsize,
    /// Whether the latest `WAIT` since the last review failed.
    pub(super) unacknowledged: AtomicBool,
    pub(super) ended: CancellationToken,
}

impl Session {
    pub(super) async fn open(dialer: Dialer) -> RedisResult<Self> {
        Ok(Self {
            main: dialer.connect().await?,
            dialer,
            unblocked: Semaphore::new(1),
            spares: OnceLock::new(),
            most_replicas: AtomicUsize::new(0),
            unacknowledged: AtomicBool::new(false),
            ended: CancellationToken::new(),
        })
    }

    /// Sends one command on the main connection.
    pub(super) async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        self.or_end(self.main.clone().send_packed_command(command)).await
    }

    /// Sends a pipeline on a connection that no `WAIT` blocks. `blocks` says that it ends in one.
    pub(super) async fn send_all(&self, pipe: &Pipeline, blocks: bool) -> RedisResult<Vec<Value>> {
        self.or_end(async {
            if let Ok(permit) = self.unblocked.try_acquire() {
                let _kept = blocks.then_some(permit);
                return self.main.clone().send_packed_commands(pipe, 0, pipe.len()).await;
            }
            let mut spare = self.spares().get().await.map_err(|error| match error {
                RunError::User(error) => error,
                RunError::TimedOut => std::io::Error::other("no further connection opens").into(),
            })?;
            spare.send_packed_commands(pipe, 0, pipe.len()).await
        })
        .await
    }

    /// Ends the session if the exchange fails, or is dropped because the server stays silent.
    async fn or_end<T>(&self, exchange: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
        let guard = self.ended.drop_guard_ref();
        let reply = exchange.await?;
        guard.disarm();
        Ok(reply)
    }

    fn spares(&self) -> &Pool<Dialer> {
        self.spares.get_or_init(|| {
            Pool::builder()
                .max_size(Capabilities::default().max_in_flight as u32)
                .test_on_check_out(false)
                .connection_timeout(CONNECT_TIME_LIMIT)
                .idle_timeout(SPARE_IDLE_LIMIT)
                .queue_strategy(bb8_redis::bb8::QueueStrategy::Lifo)
                .build_unchecked(self.dialer.clone())
        })
    }
}
