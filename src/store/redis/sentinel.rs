//! Asks the sentinels where the primary is.

use redis::{
    Client,
    sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType},
};
use tokio::sync::Mutex;

use super::{error, url::RedisUrl};
use crate::store::StoreError;

pub(super) struct Sentinels {
    /// The sentinels in the order in which they are believed, and a client that keeps to it.
    order: Mutex<(RedisUrl, SentinelClient)>,
    failure: String,
}

impl Sentinels {
    pub(super) fn new(url: &RedisUrl) -> Result<Self, StoreError> {
        let names: Vec<_> = url.servers.iter().map(|server| server.addr().to_string()).collect();
        let failure = format!(
            "cannot find the primary of `{}` through the sentinels at {}",
            url.service,
            names.join(", "),
        );

        Ok(Self { order: Mutex::new((url.clone(), client(url)?)), failure })
    }

    /// The primary, according to the first sentinel that names one.
    pub(super) async fn primary(&self) -> Result<Client, StoreError> {
        let primary = self.order.lock().await.1.async_get_client().await;
        primary.map_err(|cause| error::because(&self.failure, cause))
    }

    /// Puts the first sentinel last. One that is cut off goes on naming an old primary.
    pub(super) async fn rotate(&self) {
        let (url, current) = &mut *self.order.lock().await;
        url.servers.rotate_left(1);
        *current = client(url).expect("the same settings made a client before");
    }
}

fn client(url: &RedisUrl) -> Result<SentinelClient, StoreError> {
    let addresses = url.servers.iter().map(|server| server.addr().clone());
    let (data, tcp) = (url.servers[0].redis_settings(), url.servers[0].tcp_settings());
    let mut builder =
        SentinelClientBuilder::new(addresses, &url.service, SentinelServerType::Master)
            .map_err(error::explain)?
            .set_client_to_redis_db(data.db())
            .set_client_to_redis_tcp_settings(tcp.clone());
    if let Some(username) = data.username() {
        builder = builder.set_client_to_redis_username(username);
    }
    if let Some(password) = data.password() {
        builder = builder.set_client_to_redis_password(password);
    }
    if let Some(username) = &url.sentinel_username {
        builder = builder.set_client_to_sentinel_username(username);
    }
    if let Some(password) = &url.sentinel_password {
        builder = builder.set_client_to_sentinel_password(password);
    }
    #[cfg(feature = "redis-tls")]
    if let Some(tls) = &url.tls {
        builder = builder
            .set_client_to_redis_tls_mode(redis::TlsMode::Secure)
            .set_client_to_redis_certificates(tls.certificates.clone())
            .set_client_to_sentinel_tls_mode(redis::TlsMode::Secure)
            .set_client_to_sentinel_certificates(tls.certificates.clone());
    }
    builder.build().map_err(error::explain)
}
