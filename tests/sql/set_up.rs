//! URLs, credentials, TLS and the first use of a database.

use futures_util::future::join_all;
use tower_lock::store::{Action, Inspection, MySqlStore, PostgresStore, Reply};

use crate::{
    client::Client,
    support::{
        process::temp_dir,
        proxy::Proxy,
        sql::{Database, Kind, write_certificates},
    },
};

on_both_databases!(
    instances_that_start_together_create_the_tables_once,
    a_user_without_ddl_rights_works_once_the_schema_is_there,
    a_failure_to_connect_names_its_cause_and_no_password,
);

async fn instances_that_start_together_create_the_tables_once(database: Database) {
    if database.kind == Kind::Postgres {
        // Slow DDL makes sure that the instances meet inside it.
        let slow = "CREATE FUNCTION dawdle() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.02); END';
            CREATE EVENT TRIGGER slow ON ddl_command_end EXECUTE FUNCTION dawdle()";
        database.run(slow).await;
    }
    let clients: Vec<_> = (0..8).map(|_| Client::new(&database.url())).collect();
    for _ in 0..4 {
        // This connects each of them, so that they then set off at the same moment.
        for client in &clients {
            assert_eq!(client.store.inspect("key").await.unwrap(), Inspection::default());
        }
        let tries =
            clients.iter().map(async |client| client.send(Action::Try, &client.claim("key")).await);
        let replies = join_all(tries).await;
        assert_eq!(replies.iter().filter(|reply| **reply != Reply::Absent).count(), 1);
        database.run("DROP TABLE tower_lock_keys, tower_lock_counter CASCADE").await;
    }
}

async fn a_user_without_ddl_rights_works_once_the_schema_is_there(database: Database) {
    let client = Client::new(&database.tls_url(&add_user(&database).await, &database.ca_file()));
    let refusal = client.store.check().await.unwrap_err();
    assert!(refusal.to_string().contains("denied") && !refusal.is_transient(), "{refusal}");

    let (schema, user) = match database.kind {
        Kind::Postgres => (PostgresStore::SCHEMA, "shop"),
        Kind::MySql => (MySqlStore::SCHEMA, "shop@localhost"),
    };
    database.run(schema).await;
    for table in ["tower_lock_keys", "tower_lock_counter"] {
        database.run(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}")).await;
    }
    client.store.check().await.unwrap();
    let (claim, _) = client.hold("key").await;
    client.send(Action::Withdraw, &claim).await;
    client.hold("key").await;
}

async fn a_failure_to_connect_names_its_cause_and_no_password(database: Database) {
    let credentials = add_user(&database).await;
    let strangers = temp_dir();
    write_certificates(strangers.path());
    let closed = Proxy::start(database.server.port());
    closed.refuse();

    let wrong_password = match database.kind {
        Kind::Postgres => "password authentication failed",
        Kind::MySql => "Access denied",
    };
    for (url, cause, transient) in [
        (database.tls_url("shop:hunter3", &database.ca_file()), wrong_password, false),
        (database.tls_url(&credentials, &strangers.path().join("ca.pem")), "certificate", false),
        (database.url_at(closed.port()).replace('@', ":hunter2@"), "refused", true),
    ] {
        let error = Client::new(&url).store.check().await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.is_transient(), transient, "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter"), "{error:?}");
    }
}

/// Adds a user who can connect and read, and gives the credentials for a URL.
async fn add_user(database: &Database) -> String {
    let sql = match database.kind {
        Kind::Postgres => {
            "REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE USER shop PASSWORD 'hunter2@/#%'"
        }
        Kind::MySql => {
            "CREATE USER shop@localhost IDENTIFIED BY 'hunter2@/#%' REQUIRE SSL;
             GRANT SELECT ON shop.* TO shop@localhost"
        }
    };
    database.run(sql).await;
    "shop:hunter2%40%2F%23%25".into()
}

#[tokio::test]
#[ignore = "needs mariadb-server"]
async fn a_mysql_server_that_may_lose_commits_is_refused_unless_accepted() {
    let database = Database::start(Kind::MySql).await;
    database.run("SET GLOBAL innodb_flush_log_at_trx_commit = 2").await;

    let refusal = Client::new(&database.url()).store.check().await.unwrap_err();
    assert!(refusal.to_string().contains("innodb_flush_log_at_trx_commit"), "{refusal}");
    assert!(!refusal.is_transient());
    let accepting = Client::new(&format!("{}&accept-lost-commits=true", database.url()));
    accepting.hold("key").await;
    assert!(accepting.store.guarantees().await.unwrap()[0].contains("two holders"));
}

#[test]
fn a_bad_url_is_refused_with_its_fault_and_no_password() {
    for (rest, fault) in [
        ("shop:hunter2@127.0.0.1/shop?sslmod=require", "`sslmod`"),
        ("shop:hunter2@127.0.0.1/shop?lock-shema=a&accept-lost-comits=true", "is it `"),
        ("shop:hunter2@127.0.0.1/shop?sslmode=sometimes", "sometimes"),
        ("shop:hunter2@127.0.0.1:port/shop", "port"),
        ("shop:12?hunter2@127.0.0.1/shop", "percent-encode"),
        ("shop:12/hunter2@127.0.0.1/shop", "percent-encode"),
        ("shop:1@2?hunter2@127.0.0.1/shop", "percent-encode"),
        ("127.0.0.1/shop?password=a&hunter2", "`password`"),
    ] {
        for error in [
            PostgresStore::from_url(&format!("postgres://{rest}")).unwrap_err(),
            MySqlStore::from_url(&format!("mysql://{rest}")).unwrap_err(),
        ] {
            assert!(error.to_string().contains(fault), "{error}");
            assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
        }
    }
}

#[test]
fn parameters_for_other_drivers_are_ignored() {
    let neon = "sslmode=require&channel_binding=require&options=endpoint%3Dep-1&connect_timeout=10";
    for query in
        [neon, "password=x&pgbouncer=true&schema=app", "application_name=a@b&SSLMode=require"]
    {
        PostgresStore::from_url(&format!("postgresql://127.0.0.1:5432/shop?{query}")).unwrap();
    }
    MySqlStore::from_url("mysql://127.0.0.1/shop?sslaccept=strict&sql_mode=ANSI&useSSL=true")
        .unwrap();
}

#[test]
fn a_store_is_made_without_a_runtime_and_hides_its_password() {
    let postgres = PostgresStore::from_url("postgresql://127.0.0.1/shop?user=a@b&password=hunter2");
    let mysql = MySqlStore::from_url("mariadb://shop:hunter2@127.0.0.1/shop");
    assert!(!format!("{:?} {:?}", postgres.unwrap(), mysql.unwrap()).contains("hunter2"));
}
