//! The PostgreSQL and MySQL stores, on real servers.

#[path = "../support/mod.rs"]
mod support;

/// Makes a test for each database out of each `async fn(Database)` that it is given.
macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {
        mod postgres {
            use crate::support::sql::{Database, Kind};
            $(#[tokio::test]
            #[ignore = "needs postgresql"]
            async fn $test() {
                super::$test(Database::start(Kind::Postgres).await).await;
            })*
        }

        mod mysql {
            use crate::support::sql::{Database, Kind};
            $(#[tokio::test]
            #[ignore = "needs mariadb-server"]
            async fn $test() {
                super::$test(Database::start(Kind::MySql).await).await;
            })*
        }
    };
}

mod chaos;
mod client;
mod deployed;
mod faults;
mod locking;
mod schemas;
mod set_up;
mod table;
mod waking;
