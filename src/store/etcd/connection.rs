//! A connection to one member, given up at its first failure.

use std::{
    error::Error as _,
    iter,
    sync::{Arc, Weak},
    time::Duration,
};

use etcd_client::{
    Certificate, Client, ConnectOptions, Error, GetOptions, GetResponse, Identity, KvClient,
    TlsOptions, Txn, TxnResponse,
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::store::{
    StoreError,
    consensus::Cluster,
    plumbing::{HEARTBEAT, LONGEST_QUIET, tls},
};

const HEARTBEAT_LIMIT: Duration = Duration::from_secs(2);

pub(super) struct Connection {
    pub client: Client,
    /// Added to every grant number.
    pub floor: u64,
    pub abandoned: CancellationToken,
    last_answer: Mutex<Instant>,
}

impl Connection {
    /// Asks all members at once, and keeps the first that answers for a quorum.
    pub async fn open(cluster: Cluster) -> Result<Arc<Self>, StoreError> {
        let options = options(&cluster).await?;
        let open = |server| Self::open_member(&cluster, server, options.clone());
        let mut attempts: FuturesUnordered<_> = cluster.servers.iter().map(open).collect();
        loop {
            match attempts
                .next()
                .await
                .expect("a URL has a server, and the last one's error ends this")
            {
                Ok(connection) => {
                    let connection = Arc::new(connection);
                    tokio::spawn(keep_alive(Arc::downgrade(&connection), cluster.floors()));
                    return Ok(connection);
                }
                Err(error) if attempts.is_empty() || !error.is_transient() => return Err(error),
                Err(_) => {}
            }
        }
    }

    async fn open_member(
        cluster: &Cluster,
        server: &String,
        options: ConnectOptions,
    ) -> Result<Self, StoreError> {
        let mut client = Client::connect([server], Some(options)).await.map_err(failed)?;
        let floors = format!("{}/", cluster.floors());
        let read =
            client.get(&*floors, Some(GetOptions::new().with_prefix())).await.map_err(failed)?;
        let stored =
            read.kvs().iter().filter_map(|kv| kv.key_str().ok()?[floors.len()..].parse().ok());
        let stored = stored.max().unwrap_or(0);
        if cluster.floor > stored {
            client.put(format!("{floors}{}", cluster.floor), "", None).await.map_err(failed)?;
        }
        let (floor, last_answer) = (cluster.floor.max(stored), Mutex::new(Instant::now()));
        Ok(Self { client, floor, abandoned: CancellationToken::new(), last_answer })
    }

    pub fn is_usable(&self) -> bool {
        !self.abandoned.is_cancelled() && self.last_answer.lock().elapsed() < LONGEST_QUIET
    }

    pub fn kv(&self) -> KvClient {
        // A reply holds whole lines, however long.
        self.client.kv_client().max_decoding_message_size(usize::MAX)
    }

    pub async fn txn(&self, txn: Txn) -> Result<TxnResponse, StoreError> {
        self.call(self.kv().txn(txn)).await
    }

    pub async fn get(
        &self,
        key: String,
        options: Option<GetOptions>,
    ) -> Result<GetResponse, StoreError> {
        self.call(self.kv().get(key, options)).await
    }

    /// Abandons the member unless the request succeeds, and so also when the caller stops waiting.
    pub async fn call<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, StoreError> {
        let abandon = self.abandoned.clone().drop_guard();
        let response = request.await.map_err(|error| match error {
            // The client renews its token with the password that it connected with.
            Error::GRpcStatus(status) if status.message().contains("authentication failed") => {
                StoreError::transient("etcd no longer takes this connection's password")
            }
            error => failed(error),
        })?;
        abandon.disarm();
        *self.last_answer.lock() = Instant::now();
        Ok(response)
    }
}

/// Reads `key` whenever the connection has been quiet. etcd would hang up on HTTP/2 pings.
async fn keep_alive(connection: Weak<Connection>, key: String) {
    let key = format!("{key}/");
    while let Some(connection) = connection.upgrade().filter(|it| it.is_usable()) {
        let due = *connection.last_answer.lock() + HEARTBEAT;
        if due <= Instant::now() {
            // A failure or silence abandons the connection.
            let read = connection.get(key.clone(), Some(GetOptions::new().with_serializable()));
            let _ = timeout(HEARTBEAT_LIMIT, read).await;
        }
        drop(connection);
        sleep_until(due).await;
    }
}

async fn options(cluster: &Cluster) -> Result<ConnectOptions, StoreError> {
    let mut options = ConnectOptions::new().with_require_leader(true).with_auto_token_refresh(true);
    if let Some((user, password)) = cluster.login().await? {
        options = options.with_user(user, password);
    }
    if cluster.tls {
        tls::provider()?;
        tls::refuse_two_providers()?;
        let mut tls = match cluster.ca()? {
            Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(ca)),
            None => TlsOptions::new().with_native_roots(),
        };
        if let Some((cert, key)) = cluster.identity()? {
            tls = tls.identity(Identity::from_pem(cert, key));
        }
        options = options.with_tls(tls);
    }
    Ok(options)
}

pub(super) fn failed(error: Error) -> StoreError {
    let root_cause = |source| {
        iter::successors(source, |cause: &&dyn std::error::Error| (*cause).source()).last()
    };
    match &error {
        Error::GRpcStatus(status) => {
            let message = match root_cause(status.source()) {
                Some(cause) => format!("cannot reach etcd: {cause}"),
                None => format!("etcd answered: {}", status.message()),
            };
            // A token that predates a change of roles is called invalid, but a new login mends it.
            let refused = matches!(status.code(), Code::InvalidArgument | Code::PermissionDenied)
                && !status.message().contains("revision");
            if refused { StoreError::permanent(message) } else { StoreError::transient(message) }
        }
        Error::TransportError(transport) => {
            let cause = root_cause(transport.source()).unwrap_or(transport);
            StoreError::permanent(format!("cannot set up the connection to etcd: {cause}"))
        }
        _ => StoreError::transient("etcd failed").with_source(error),
    }
}
