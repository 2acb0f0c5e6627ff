mod wake_ups;

use std::fmt;

use sqlx::{
    AssertSqlSafe, ConnectOptions, PgConnection, PgPool, error::DatabaseError,
    postgres::PgConnectOptions,
};

use super::{
    dialect::{Dialect, Rows, Setback, as_text},
    operations::SqlStore,
    url,
};
use crate::store::{Capabilities, Inspection, Listener, Op, Reply, Store, StoreError, async_trait};

/// Locks in a PostgreSQL table, with wake-ups by `LISTEN` and `NOTIFY`.
///
/// It opens up to five connections, however many requests hold or wait, and works through PgBouncer
/// in transaction mode.
///
/// ```no_run
/// # async fn example(pool: sqlx::PgPool) -> Result<(), tower_lock::Error> {
/// use tower_lock::{Settings, store::PostgresStore};
///
/// let locker = Settings::new().build(PostgresStore::from_pool(&pool))?;
/// # Ok(()) }
/// ```
pub struct PostgresStore(SqlStore<Postgres>);

impl PostgresStore {
    /// The SQL that creates the store's tables. The store runs it when they are missing. Run it in
    /// a migration if the store's user may not create tables.
    pub const SCHEMA: &str = include_str!("schema.sql");

    /// A store at `postgres://user:password@host:port/database`, which connects on first use.
    /// The parameters are those of [`PgConnectOptions`], such as `sslmode` and `sslrootcert`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed or has an unknown parameter.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let (options, _): (PgConnectOptions, _) =
            url::parse(url, ["postgres", "postgresql"], is_parameter)?;
        Ok(Self(SqlStore::new(Postgres { options: Box::new(move || options.clone()) })))
    }

    /// A store that connects with whatever options `pool` has at the time.
    ///
    /// Its connections are beside those of the pool, so handlers that use up the pool cannot hold
    /// up a renewal. The pool's `after_connect` hook does not run for them: give a `search_path` or
    /// a `role` through [`PgConnectOptions::options`].
    pub fn from_pool(pool: &PgPool) -> Self {
        let pool = pool.clone();
        let options = Box::new(move || PgConnectOptions::clone(&pool.connect_options()));
        Self(SqlStore::new(Postgres { options }))
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.0.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        self.0.apply(batch).await
    }

    async fn listen(&self, listener: Listener) {
        tokio::join!(self.0.listen(listener.clone()), wake_ups::pass_on(&self.0, &listener));
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.0.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.0.force_release(name).await
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}

struct Postgres {
    options: Box<dyn Fn() -> PgConnectOptions + Send + Sync>,
}

impl Postgres {
    fn options(&self) -> PgConnectOptions {
        // PgBouncer turns away a client that sets `extra_float_digits`.
        (self.options)().extra_float_digits(None).disable_statement_logging()
    }
}

impl Dialect for Postgres {
    type Connection = PgConnection;

    const NAME: &str = "PostgreSQL";
    const SCHEMA: &str = PostgresStore::SCHEMA;
    const STATEMENTS: &str = include_str!("statements.sql");
    const REMOVE_AT_ONCE: usize = usize::MAX;

    async fn connect(&self) -> sqlx::Result<PgConnection> {
        self.options().connect().await
    }

    async fn query(connection: &mut PgConnection, sql: &str) -> sqlx::Result<Rows> {
        as_text(sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection).await?)
    }

    fn bytes(hex: &str) -> String {
        format!(r"E'\\x{hex}'")
    }

    fn setback(error: &dyn DatabaseError) -> Option<Setback> {
        match &*error.code()? {
            "42P01" => Some(Setback::MissingTable),
            "40P01" => Some(Setback::Deadlock),
            "55P03" => Some(Setback::LockTimeout),
            _ => None,
        }
    }
}

fn is_parameter(name: &str) -> bool {
    const NAMES: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey \
        ssl-key statement-cache-capacity host hostaddr port dbname user password application_name \
        options";
    NAMES.split(' ').any(|known| known == name)
        || (name.starts_with("options[") && name.ends_with(']'))
}
