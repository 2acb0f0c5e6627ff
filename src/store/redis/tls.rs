//! The certificates that a URL names.

use redis::{Client, ConnectionInfo};
#[cfg(feature = "redis-tls")]
use rustls::pki_types::pem::{PemObject, SectionKind};

use crate::store::StoreError;

/// The paths of PEM files.
#[derive(Default, PartialEq)]
pub(super) struct TlsFiles {
    pub(super) ca: Option<String>,
    pub(super) cert: Option<String>,
    pub(super) key: Option<String>,
}

#[derive(Clone)]
pub(super) struct Tls {
    #[cfg(feature = "redis-tls")]
    pub(super) certificates: redis::TlsCertificates,
}

#[cfg(feature = "redis-tls")]
impl Tls {
    pub(super) fn load(files: &TlsFiles) -> Result<Self, StoreError> {
        crate::store::plumbing::tls::provider()?;
        crate::store::plumbing::tls::refuse_two_providers()?;

        let client_tls = match (&files.cert, &files.key) {
            (Some(cert), Some(key)) => {
                Some(redis::ClientTlsConfig { client_cert: read(cert)?, client_key: read(key)? })
            }
            (None, None) => None,
            _ => return Err(StoreError::permanent("`tls_cert` and `tls_key` go together")),
        };
        let root_cert = files.ca.as_deref().map(read).transpose()?;
        Ok(Self { certificates: redis::TlsCertificates { client_tls, root_cert } })
    }

    pub(super) fn client(&self, server: ConnectionInfo) -> Result<Client, StoreError> {
        Client::build_with_tls(server, self.certificates.clone())
            .map_err(|cause| StoreError::permanent("unusable TLS files").with_source(cause))
    }
}

#[cfg(feature = "redis-tls")]
fn read(path: &str) -> Result<Vec<u8>, StoreError> {
    let unusable = || StoreError::permanent(format!("cannot read the PEM file `{path}`"));
    let pem = std::fs::read(path).map_err(|cause| unusable().with_source(cause))?;
    // The redis crate would take a file of another kind for an empty list of certificates.
    <(SectionKind, Vec<u8>)>::from_pem_slice(&pem)
        .map_err(|cause| unusable().with_source(cause))?;
    Ok(pem)
}

#[cfg(not(feature = "redis-tls"))]
impl Tls {
    pub(super) fn load(_: &TlsFiles) -> Result<Self, StoreError> {
        Err(super::url::missing_feature("redis-tls"))
    }

    pub(super) fn client(&self, _: ConnectionInfo) -> Result<Client, StoreError> {
        Err(super::url::missing_feature("redis-tls"))
    }
}
