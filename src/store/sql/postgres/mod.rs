mod tables;
mod wake_ups;

use std::{fmt, sync::Arc};

use sqlx::{
    AssertSqlSafe, ConnectOptions, PgConnection, PgPool,
    error::DatabaseError,
    postgres::{PgConnectOptions, PgSslMode},
};

use self::wake_ups::WakeUps;
use super::{
    connections::{Connections, Seat},
    dialect::{Dialect, Failure, Rows, Setback, as_text, store_error},
    operations::SqlStore,
    url,
};
use crate::store::{
    Credentials, Listener, StoreError,
    plumbing::{Listeners, forward_store, tls},
};

const LOCK_SCHEMA: &str = "lock-schema";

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
    /// The parameters are those of [`PgConnectOptions`], such as `sslmode` and `sslrootcert`, and
    /// [`lock-schema`](Self::schema). Others are ignored, as by sqlx.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or misspells `lock-schema` or `sslmode`.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let (options, schema): (PgConnectOptions, _) =
            url::parse(url, &["postgres", "postgresql"], LOCK_SCHEMA, is_parameter)?;
        Ok(Self::new(Postgres { schema, ..Postgres::new(move || options.clone()) }))
    }

    /// A store that connects with whatever options `pool` has at the time.
    ///
    /// Its connections are beside those of the pool, so handlers that use up the pool cannot hold
    /// up a renewal. The pool's `after_connect` hook does not run for them: give a `role`
    /// through [`PgConnectOptions::options`].
    pub fn from_pool(pool: &PgPool) -> Self {
        let pool = pool.clone();
        Self::new(Postgres::new(move || PgConnectOptions::clone(&pool.connect_options())))
    }

    /// Keeps the locks in this schema, apart from those in any other. It is created if need be.
    /// Default: the schema that has the database's lock tables, or else a new one, `tower_lock`.
    #[must_use]
    pub fn schema(self, name: impl Into<String>) -> Self {
        Self::new(Postgres { schema: Some(name.into()), ..self.0.dialect().clone() })
    }

    /// Logs in with credentials that rotate. Default: those of the URL or the pool.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self::new(Postgres { credentials: Some(credentials), ..self.0.dialect().clone() })
    }

    fn new(dialect: Postgres) -> Self {
        Self(SqlStore::new(dialect))
    }
}

forward_store!(for PostgresStore, |this| this.0);

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}

#[derive(Clone)]
struct Postgres {
    options: Arc<dyn Fn() -> PgConnectOptions + Send + Sync>,
    credentials: Option<Credentials>,
    schema: Option<String>,
}

impl Postgres {
    fn new(options: impl Fn() -> PgConnectOptions + Send + Sync + 'static) -> Self {
        Self { options: Arc::new(options), credentials: None, schema: None }
    }

    async fn options(&self) -> Result<PgConnectOptions, StoreError> {
        // PgBouncer turns away a client that sets `extra_float_digits`.
        let mut options = (self.options)().extra_float_digits(None).disable_statement_logging();
        if matches!(options.get_ssl_mode(), PgSslMode::VerifyCa) {
            tls::refuse_two_providers()?;
        }
        if let Some(credentials) = &self.credentials {
            let login = credentials.login().await?;
            let user = login.user.unwrap_or_else(|| options.get_username().into());
            options = options.username(&user).password(&login.password);
        }
        Ok(options)
    }
}

impl Dialect for Postgres {
    type Connection = PgConnection;

    const NAME: &str = "PostgreSQL";
    const STATEMENTS: &str = include_str!("statements.sql");
    const REMOVE_AT_ONCE: usize = usize::MAX;

    async fn connect(&self) -> Result<PgConnection, StoreError> {
        self.options().await?.connect().await.map_err(store_error::<Self>)
    }

    async fn find_tables(connections: &Connections<Self>) -> Result<Option<String>, Failure> {
        Ok(tables::find(connections).await?.map(|schema| schema + "."))
    }

    async fn create_tables(connections: &Connections<Self>) -> Result<(), Failure> {
        tables::create(connections).await
    }

    async fn pass_on_wake_ups(
        connections: &Connections<Self>,
        subscribed: &Listeners,
        listener: &Listener,
    ) {
        WakeUps { connections, subscribed, listener, seat: Seat::new() }.pass_on().await;
    }

    async fn query(connection: &mut PgConnection, sql: &str) -> sqlx::Result<Rows> {
        as_text(sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection).await?)
    }

    fn bytes(hex: &str) -> String {
        format!(r"E'\\x{hex}'")
    }

    fn setback(error: &dyn DatabaseError) -> Option<Setback> {
        match &*error.code()? {
            "42P01" | "3F000" => Some(Setback::MissingTable),
            "40P01" => Some(Setback::Deadlock),
            "55P03" => Some(Setback::LockTimeout),
            _ => None,
        }
    }
}

fn is_parameter(name: &str) -> bool {
    const NAMES: &str = "sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey \
        ssl-key statement-cache-capacity host hostaddr port dbname user password application_name \
        options";
    NAMES.split(' ').any(|known| known == name)
        || (name.starts_with("options[") && name.ends_with(']'))
}
