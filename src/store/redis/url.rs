//! Reads a store URL. Its errors quote a parameter's name at most, since the rest may be a password.

use percent_encoding::percent_decode_str;
use redis::{Client, ConnectionInfo, IntoConnectionInfo, io::tcp::TcpSettings};
use url::Url;

use super::tls::{Tls, TlsFiles};
use crate::store::StoreError;

const SENTINEL_PORT: u16 = 26379;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    #[default]
    Single,
    Sentinel,
    Cluster,
    Redlock,
}

#[derive(Clone, Default)]
pub(super) struct RedisUrl {
    pub(super) kind: Kind,
    /// At least one, each with the credentials and database of the data nodes.
    pub(super) servers: Vec<ConnectionInfo>,
    pub(super) tls: Option<Tls>,
    pub(super) replicas: Option<usize>,
    pub(super) allow_eviction: bool,
    pub(super) service: String,
    pub(super) sentinel_username: Option<String>,
    pub(super) sentinel_password: Option<String>,
}

impl RedisUrl {
    pub(super) fn parse(url: &str) -> Result<Self, StoreError> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let (transport, kind) = match scheme.split_once('+').unwrap_or((&scheme, "")) {
            (transport @ ("redis" | "rediss"), "") => (transport, Kind::Single),
            (transport @ ("redis" | "rediss"), "sentinel") => (transport, Kind::Sentinel),
            (transport @ ("redis" | "rediss"), "cluster") => (transport, Kind::Cluster),
            (transport @ ("redis" | "rediss"), "redlock") => (transport, Kind::Redlock),
            ("redlock", "") => ("redis", Kind::Redlock),
            _ => {
                return Err(invalid(
                    "its scheme is not `redis` or `rediss`, `+sentinel`, `+cluster`",
                ));
            }
        };
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        if tail.contains('#') || path.contains('@') || query.split('&').any(has_stray_at) {
            return Err(invalid("percent-encode any `/`, `?`, `#` or `@` in a password or path"));
        }

        let mut url = Self { kind, ..Self::default() };
        let files = url.read_parameters(query)?;
        if transport == "rediss" {
            url.tls = Some(Tls::load(&files)?);
        } else if files != TlsFiles::default() {
            return Err(invalid("TLS files need `rediss` in place of `redis`"));
        }
        let database = url.read_path(path)?;
        url.read_servers(transport, authority, database)?;
        Ok(url)
    }

    /// A client for one server, with this URL's certificates.
    pub(super) fn client(&self, server: &ConnectionInfo) -> Result<Client, StoreError> {
        match &self.tls {
            Some(tls) => tls.client(server.clone()),
            None => Client::open(server.clone()).map_err(super::error::explain),
        }
    }

    fn read_parameters(&mut self, query: &str) -> Result<TlsFiles, StoreError> {
        let mut files = TlsFiles::default();
        let sentinel = self.kind == Kind::Sentinel;
        // Not form decoding, which would turn a `+` in a password into a space.
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let value = decode(value)?;
            match &*name.to_ascii_lowercase() {
                "replicas" => {
                    let count = value.parse().map_err(|_| invalid("`replicas` is not a number"))?;
                    self.replicas = Some(count);
                }
                "allow_eviction" => {
                    let allow = value.to_ascii_lowercase().parse();
                    self.allow_eviction =
                        allow.map_err(|_| invalid("`allow_eviction` is not `true` or `false`"))?;
                }
                "tls_ca" => files.ca = Some(value),
                "tls_cert" => files.cert = Some(value),
                "tls_key" => files.key = Some(value),
                "sentinel_username" if sentinel => self.sentinel_username = Some(value),
                "sentinel_password" if sentinel => self.sentinel_password = Some(value),
                _ if self.sentinel_password.is_some() => {
                    return Err(invalid(
                        "an unknown parameter follows `sentinel_password` (write `&` as `%26`)",
                    ));
                }
                _ if query.contains('@') || !name.chars().all(is_in_names) => {
                    return Err(invalid("it has an unknown parameter, or an unencoded password"));
                }
                _ => return Err(invalid(&format!("it has the unknown parameter `{name}`"))),
            }
        }
        Ok(files)
    }

    /// Returns the part that names the database.
    fn read_path<'a>(&mut self, path: &'a str) -> Result<&'a str, StoreError> {
        let path = path.trim_matches('/');
        if self.kind != Kind::Sentinel {
            return Ok(path);
        }
        let (service, database) = path.split_once('/').unwrap_or((path, ""));
        if service.is_empty() {
            return Err(invalid("the service's name must follow the sentinels, as in `/mymaster`"));
        }
        self.service = decode(service)?;
        Ok(database)
    }

    fn read_servers(
        &mut self,
        transport: &str,
        authority: &str,
        database: &str,
    ) -> Result<(), StoreError> {
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        for host in hosts.split(',').map(str::trim) {
            let mut url = Url::parse(&format!("{transport}://{credentials}{host}/{database}"))
                .map_err(|cause| invalid(&cause.to_string()))?;
            if self.kind == Kind::Sentinel && url.port().is_none() {
                url.set_port(Some(SENTINEL_PORT)).map_err(|()| invalid("it names no host"))?;
            }
            let server = url.into_connection_info().map_err(|cause| invalid(&cause.to_string()))?;
            self.servers.push(server.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
        }
        if self.kind == Kind::Single && self.servers.len() > 1 {
            return Err(invalid(
                "several hosts need `redis+sentinel`, `redis+cluster` or `redlock`",
            ));
        }
        Ok(())
    }
}

/// An `@` after the hosts may be the end of a password that was cut short at a `?`.
fn has_stray_at(parameter: &str) -> bool {
    let name = parameter.split_once('=').unwrap_or_default().0.to_ascii_lowercase();
    parameter.contains('@') && !matches!(&*name, "sentinel_username" | "sentinel_password")
}

fn is_in_names(character: char) -> bool {
    character.is_ascii_alphabetic() || matches!(character, '_' | '-')
}

fn decode(text: &str) -> Result<String, StoreError> {
    let text = percent_decode_str(text).decode_utf8();
    Ok(text.map_err(|_| invalid("it holds text that is not UTF-8"))?.into_owned())
}

fn invalid(reason: &str) -> StoreError {
    StoreError::permanent(format!("invalid Redis URL: {reason}"))
}

#[cfg(not(all(feature = "redis-tls", feature = "redis-sentinel", feature = "redis-cluster")))]
pub(super) fn missing_feature(feature: &str) -> StoreError {
    StoreError::permanent(format!("this URL needs tower-lock's cargo feature `{feature}`"))
}
