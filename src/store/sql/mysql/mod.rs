use std::fmt;

use sqlx::{
    AssertSqlSafe, ConnectOptions, MySqlConnection, MySqlPool,
    error::DatabaseError,
    mysql::{MySqlConnectOptions, MySqlDatabaseError},
};

use super::{
    dialect::{Dialect, Rows, Setback, Statements, as_text},
    operations::SqlStore,
    url,
};
use crate::store::{Capabilities, Inspection, Listener, Op, Reply, Store, StoreError, async_trait};

const ACCEPT_LOST_COMMITS: &str = "accept-lost-commits";

/// Locks in a MySQL or MariaDB table. Waiters poll.
///
/// It opens up to four connections, however many requests hold or wait.
///
/// ```no_run
/// # async fn example(pool: sqlx::MySqlPool) -> Result<(), tower_lock::Error> {
/// use tower_lock::{Settings, store::MySqlStore};
///
/// let locker = Settings::new().build(MySqlStore::from_pool(&pool))?;
/// # Ok(()) }
/// ```
pub struct MySqlStore(SqlStore<MySql>);

impl MySqlStore {
    /// The SQL that creates the store's tables. The store runs it when they are missing. Run it in
    /// a migration if the store's user may not create tables.
    pub const SCHEMA: &str = include_str!("schema.sql");

    /// A store at `mysql://user:password@host:port/database`, which connects on first use.
    /// The parameters are those of [`MySqlConnectOptions`], such as `ssl-mode` and `ssl-ca`, and
    /// [`accept-lost-commits`](Self::accept_lost_commits).
    ///
    /// # Errors
    ///
    /// If the URL is malformed or has an unknown parameter.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let (options, url): (MySqlConnectOptions, _) =
            url::parse(url, ["mysql", "mariadb"], is_parameter)?;
        let accept = url.query_pairs().find(|(name, _)| name == ACCEPT_LOST_COMMITS);
        let accept = accept.map_or(Ok(false), |(_, value)| value.to_lowercase().parse());
        let accept = accept.map_err(|error| {
            StoreError::permanent(format!("invalid `{ACCEPT_LOST_COMMITS}`")).with_source(error)
        })?;
        Ok(Self::new(move || options.clone()).accept_lost_commits(accept))
    }

    /// A store that connects with whatever options `pool` has at the time.
    ///
    /// Its connections are beside those of the pool, so handlers that use up the pool cannot hold
    /// up a renewal. The pool's `after_connect` hook does not run for them.
    pub fn from_pool(pool: &MySqlPool) -> Self {
        let pool = pool.clone();
        Self::new(move || MySqlConnectOptions::clone(&pool.connect_options()))
    }

    /// Whether to use a server that acknowledges a commit before it is on disk. After a crash, such
    /// a server can grant a key that is still held. Default: `false`.
    #[must_use]
    pub fn accept_lost_commits(mut self, accept: bool) -> Self {
        self.0.table.connections.dialect.accept_lost_commits = accept;
        self
    }

    fn new(options: impl Fn() -> MySqlConnectOptions + Send + Sync + 'static) -> Self {
        Self(SqlStore::new(MySql { options: Box::new(options), accept_lost_commits: false }))
    }
}

#[async_trait]
impl Store for MySqlStore {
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
        self.0.listen(listener).await;
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.0.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.0.force_release(name).await
    }
}

impl fmt::Debug for MySqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlStore").finish_non_exhaustive()
    }
}

struct MySql {
    options: Box<dyn Fn() -> MySqlConnectOptions + Send + Sync>,
    accept_lost_commits: bool,
}

impl Dialect for MySql {
    type Connection = MySqlConnection;

    const NAME: &str = "MySQL";
    const SCHEMA: &str = MySqlStore::SCHEMA;
    const STATEMENTS: &str = include_str!("statements.sql");
    // Given a list, the planner may scan the table whatever the hints, and so lock others' rows.
    const REMOVE_AT_ONCE: usize = 1;

    async fn connect(&self) -> sqlx::Result<MySqlConnection> {
        let mut connection = (self.options)().disable_statement_logging().connect().await?;
        let connect = Statements::parse(Self::STATEMENTS).fill("connect", &[]);
        let lax_settings = Self::query(&mut connection, &connect).await?.concat();
        if lax_settings.is_empty() || self.accept_lost_commits {
            return Ok(connection);
        }
        let refusal = format!(
            "a crash of this server can forget a granted lock: set {} to 1, or pass \
             `{ACCEPT_LOST_COMMITS}=true`",
            lax_settings.join(" and ")
        );
        Err(sqlx::Error::Configuration(refusal.into()))
    }

    async fn query(connection: &mut MySqlConnection, sql: &str) -> sqlx::Result<Rows> {
        as_text(sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection).await?)
    }

    fn bytes(hex: &str) -> String {
        format!("x'{hex}'")
    }

    fn setback(error: &dyn DatabaseError) -> Option<Setback> {
        match error.try_downcast_ref::<MySqlDatabaseError>()?.number() {
            1146 => Some(Setback::MissingTable),
            1213 => Some(Setback::Deadlock),
            1205 => Some(Setback::LockTimeout),
            _ => None,
        }
    }
}

fn is_parameter(name: &str) -> bool {
    const NAMES: &str = "sslmode ssl-mode sslca ssl-ca sslcert ssl-cert sslkey ssl-key \
        tls-sni-servername charset collation statement-cache-capacity socket timezone time-zone";
    NAMES.split(' ').any(|known| known == name) || name == ACCEPT_LOST_COMMITS
}
