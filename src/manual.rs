//! The manual, as in the package's `docs` folder. Its examples are tests.
#![doc = include_str!("manual-links.html")]

/// A module for each page, named so that a link between two files can be turned into one between
/// their modules.
macro_rules! pages {
    ($($(#[$needs:meta])* $name:ident: $file:literal $({ $($inner:tt)* })?),* $(,)?) => {$(
        $(#[$needs])*
        #[doc = include_str!(concat!("../docs/", $file))]
        #[doc = include_str!("manual-links.html")]
        pub mod $name {
            $(pages!($($inner)*);)?
        }
    )*};
}

pages! {
    architecture: "architecture.md",
    benchmarks: "benchmarks.md",
    #[cfg(feature = "postgres")]
    flash_sale: "flash-sale.md",
    guarantees: "guarantees.md",
    keys: "keys.md",
    kinds: "kinds.md",
    layers: "layers.md",
    lease_and_wait: "lease-and-wait.md",
    migrating: "migrating.md",
    operations: "operations.md",
    #[cfg(feature = "tonic")]
    recipes: "recipes.md",
    refusals: "refusals.md",
    stores: "stores.md" {
        #[cfg(feature = "etcd")]
        etcd: "stores/etcd.md",
        #[cfg(feature = "mysql")]
        mysql: "stores/mysql.md",
        #[cfg(feature = "postgres")]
        postgres: "stores/postgres.md",
        #[cfg(feature = "redis")]
        redis: "stores/redis.md",
        #[cfg(feature = "redis")]
        redlock: "stores/redlock.md",
        #[cfg(feature = "zookeeper")]
        zookeeper: "stores/zookeeper.md",
    },
    testing: "testing.md",
    #[cfg(feature = "conformance")]
    writing_a_store: "writing-a-store.md",
}
