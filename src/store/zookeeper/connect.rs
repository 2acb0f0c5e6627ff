//! Getting a session from the ensemble.
//!
//! The client has one limit for connecting and for a server's silence, and keeps it under three
//! fifths of the session timeout. A short one leaves a dead server sooner, so it is raised only as
//! far as connecting really needs.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{net::TcpStream, time::Instant};
use zookeeper_client::{Client, Error};

use super::session::failed;
use crate::store::{StoreError, consensus::Cluster};

/// A server that is silent for this long is left for another.
const SILENCE: Duration = Duration::from_secs(2);
/// ZooKeeper takes the timeout as 32 bits of milliseconds.
const LONGEST_TIMEOUT: Duration = Duration::from_hours(24);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

/// A client with a session, and a moment before that session began.
pub(super) async fn connect(
    cluster: &Cluster,
    login: Option<&(String, String)>,
    timeout: Duration,
) -> Result<(Client, Instant), StoreError> {
    let timeout = timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
    let usual_limit = SILENCE.min(timeout / 2);
    let attempt = |limit: Duration| async move {
        let began = Instant::now();
        let client = connect_within(limit, cluster, login, timeout.max(2 * limit)).await?;
        Ok::<_, StoreError>((client, began))
    };
    let mut limit = usual_limit;
    loop {
        match attempt(limit).await? {
            (Some(client), began) if limit == usual_limit => return Ok((client, began)),
            // What took so long may have been an outage, which is over now.
            (Some(patient), began) => {
                return Ok(match attempt(usual_limit).await {
                    Ok((Some(usual), began)) => (usual, began),
                    _ => (patient, began),
                });
            }
            (None, began) if began.elapsed() >= limit => limit *= 2,
            (None, _) => return Err(diagnose(cluster).await),
        }
    }
}

/// Gives `None` if no server gave a session.
async fn connect_within(
    limit: Duration,
    cluster: &Cluster,
    login: Option<&(String, String)>,
    timeout: Duration,
) -> Result<Option<Client>, StoreError> {
    let mut connector = Client::connector()
        .with_session_timeout(timeout)
        .with_connection_timeout(limit)
        .with_fail_eagerly()
        // Closing the session would end its claims before the validity that was reported.
        .with_detached();
    if let Some((user, password)) = login {
        connector = connector.with_auth("digest", format!("{user}:{password}").as_bytes());
    }
    let servers = cluster.servers.join(",");
    let connected = match cluster.tls {
        #[cfg(feature = "zookeeper-tls")]
        true => connector.with_tls(tls(cluster)?).secure_connect(&servers).await,
        #[cfg(not(feature = "zookeeper-tls"))]
        true => return Err(StoreError::permanent("TLS needs the cargo feature `zookeeper-tls`")),
        false => connector.connect(&servers).await,
    };
    match connected {
        Err(Error::NoHosts | Error::Timeout | Error::ConnectionLoss) => Ok(None),
        connected => connected.map(Some).map_err(failed),
    }
}

#[cfg(feature = "zookeeper-tls")]
fn tls(cluster: &Cluster) -> Result<zookeeper_client::TlsOptions, StoreError> {
    crate::store::plumbing::tls::refuse_two_providers()?;
    let unusable = |error| StoreError::permanent("cannot use the TLS files").with_source(error);
    let ca =
        cluster.ca()?.ok_or_else(|| StoreError::permanent("TLS to ZooKeeper needs `tls_ca`"))?;
    let tls = zookeeper_client::TlsOptions::new().with_pem_ca(&ca).map_err(unusable)?;
    match cluster.identity()? {
        Some((cert, key)) => tls.with_pem_identity(&cert, &key).map_err(unusable),
        None => Ok(tls),
    }
}

/// The client does not say why it found no server.
async fn diagnose(cluster: &Cluster) -> StoreError {
    let probes = join_all(cluster.servers.iter().map(TcpStream::connect)).await;
    if probes.iter().all(Result::is_err)
        && let Some(Err(error)) = probes.into_iter().next()
    {
        return StoreError::transient("cannot reach ZooKeeper").with_source(error);
    }
    StoreError::transient(match cluster.tls {
        true => "ZooKeeper gave no session: a TLS certificate was refused, or it has no quorum",
        false => "ZooKeeper gave no session: it has no quorum, is full, or expects TLS",
    })
}
