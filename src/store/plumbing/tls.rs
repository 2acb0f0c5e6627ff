//! rustls's crypto provider, which is the program's to choose. Nothing here installs one.
//!
//! Unless the program has installed a default, a client library that asks rustls for it gets the
//! only one that was compiled in, and a panic if there are two or none.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

use crate::store::StoreError;

/// The program's default provider, or else one that it was built with.
pub(in crate::store) fn provider() -> Result<Arc<CryptoProvider>, StoreError> {
    let installed = CryptoProvider::get_default().cloned();
    installed.or_else(|| compiled_providers().next().map(Arc::new)).ok_or_else(|| {
        StoreError::permanent(
            "TLS needs a crypto provider: turn on tower-lock's cargo feature `tls-aws-lc-rs`, or \
             rustls's feature `ring`",
        )
    })
}

/// Fails where a client library would panic because rustls cannot choose its default.
pub(in crate::store) fn refuse_two_providers() -> Result<(), StoreError> {
    if CryptoProvider::get_default().is_none() && compiled_providers().count() > 1 {
        return Err(StoreError::permanent(
            "this program has both of rustls's crypto providers: choose one with \
             `CryptoProvider::install_default` before connecting",
        ));
    }
    Ok(())
}

/// Cargo does not tell a crate the features of another, but its modules do: each of rustls's that
/// exists shadows the stand-in here.
#[allow(deprecated, clippy::useless_conversion, reason = "which applies depends on the program")]
fn compiled_providers() -> impl Iterator<Item = CryptoProvider> {
    mod absent {
        pub fn default_provider() -> Option<super::CryptoProvider> {
            None
        }
    }
    use {absent as aws_lc_rs, absent as ring};
    let providers: [Option<CryptoProvider>; 2] = {
        use rustls::crypto::*;
        [aws_lc_rs::default_provider().into(), ring::default_provider().into()]
    };
    providers.into_iter().flatten()
}
