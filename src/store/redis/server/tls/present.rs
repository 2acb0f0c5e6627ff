use std::{
    io,
    sync::{Arc, OnceLock},
};

use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{super::dial::Stream, verifier::Verifier};
use crate::store::{
    StoreError,
    plumbing::{self, Server, StoreUrl},
};

#[derive(Clone)]
pub struct Tls(Arc<Settings>);

struct Settings {
    /// `None` accepts any certificate.
    trusted: Option<Vec<CertificateDer<'static>>>,
    identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
    hosts: Vec<ServerName<'static>>,
    /// Made at the first connection, by when the program has chosen its provider.
    config: OnceLock<Arc<ClientConfig>>,
}

impl Tls {
    pub fn load(url: &StoreUrl, servers: &[Server], insecure: bool) -> Result<Self, StoreError> {
        let identity = match (url.text("tls_cert"), url.text("tls_key")) {
            (Some(cert), Some(key)) => Some((
                certificates(cert)?,
                PrivateKeyDer::from_pem_file(key).map_err(|it| unreadable(key).with_source(it))?,
            )),
            (None, None) => None,
            _ => return Err(url.invalid("`tls_cert` and `tls_key` go together")),
        };
        let trusted = match url.text("tls_ca") {
            _ if insecure => None,
            Some(path) => Some(certificates(path)?),
            None => Some(rustls_native_certs::load_native_certs().certs),
        };
        let hosts = servers.iter().map(|server| name(&server.host)).collect::<Result<_, _>>()?;
        Ok(Self(Arc::new(Settings { trusted, identity, hosts, config: OnceLock::new() })))
    }

    /// The outer error is in the settings, and the inner one in the handshake.
    pub async fn wrap(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> Result<io::Result<Box<dyn Stream>>, StoreError> {
        let handshake = TlsConnector::from(self.0.config()?).connect(name(host)?, stream);
        Ok(handshake.await.map(|stream| Box::new(stream) as _))
    }
}

impl Settings {
    fn config(&self) -> Result<Arc<ClientConfig>, StoreError> {
        if let Some(config) = self.config.get() {
            return Ok(config.clone());
        }
        let unusable = |cause| StoreError::permanent("unusable TLS settings").with_source(cause);
        let provider = plumbing::tls::provider()?;
        let verifier = Verifier::new(&provider, self.trusted.clone(), self.hosts.clone());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match &self.identity {
            Some((chain, key)) => {
                builder.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(unusable)?
            }
            None => builder.with_no_client_auth(),
        };
        Ok(self.config.get_or_init(|| Arc::new(config)).clone())
    }
}

fn name(host: &str) -> Result<ServerName<'static>, StoreError> {
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
    name.map_err(|cause| StoreError::permanent("a host name unfit for TLS").with_source(cause))
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.map_err(|cause| unreadable(path).with_source(cause))?;
    if all.is_empty() {
        Err(unreadable(path).with_source("it has no certificate"))
    } else {
        Ok(all)
    }
}

fn unreadable(path: &str) -> StoreError {
    StoreError::permanent(format!("cannot read the PEM file `{path}`"))
}
