//! A `redis-server` from `PATH`, with no persistence unless asked for.

use std::{ops::Deref, process::Command};

use redis::{Client, FromRedisValue, RedisResult, aio::MultiplexedConnection};

use super::{
    process::{PATIENCE, Server, free_port, temp_dir},
    proxy::Proxy,
};

/// Dereferences to its [`Server`], which can be killed, frozen and restarted.
pub struct RedisServer {
    server: Server,
    client: Client,
}

impl RedisServer {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts with more arguments, such as `["--requirepass", "secret"]`.
    pub async fn start_with(args: &[&str]) -> Self {
        Self::start_configured("", args).await
    }

    /// Starts from a configuration file that the server may rewrite, as a sentinel must.
    pub async fn start_configured(config: &str, args: &[&str]) -> Self {
        let port = free_port();
        let password = args.iter().skip_while(|&&arg| arg != "--requirepass").nth(1);
        let client = Client::open(url_at(port, password.copied())).expect("a valid URL");
        Self::launch(port, &format!("port {port}\n{config}"), args, client).await
    }

    /// Starts a server that `config` has listen on `port`, and that `client` can reach.
    pub async fn launch(port: u16, config: &str, args: &[&str], client: Client) -> Self {
        let dir = temp_dir();
        let file = dir.path().join("redis.conf");
        let config = format!("bind 127.0.0.1\nsave \"\"\n{config}\n");
        std::fs::write(&file, config).expect("the configuration is written");
        let mut command = Command::new("redis-server");
        command.arg(file).args(args);
        Self { server: Server::start(command, dir, port).await, client }
    }

    /// The URL, with the password if `--requirepass` gave one.
    pub fn url(&self) -> String {
        url_at(self.port(), self.password())
    }

    /// A new proxy in front of this server, and the URL that leads through it.
    pub fn proxied(&self) -> (Proxy, String) {
        let proxy = Proxy::start(self.port());
        let url = url_at(proxy.port(), self.password());
        (proxy, url)
    }

    pub async fn connection(&self) -> RedisResult<MultiplexedConnection> {
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        self.client.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Runs a command on a new connection, such as `["GET", "key"]`.
    pub async fn try_query<T: FromRedisValue>(&self, command: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(command).query_async(&mut self.connection().await?).await
    }

    /// Runs a command that must succeed.
    pub async fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        self.try_query(command).await.unwrap_or_else(|error| panic!("{command:?}: {error}"))
    }

    /// Runs a command that must succeed, and whose reply does not matter.
    pub async fn run(&self, command: &[&str]) {
        self.query::<redis::Value>(command).await;
    }

    /// One field of `INFO`, such as `role`.
    pub async fn info(&self, field: &str) -> Option<String> {
        self.query::<redis::InfoDict>(&["INFO", "everything"]).await.get(field)
    }

    fn password(&self) -> Option<&str> {
        self.client.get_connection_info().redis_settings().password()
    }
}

fn url_at(port: u16, password: Option<&str>) -> String {
    let mut url = url::Url::parse(&format!("redis://127.0.0.1:{port}")).expect("a valid URL");
    url.set_password(password).expect("the URL has a host");
    url.into()
}

impl Deref for RedisServer {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
