//! TLS with the certificates that a URL names.

#[cfg(not(feature = "redis-tls"))]
pub use self::absent::Tls;
#[cfg(feature = "redis-tls")]
pub use self::present::Tls;

#[cfg(feature = "redis-tls")]
mod present;
#[cfg(feature = "redis-tls")]
mod verifier;

#[cfg(not(feature = "redis-tls"))]
mod absent {
    use std::io;

    use tokio::net::TcpStream;

    use super::super::dial::Stream;
    use crate::store::{
        StoreError,
        plumbing::{Server, StoreUrl},
    };

    #[derive(Clone)]
    pub enum Tls {}

    impl Tls {
        pub fn load(_: &StoreUrl, _: &[Server], _: bool) -> Result<Self, StoreError> {
            Err(StoreError::permanent("this URL needs tower-lock's cargo feature `redis-tls`"))
        }

        pub async fn wrap(
            &self,
            _: &str,
            _: TcpStream,
        ) -> Result<io::Result<Box<dyn Stream>>, StoreError> {
            match *self {}
        }
    }
}
