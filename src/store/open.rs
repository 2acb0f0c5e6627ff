//! Picks a store by the scheme of its URL.

use super::{MemoryStore, Store, StoreError};

/// Each scheme with the cargo feature that provides it.
const FEATURES: &[(&str, &str)] = &[
    ("redis", "redis"),
    ("rediss", "redis-tls"),
    ("valkey", "redis"),
    ("valkeys", "redis-tls"),
    ("unix", "redis"),
    ("redis+unix", "redis"),
    ("valkey+unix", "redis"),
    ("redis+sentinel", "redis"),
    ("rediss+sentinel", "redis-tls"),
    ("redis+cluster", "redis"),
    ("rediss+cluster", "redis-tls"),
    ("redlock", "redis"),
    ("redis+redlock", "redis"),
    ("rediss+redlock", "redis-tls"),
    ("postgres", "postgres"),
    ("postgresql", "postgres"),
    ("mysql", "mysql"),
    ("mariadb", "mysql"),
    ("etcd", "etcd"),
    ("zookeeper", "zookeeper"),
];

/// Makes the store that `url` names, without connecting to it.
pub(crate) fn open(url: &str) -> Result<Box<dyn Store>, StoreError> {
    // The rest of a URL may hold a password, so errors quote the scheme at most.
    let Some((scheme, rest)) = url.trim().split_once(":/") else {
        return Err(StoreError::permanent("a store URL starts with a scheme, such as `redis://`"));
    };
    let scheme = scheme.to_ascii_lowercase();
    let url = format!("{scheme}:/{rest}");
    match scheme.as_str() {
        "memory" if url == "memory://" => Ok(Box::new(MemoryStore::new())),
        "memory" => Err(StoreError::permanent("nothing may follow `memory://`")),
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => Ok(Box::new(super::PostgresStore::from_url(&url)?)),
        #[cfg(feature = "mysql")]
        "mysql" | "mariadb" => Ok(Box::new(super::MySqlStore::from_url(&url)?)),
        #[cfg(feature = "etcd")]
        "etcd" => Ok(Box::new(super::EtcdStore::from_url(&url)?)),
        #[cfg(feature = "zookeeper")]
        "zookeeper" => Ok(Box::new(super::ZooKeeperStore::from_url(&url)?)),
        #[cfg(feature = "redis")]
        "redlock" | "redis+redlock" | "rediss+redlock" => {
            Ok(Box::new(super::RedlockStore::from_url(&url)?))
        }
        #[cfg(feature = "redis")]
        scheme if super::redis::server::RedisUrl::SCHEMES.contains(&scheme) => {
            Ok(Box::new(super::RedisStore::from_url(&url)?))
        }
        _ => Err(unsupported(&scheme)),
    }
}

fn unsupported(scheme: &str) -> StoreError {
    StoreError::permanent(match FEATURES.iter().find(|(known, _)| *known == scheme) {
        Some((_, feature)) => format!("`{scheme}://` needs tower-lock's cargo feature `{feature}`"),
        None => {
            let known: Vec<_> = FEATURES.iter().map(|(known, _)| *known).collect();
            format!("the store URL's scheme is none of memory, {}", known.join(", "))
        }
    })
}
