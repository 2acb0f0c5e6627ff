//! Opens connections. The redis crate speaks the protocol, over a stream that is made here, since
//! its own TLS knows neither a pinned certificate nor a provider other than the process's.

use std::{fmt, io, path::PathBuf, time::Duration};

use bb8_redis::{RedisConnectionManager, bb8::Pool};
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, RedisError,
    aio::{MultiplexedConnection, PubSub},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use super::{channel::Channel, error, tls::Tls};
use crate::store::{Credentials, StoreError, plumbing::Server};

/// The caller decides how long a reply may take.
const NO_RESPONSE_LIMIT: Duration = Duration::from_hours(24);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(Server),
    Unix(PathBuf),
}

impl Address {
    /// An address as Redis reports it, with no brackets around an IPv6 host.
    pub fn reported(host: &str, port: u16) -> Self {
        let is_bare = host.contains(':') && !host.starts_with('[');
        Self::Tcp(Server { host: if is_bare { format!("[{host}]") } else { host.into() }, port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(server) => server.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// How to connect and log in, at any address.
#[derive(Clone)]
pub struct Dialer {
    pub settings: RedisConnectionInfo,
    pub credentials: Option<Credentials>,
    pub tls: Option<Tls>,
}

impl Dialer {
    pub fn at(&self, address: Address) -> Endpoint {
        Endpoint::Dialed(self.clone(), address)
    }

    async fn login(&self) -> Result<RedisConnectionInfo, StoreError> {
        let settings = self.settings.clone();
        let Some(credentials) = &self.credentials else { return Ok(settings) };
        let login = credentials.login().await?;
        let settings = settings.set_password(login.password);
        Ok(match login.user {
            Some(user) => settings.set_username(user),
            None => settings,
        })
    }

    async fn stream(&self, address: &Address) -> Result<Box<dyn Stream>, StoreError> {
        let failed = |cause: io::Error| unreachable_at(address, cause.into());
        match address {
            Address::Tcp(server) => {
                let stream = TcpStream::connect(server.to_string()).await.map_err(failed)?;
                stream.set_nodelay(true).map_err(failed)?;
                match &self.tls {
                    Some(tls) => tls.wrap(&server.host, stream).await?.map_err(failed),
                    None => Ok(Box::new(stream)),
                }
            }
            #[cfg(unix)]
            Address::Unix(path) => {
                Ok(Box::new(tokio::net::UnixStream::connect(path).await.map_err(failed)?))
            }
            #[cfg(not(unix))]
            Address::Unix(_) => Err(StoreError::permanent("this system has no Unix sockets")),
        }
    }
}

/// The way to one server.
#[derive(Clone)]
pub enum Endpoint {
    Dialed(Dialer, Address),
    Pool(Pool<RedisConnectionManager>),
}

impl Endpoint {
    pub fn address(&self) -> Option<&Address> {
        match self {
            Self::Dialed(_, address) => Some(address),
            Self::Pool(_) => None,
        }
    }

    pub async fn connect(&self) -> Result<Channel, StoreError> {
        let ended = CancellationToken::new();
        let connection = match self {
            Self::Dialed(dialer, address) => {
                let (login, stream) = (dialer.login().await?, dialer.stream(address).await?);
                let config = AsyncConnectionConfig::new().set_response_timeout(None);
                let opened = MultiplexedConnection::new_with_config(&login, stream, config).await;
                let (connection, driver) = opened.map_err(|it| unreachable_at(address, it))?;
                tokio::spawn(ended.clone().run_until_cancelled_owned(driver));
                connection
            }
            // Unlike `get`, this sends no PING, cannot return a dead connection, and gives the
            // real error.
            Self::Pool(pool) => {
                let opened = pool.dedicated_connection().await;
                let mut connection =
                    opened.map_err(|it| unreachable_at("the pool's address", it))?;
                connection.set_response_timeout(NO_RESPONSE_LIMIT);
                connection
            }
        };
        Ok(Channel::new(connection, ended))
    }

    /// Runs one command on a connection of its own.
    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        self.connect().await?.ask(command).await
    }

    pub(super) async fn connect_to_subscribe(&self) -> Result<PubSub, StoreError> {
        let Self::Dialed(dialer, address) = self else {
            return Err(StoreError::permanent("a pool cannot subscribe"));
        };
        let (login, stream) = (dialer.login().await?, dialer.stream(address).await?);
        PubSub::new(&login, stream).await.map_err(|cause| unreachable_at(address, cause))
    }
}

fn unreachable_at(address: impl fmt::Display, cause: RedisError) -> StoreError {
    error::because(format!("cannot connect to Redis at {address}"), cause)
}
