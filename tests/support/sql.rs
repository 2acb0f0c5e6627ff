//! PostgreSQL, PgBouncer and MariaDB servers, each in a directory of its own.
//!
//! With `TOWER_LOCK_MYSQLD` set to the path of Oracle's `mysqld`, that stands in for MariaDB.

use std::{
    env, fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use sqlx::{AssertSqlSafe, ColumnIndex, Connection, Decode, MySqlConnection, PgConnection, Row};

use super::process::{Server, eventually, free_port, temp_dir, user_id};
use super::redis_topologies::Certificates;

/// PostgreSQL and PgBouncer refuse to run as root, so root runs them as `nobody`.
const NOBODY: u32 = 65534;

const POSTGRES_ACCESS: &str = "host all postgres 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    MySql,
}

/// A server with an empty database and an administrator who needs no password. It offers TLS under
/// the private authority in [`ca_file`](Self::ca_file).
pub struct Database {
    pub kind: Kind,
    pub server: Server,
}

impl Database {
    pub async fn start(kind: Kind) -> Self {
        let (dir, port) = (temp_dir(), free_port());
        write_certificates(dir.path());
        let command = match kind {
            Kind::Postgres => install_postgres(dir.path(), port).await,
            Kind::MySql => install_mysql(dir.path(), port).await,
        };
        let database = Self { kind, server: Server::start(command, dir, port).await };
        database.ready().await;
        database
    }

    /// The administrator's URL, without TLS.
    pub fn url(&self) -> String {
        self.url_at(self.server.port())
    }

    /// The same through a proxy or a pooler.
    pub fn url_at(&self, port: u16) -> String {
        match self.kind {
            Kind::Postgres => {
                format!("postgres://postgres@127.0.0.1:{port}/postgres?sslmode=disable")
            }
            Kind::MySql => format!("mysql://root@127.0.0.1:{port}/shop?sslmode=disabled"),
        }
    }

    /// A URL for `user:password`, over TLS that trusts only the authority in `ca_file`.
    pub fn tls_url(&self, credentials: &str, ca_file: &Path) -> String {
        let (scheme, database, mode) = match self.kind {
            Kind::Postgres => ("postgres", "postgres", "verify-full"),
            Kind::MySql => ("mysql", "shop", "verify_identity"),
        };
        let (address, ca_file) = (self.server.address(), ca_file.display());
        format!("{scheme}://{credentials}@{address}/{database}?ssl-mode={mode}&ssl-ca={ca_file}")
    }

    pub fn ca_file(&self) -> PathBuf {
        self.server.dir().join("ca.pem")
    }

    pub async fn session(&self) -> Session {
        let mut session = Session::open(&self.url()).await.expect("the administrator connects");
        if self.kind == Kind::Postgres {
            session.run("SET search_path = tower_lock, public").await;
        }
        session
    }

    /// Runs statements in a new session, and gives the first column of each row.
    pub async fn run(&self, sql: &str) -> Vec<String> {
        self.session().await.run(sql).await
    }

    /// The number that a query gives.
    pub async fn number(&self, sql: &str) -> u64 {
        self.run(sql).await[0].parse().expect("the query gives a number")
    }

    /// How many keys have a row. An owner's row has a name that starts above all text.
    pub async fn keys(&self) -> u64 {
        let above_text = if self.kind == Kind::Postgres { r"'\xff'" } else { "x'ff'" };
        self.number(&format!("SELECT count(*) FROM tower_lock_keys WHERE name < {above_text}"))
            .await
    }

    /// Crashes the server, starts it again and waits until it has recovered.
    pub async fn restart(&self) {
        self.crash();
        self.server.restart().await;
        self.ready().await;
    }

    /// Ends the server without letting it write anything more.
    pub fn crash(&self) {
        if self.kind == Kind::Postgres {
            // This is a crash to PostgreSQL too, but unlike SIGKILL it leaks no shared memory.
            self.server.signal(Signal::SIGQUIT);
            self.server.thaw();
            let deadline = Instant::now() + Duration::from_secs(10);
            while self.server.is_running() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.server.kill();
    }

    /// Starts PgBouncer in transaction mode in front of this server.
    pub async fn pgbouncer(&self) -> Server {
        let (dir, port) = (temp_dir(), free_port());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n\
             max_client_conn = 500\nserver_login_retry = 1\n",
            self.server.port()
        );
        fs::write(dir.path().join("pgbouncer.ini"), settings).expect("the settings are written");
        let mut command = unprivileged("pgbouncer", dir.path());
        command.arg("pgbouncer.ini");
        Server::start(command, dir, port).await
    }

    async fn ready(&self) {
        eventually("the database answers", async || {
            assert!(self.server.is_running(), "the database ended before it answered");
            Session::open(&self.url()).await.is_ok()
        })
        .await;
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.crash();
    }
}

/// One connection, to either kind of database.
pub enum Session {
    Postgres(PgConnection),
    MySql(MySqlConnection),
}

