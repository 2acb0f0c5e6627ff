//! Reads a Redis URL: every one that the redis crate takes, and those of the other topologies.

use redis::RedisConnectionInfo;

use super::{Address, Dialer, tls::Tls};
use crate::store::{StoreError, plumbing::StoreUrl};

const PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

const TLS_FILES: [&str; 3] = ["tls_ca", "tls_cert", "tls_key"];
const SENTINEL_LOGIN: [&str; 2] = ["sentinel_username", "sentinel_password"];
/// The last two are for other clients that share the URL: every policy of eviction is safe here,
/// and every server speaks RESP2.
const OTHERS: [&str; 3] = ["replicas", "allow_eviction", "protocol"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Single,
    Sentinel,
    Cluster,
    Redlock,
}

#[derive(Clone)]
pub struct RedisUrl {
    pub kind: Kind,
    /// At least one.
    pub addresses: Vec<Address>,
    /// For the data nodes.
    pub dialer: Dialer,
    pub replicas: Option<usize>,
    /// Under Sentinel: the service's name, and how to log in to the sentinels.
    pub service: String,
    pub sentinel_login: RedisConnectionInfo,
}

impl RedisUrl {
    /// Every scheme, those of Redlock included.
    pub const SCHEMES: &[&str] = &[
        "redis",
        "rediss",
        "valkey",
        "valkeys",
        "unix",
        "redis+unix",
        "valkey+unix",
        "redis+sentinel",
        "rediss+sentinel",
        "redis+cluster",
        "rediss+cluster",
        "redlock",
        "redis+redlock",
        "rediss+redlock",
    ];

    pub fn parse(text: &str) -> Result<Self, StoreError> {
        let text = match text.trim().split_once(":/") {
            // A socket's URL needs no empty host.
            Some((scheme, path)) if scheme.ends_with("unix") && !path.starts_with('/') => {
                &format!("{scheme}:///{path}")
            }
            _ => text.trim(),
        };
        let (text, insecure) =
            text.strip_suffix("#insecure").map_or((text, false), |it| (it, true));
        let url = StoreUrl::parse(text, Self::SCHEMES)?;
        let (transport, topology) =
            url.scheme.split_once('+').unwrap_or((&url.scheme, &url.scheme));
        let kind = match topology {
            "sentinel" => Kind::Sentinel,
            "cluster" => Kind::Cluster,
            "redlock" => Kind::Redlock,
            _ => Kind::Single,
        };
        let is_secure = matches!(transport, "rediss" | "valkeys");
        if !is_secure && TLS_FILES.iter().any(|name| url.text(name).is_some()) {
            return Err(url.invalid("TLS files need `rediss` in place of `redis`"));
        }

        let path = url.path.trim_matches('/');
        let (service, database) = match kind {
            Kind::Sentinel => path.split_once('/').unwrap_or((path, "")),
            _ => ("", path),
        };
        if kind == Kind::Sentinel && service.is_empty() {
            return Err(
                url.invalid("the service's name must follow the sentinels, as in `/mymaster`")
            );
        }

        let (addresses, settings, tls);
        if topology == "unix" {
            check_parameters(&url, kind, &["db", "user", "pass"])?;
            (addresses, tls) = (vec![Address::Unix(url.decode(&url.path)?.into())], None);
            let database = read_database(&url, url.text("db").unwrap_or_default())?;
            settings = login(url.text("user"), url.text("pass")).set_db(database);
        } else {
            check_parameters(
                &url,
                kind,
                if kind == Kind::Sentinel { &SENTINEL_LOGIN } else { &[] },
            )?;
            let servers = url.servers(if kind == Kind::Sentinel { SENTINEL_PORT } else { PORT })?;
            tls = is_secure.then(|| Tls::load(&url, &servers, insecure)).transpose()?;
            addresses = servers.into_iter().map(Address::Tcp).collect();
            let database = read_database(&url, database)?;
            settings = login(url.user.as_deref(), url.password.as_deref()).set_db(database);
        }
        if kind == Kind::Single && addresses.len() > 1 {
            return Err(
                url.invalid("several hosts need `redis+sentinel`, `redis+cluster` or `redlock`")
            );
        }
        Ok(Self {
            kind,
            addresses,
            dialer: Dialer { settings, credentials: None, tls },
            replicas: url.value("replicas", "a number")?,
            service: url.decode(service)?,
            sentinel_login: login(url.text(SENTINEL_LOGIN[0]), url.text(SENTINEL_LOGIN[1])),
        })
    }
}

/// A plain URL is often shared with another client, whose parameters are passed over. One that
/// looks like ours is taken for a misspelling.
fn check_parameters(url: &StoreUrl, kind: Kind, particular: &[&str]) -> Result<(), StoreError> {
    let known = [&OTHERS, &TLS_FILES, particular].concat();
    let Err(unknown) = url.allow_only(&known) else { return Ok(()) };
    let looks_like_ours = |name: &str| {
        let mut ours = TLS_FILES.iter().chain(&SENTINEL_LOGIN).chain(&OTHERS[..1]);
        ours.any(|our| name.starts_with(&our[..3]) || name.ends_with(&our[2..]))
    };
    let mut strangers =
        url.parameters.iter().map(|(name, _)| &**name).filter(|it| !known.contains(it));
    match strangers.find(|name| looks_like_ours(name)) {
        None if kind == Kind::Single => tracing::warn!(%unknown, "a URL parameter is passed over"),
        None => return Err(unknown),
        Some(name) => return Err(url.unknown(name, "is it misspelt?")),
    }
    Ok(())
}

fn read_database(url: &StoreUrl, text: &str) -> Result<i64, StoreError> {
    let number = if text.is_empty() { Ok(0) } else { text.parse() };
    number.map_err(|_| url.invalid("the database must be a number"))
}

fn login(user: Option<&str>, password: Option<&str>) -> RedisConnectionInfo {
    // Some plans bill each command, and some proxies know no CLIENT.
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(user) = user {
        login = login.set_username(user);
    }
    match password.filter(|password| !password.is_empty()) {
        Some(password) => login.set_password(password),
        None => login,
    }
}
