use std::{fmt, sync::Arc};

use sqlx::{
    AssertSqlSafe, ConnectOptions, MySqlConnection, MySqlPool,
    error::DatabaseError,
    mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlSslMode},
};

use super::{
    connections::Connections,
    dialect::{Dialect, Failure, Rows, Setback, Statements, as_text, store_error},
    operations::SqlStore,
    url,
};
use crate::store::{
    Credentials, StoreError,
    plumbing::{forward_store, tls},
};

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
    /// [`accept-lost-commits`](Self::accept_lost_commits). Others are ignored, as by sqlx.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or misspells `accept-lost-commits` or `ssl-mode`.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        let (options, accept): (MySqlConnectOptions, _) =
            url::parse(url, &["mysql", "mariadb"], ACCEPT_LOST_COMMITS, is_parameter)?;
        let accept = accept.map_or(Ok(false), |value| value.to_lowercase().parse());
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
    pub fn accept_lost_commits(self, accept: bool) -> Self {
        Self(SqlStore::new(MySql { accept_lost_commits: accept, ..self.0.dialect().clone() }))
    }

    /// Logs in with credentials that rotate. Default: those of the URL or the pool.
    ///
    /// A server that checks tokens asks for them in clear text, which is allowed where `ssl-mode`
    /// verifies that server.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self(SqlStore::new(MySql { credentials: Some(credentials), ..self.0.dialect().clone() }))
    }

    fn new(options: impl Fn() -> MySqlConnectOptions + Send + Sync + 'static) -> Self {
        let options = Arc::new(options);
        Self(SqlStore::new(MySql { options, credentials: None, accept_lost_commits: false }))
    }
}

forward_store!(for MySqlStore, |this| this.0);

impl fmt::Debug for MySqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlStore").finish_non_exhaustive()
    }
}

#[derive(Clone)]
struct MySql {
    options: Arc<dyn Fn() -> MySqlConnectOptions + Send + Sync>,
    credentials: Option<Credentials>,
    accept_lost_commits: bool,
}

impl MySql {
    async fn options(&self) -> Result<MySqlConnectOptions, StoreError> {
        let mut options = (self.options)().disable_statement_logging();
        let ssl_mode = options.get_ssl_mode();
        if matches!(ssl_mode, MySqlSslMode::VerifyCa) {
            tls::refuse_two_providers()?;
        }
        if let Some(credentials) = &self.credentials {
            let login = credentials.login().await?;
            let user = login.user.unwrap_or_else(|| options.get_username().into());
            options = options.username(&user).password(&login.password);
            if matches!(ssl_mode, MySqlSslMode::VerifyCa | MySqlSslMode::VerifyIdentity) {
                options = options.enable_cleartext_plugin(true);
            }
        }
        Ok(options)
    }
}

impl Dialect for MySql {
    type Connection = MySqlConnection;

    const NAME: &str = "MySQL";
    const STATEMENTS: &str = include_str!("statements.sql");
    // Given a list, the planner may scan the table whatever the hints, and so lock others' rows.
    const REMOVE_AT_ONCE: usize = 1;

    async fn connect(&self) -> Result<MySqlConnection, StoreError> {
        let mut connection = self.options().await?.connect().await.map_err(store_error::<Self>)?;
        let connect = Statements::parse(Self::STATEMENTS).fill("connect", &[]);
        let lax_settings = Self::query(&mut connection, &connect).await;
        let lax_settings = lax_settings.map_err(store_error::<Self>)?.concat();
        if lax_settings.is_empty() || self.accept_lost_commits {
            return Ok(connection);
        }
        let refusal = format!(
            "a crash of this MySQL server can forget a granted lock: set {} to 1, or pass \
             `{ACCEPT_LOST_COMMITS}=true`",
            lax_settings.join(" and ")
        );
        Err(StoreError::permanent(refusal))
    }

    /// They are in the connection's database, whoever the user is.
    async fn find_tables(_: &Connections<Self>) -> Result<Option<String>, Failure> {
        Ok(Some(String::new()))
    }

    async fn create_tables(connections: &Connections<Self>) -> Result<(), Failure> {
        connections.query(MySqlStore::SCHEMA).await.map(drop)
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
    const NAMES: &str = "sslca ssl-ca sslcert ssl-cert sslkey ssl-key \
        tls-sni-servername charset collation statement-cache-capacity socket timezone time-zone";
    NAMES.split(' ').any(|known| known == name)
}
