//! A program with a choice of TLS of its own, which `check-package` builds beside tower-lock.
//! Its argument is the number of crypto providers that it was built with.

use rustls::{ClientConfig, crypto::CryptoProvider};
use tower_lock::Locker;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let providers = std::env::args().nth(1).unwrap();
    // Hangs up on every client.
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    std::thread::spawn(move || server.incoming().for_each(drop));

    for url in [
        format!("postgres://{address}/shop?sslmode=verify-ca"),
        format!("mysql://{address}/shop?ssl-mode=verify_ca"),
        format!("rediss://{address}"),
    ] {
        let error = Locker::connect(&url).await.unwrap_err().to_string();
        let is_refused = error.contains("install_default");
        assert!(!error.contains("panic"), "{error}");
        assert!(url.starts_with("redis") || is_refused == (providers == "2"), "{error}");
    }
    assert!(CryptoProvider::get_default().is_none(), "a provider was installed");
    if providers == "1" {
        // This panics if a second provider was added.
        #[allow(deprecated, reason = "programs and libraries still call it")]
        ClientConfig::builder();
    }
}
