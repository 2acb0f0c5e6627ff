//! The etcd and ZooKeeper stores, on real servers.

#[path = "../support/mod.rs"]
mod support;

/// Makes a test for each store of each `async fn case<B: Backend>()`.
macro_rules! on_both {
    ($($case:ident),* $(,)?) => {
        on_both!(etcd, crate::support::etcd::EtcdServer, "needs etcd": $($case),*);
        on_both!(zookeeper, crate::support::zookeeper::ZooKeeperServer, "needs zookeeper": $($case),*);
    };
    ($store:ident, $server:ty, $needs:literal: $($case:ident),*) => {
        mod $store {
            $(
                #[tokio::test]
                #[ignore = $needs]
                async fn $case() {
                    super::$case::<$server>().await;
                }
            )*
        }
    };
}

mod backend;
mod clusters;
mod deployed;
mod faults;
mod instance;
mod set_up;
mod suites;
