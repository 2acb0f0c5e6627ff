//! Which of a PostgreSQL database's schemas has the locks.

use tower_lock::store::{Action, PostgresStore, Reply};

use crate::{
    client::Client,
    support::sql::{Database, Kind},
};

const SCHEMAS: &str =
    "SELECT schemaname FROM pg_tables WHERE tablename = 'tower_lock_keys' ORDER BY 1";

/// A database with two roles, each of which finds a schema of its own first.
async fn with_two_roles() -> (Database, [String; 2]) {
    let database = Database::start(Kind::Postgres).await;
    let roles = ["web", "worker"];
    for role in roles {
        let sql = format!("CREATE USER {role} PASSWORD 'pw'; CREATE SCHEMA AUTHORIZATION {role}");
        database.run(&sql).await;
    }
    let urls = roles.map(|role| database.tls_url(&format!("{role}:pw"), &database.ca_file()));
    (database, urls)
}

async fn finds_taken(url: &str, name: &str) -> bool {
    let client = Client::new(url);
    client.send(Action::Try, &client.claim(name)).await == Reply::Absent
}

async fn refusal(url: &str) -> String {
    let error = Client::new(url).store.check().await.unwrap_err();
    assert!(!error.is_transient(), "{error}");
    error.to_string()
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_second_role_is_refused_until_it_may_share_the_first_ones_tables() {
    let (database, [web, worker]) = with_two_roles().await;
    Client::new(&web).hold("order:7").await;
    let cause = refusal(&worker).await;
    assert!(cause.contains("\"web\"") && cause.contains("USAGE"), "{cause}");

    let share =
        "GRANT USAGE ON SCHEMA web TO worker; GRANT ALL ON ALL TABLES IN SCHEMA web TO worker";
    database.run(share).await;
    assert!(finds_taken(&worker, "order:7").await);
    assert_eq!(database.run(SCHEMAS).await, ["web"]);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn two_sets_of_tables_are_refused_until_one_is_chosen() {
    let (database, urls) = with_two_roles().await;
    for role in ["web", "worker"] {
        database
            .run(&format!("SET ROLE {role}; RESET search_path; {}", PostgresStore::SCHEMA))
            .await;
    }
    for url in &urls {
        let cause = refusal(url).await;
        assert!(cause.contains("\"web\" and \"worker\""), "{cause}");
    }
    Client::new(&format!("{}&lock-schema=web", urls[0])).hold("key").await;
    assert!(finds_taken(&format!("{}&options[search_path]=web", database.url()), "key").await);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn new_tables_keep_out_of_public_and_named_ones_disturb_nobody() {
    let database = Database::start(Kind::Postgres).await;
    Client::new(&database.url()).hold("key").await;
    let named = format!("{}&lock-schema=Odd%22%20$1'", database.url());
    Client::new(&named).hold("key").await;
    assert_eq!(database.run(SCHEMAS).await, ["Odd\" $1'", "tower_lock"]);
    assert!(finds_taken(&named, "key").await && finds_taken(&database.url(), "key").await);

    let too_long = refusal(&format!("{}&lock-schema={}", database.url(), "n".repeat(64))).await;
    assert!(too_long.contains("63 bytes"), "{too_long}");
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_hold_in_the_first_releases_tables_still_excludes() {
    let database = Database::start(Kind::Postgres).await;
    database.run(PostgresStore::SCHEMA).await;
    let (claim, end) = ("0".repeat(32), 8_000_000_000_000_000_u64);
    let rows = format!(
        "INSERT INTO public.tower_lock_keys VALUES ('key', E'{claim} x {end} {end}\\n', {end});
         INSERT INTO public.tower_lock_counter VALUES (0, {end})"
    );
    database.run(&rows).await;
    assert!(finds_taken(&database.url(), "key").await);
    assert!(Client::new(&database.url()).hold("other").await.1 > end);
    assert_eq!(database.run(SCHEMAS).await, ["public"]);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_search_path_leads_to_the_same_tables_and_a_gateway_to_nothing() {
    let database = Database::start(Kind::Postgres).await;
    let gateway = "CREATE ROLE anon;
        ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon, PUBLIC";
    database.run(gateway).await;
    Client::new(&database.url()).hold("key").await;

    database.run(&format!("RESET search_path; {}", PostgresStore::SCHEMA)).await;
    assert_eq!(database.run(SCHEMAS).await, ["tower_lock"]);
    assert_eq!(database.number("SELECT count(*) FROM public.tower_lock_keys").await, 1);
    let open_to_it = "SELECT count(*) FROM pg_class WHERE relname LIKE 'tower_lock%'
        AND has_table_privilege('anon', oid, 'SELECT, INSERT, UPDATE, DELETE')";
    assert_eq!(database.number(open_to_it).await, 0);
}