impl Session {
    pub async fn open(url: &str) -> sqlx::Result<Self> {
        Ok(if url.starts_with("postgres") {
            Self::Postgres(PgConnection::connect(url).await?)
        } else {
            Self::MySql(MySqlConnection::connect(url).await?)
        })
    }

    /// Runs statements, and gives the first column of each row.
    pub async fn run(&mut self, sql: &str) -> Vec<String> {
        let query = sqlx::raw_sql(AssertSqlSafe(sql));
        let column = match self {
            Self::Postgres(connection) => query.fetch_all(connection).await.and_then(first_column),
            Self::MySql(connection) => query.fetch_all(connection).await.and_then(first_column),
        };
        column.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }
}

fn first_column<R: Row>(rows: Vec<R>) -> sqlx::Result<Vec<String>>
where
    usize: ColumnIndex<R>,
    String: for<'r> Decode<'r, R::Database>,
{
    rows.iter().map(|row| row.try_get_unchecked(0)).collect()
}

/// Writes a new authority's `ca.pem`, and `server.pem` and `server.key` for 127.0.0.1.
pub fn write_certificates(dir: &Path) {
    let certificates = Certificates::new();
    for (from, to) in [("ca", "ca.pem"), ("cert", "server.pem"), ("key", "server.key")] {
        fs::copy(certificates.path(from), dir.join(to)).unwrap();
    }
    fs::set_permissions(dir.join("server.key"), fs::Permissions::from_mode(0o600)).unwrap();
}

async fn install_postgres(dir: &Path, port: u16) -> Command {
    let mut initdb = unprivileged("initdb", dir);
    initdb.args(["-D", "data", "-U", "postgres", "--no-sync", "--no-locale", "-E", "UTF8"]);
    run_to_end(initdb).await;
    fs::write(dir.join("data/pg_hba.conf"), POSTGRES_ACCESS).expect("the access rules are written");

    let mut command = unprivileged("postgres", dir);
    command.args(["-D", "data", "-h", "127.0.0.1", "-p", &port.to_string(), "-k", ""]);
    command.args(["--ssl=on", "--ssl_cert_file=../server.pem", "--ssl_key_file=../server.key"]);
    command.args(["--max_connections=400", "--shared_buffers=32MB"]);
    command.args(["--dynamic_shared_memory_type=mmap", "--recovery_init_sync_method=syncfs"]);
    command
}

async fn install_mysql(dir: &Path, port: u16) -> Command {
    let at = |option: &str, file: &str| format!("--{option}={}", dir.join(file).display());
    let in_dir = |program: &str, log_size: &str| {
        let mut command = unprivileged(program, dir);
        command.args(["--no-defaults", &at("datadir", "data"), &at("tmpdir", ""), log_size]);
        command
    };
    fs::write(dir.join("init.sql"), "CREATE DATABASE IF NOT EXISTS shop;\n").unwrap();
    let mut command = if let Ok(mysqld) = env::var("TOWER_LOCK_MYSQLD") {
        let mut install = in_dir(&mysqld, "--innodb-redo-log-capacity=32M");
        install.arg("--initialize-insecure");
        run_to_end(install).await;
        let mut command = in_dir(&mysqld, "--innodb-redo-log-capacity=32M");
        command.arg("--mysqlx=OFF");
        command
    } else {
        let mut install = in_dir("mariadb-install-db", "--innodb-log-file-size=16M");
        install.args(["--auth-root-authentication-method=normal", "--skip-test-db"]);
        install.arg("--innodb-flush-log-at-trx-commit=0");
        run_to_end(install).await;
        in_dir("mariadbd", "--innodb-log-file-size=16M")
    };
    command.args(["--bind-address=127.0.0.1", &format!("--port={port}"), "--max-connections=400"]);
    command.args([at("socket", "socket"), at("init-file", "init.sql")]);
    command.args([at("ssl-cert", "server.pem"), at("ssl-key", "server.key")]);
    command
}

async fn run_to_end(command: Command) {
    let program = command.get_program().to_owned();
    let output = tokio::process::Command::from(command).output().await;
    let output = output.unwrap_or_else(|error| {
        panic!("cannot run {program:?}, which scripts/test installs: {error}")
    });
    assert!(output.status.success(), "{program:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A command that runs in `dir`, as a user other than root who owns what is there.
fn unprivileged(program: &str, dir: &Path) -> Command {
    let mut command = Command::new(locate(program));
    command.current_dir(dir);
    if user_id() == 0 {
        let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        for path in files.chain([dir.to_owned()]) {
            chown(path, Some(NOBODY), Some(NOBODY)).expect("root can give files away");
        }
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// Looks on `PATH`, then where Debian keeps servers.
fn locate(program: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(versions.map(|version| version.path().join("bin")))
        .chain(["/usr/sbin".into()])
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
        .unwrap_or_else(|| program.into())
}
