//! The URL of a cluster: `scheme://user:password@host:port,host:port/root?parameters`.

use std::{fmt, fs};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::store::{FENCES_PER_GRANT, StoreError};

/// Leaves half of all fences for the store's own counter.
const FENCE_FLOOR_LIMIT: u64 = 1 << 62;
const PARAMETERS: &str = "fence_floor, tls, tls_ca, tls_cert, tls_key";

#[derive(Clone, Default)]
pub(in crate::store) struct Cluster {
    /// Each as `host:port`.
    pub servers: Vec<String>,
    /// The path that everything is kept under, with no slash at its end.
    pub root: String,
    /// User and password.
    pub login: Option<(String, String)>,
    /// The grant number that the `fence_floor` parameter stands for, or zero.
    pub floor: u64,
    pub tls: bool,
    ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

impl Cluster {
    pub fn parse(url: &str, scheme: &str, default_port: u16) -> Result<Self, StoreError> {
        let invalid = |what: &str| StoreError::permanent(format!("the {scheme} URL {what}"));
        let rest = match url.trim().split_once("://") {
            Some((given, rest)) if given.eq_ignore_ascii_case(scheme) => rest,
            _ => return Err(invalid(&format!("must start with `{scheme}://`"))),
        };
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // Otherwise part of a password would pass for a host, a path or a parameter, and be shown.
        if tail.contains(['@', '#']) {
            return Err(invalid("has `/`, `?`, `#` or `@` out of place: percent-encode it"));
        }
        let (login, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        let decode = |text| match percent_decode_str(text).decode_utf8() {
            Ok(text) => Ok(text.into_owned()),
            Err(_) => Err(invalid("has an escape that is not UTF-8")),
        };

        let mut cluster = Self::default();
        for server in servers.split(',') {
            let server = Url::parse(&format!("{scheme}://{}", server.trim()))
                .map_err(|error| invalid("has an invalid server").with_source(error))?;
            let host = server.host_str().ok_or_else(|| invalid("lacks a host"))?;
            cluster.servers.push(format!("{host}:{}", server.port().unwrap_or(default_port)));
        }
        cluster.root = match decode(path)?.trim_end_matches('/') {
            "" => "/tower-lock".into(),
            root => root.into(),
        };
        cluster.login = match login.split_once(':') {
            Some((user, password)) if !user.is_empty() => Some((decode(user)?, decode(password)?)),
            None if login.is_empty() => None,
            _ => return Err(invalid("needs both parts of `user:password@`")),
        };

        let mut tls = None;
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "fence_floor" => match value.parse() {
                    Ok(fence @ 0..FENCE_FLOOR_LIMIT) => cluster.floor = fence / FENCES_PER_GRANT,
                    _ => return Err(invalid("needs a `fence_floor` from 0 to below 2^62")),
                },
                "tls" => match value.to_ascii_lowercase().parse() {
                    Ok(wanted) => tls = Some(wanted),
                    Err(_) => return Err(invalid("needs `tls` to be `true` or `false`")),
                },
                "tls_ca" => cluster.ca = Some(value.into()),
                "tls_cert" => cluster.cert = Some(value.into()),
                "tls_key" => cluster.key = Some(value.into()),
                _ => {
                    let what = format!("has the unknown parameter `{name}` (known: {PARAMETERS})");
                    return Err(invalid(&what));
                }
            }
        }
        if cluster.cert.is_some() != cluster.key.is_some() {
            return Err(invalid("needs `tls_cert` and `tls_key` together"));
        }
        let has_files = cluster.ca.is_some() || cluster.cert.is_some();
        if has_files && tls == Some(false) {
            return Err(invalid("names certificates but says `tls=false`"));
        }
        cluster.tls = tls.unwrap_or(has_files);
        Ok(cluster)
    }

    /// The private CA, as PEM. Read for each connection, so that files can be replaced.
    pub fn ca(&self) -> Result<Option<String>, StoreError> {
        read("tls_ca", &self.ca)
    }

    /// The client's certificate and key, as PEM.
    pub fn identity(&self) -> Result<Option<(String, String)>, StoreError> {
        Ok(read("tls_cert", &self.cert)?.zip(read("tls_key", &self.key)?))
    }

    /// Where the floors that instances were given are kept, each as the name of a child.
    pub fn floors(&self) -> String {
        format!("{}/fence.floor", self.root)
    }
}

fn read(parameter: &str, path: &Option<String>) -> Result<Option<String>, StoreError> {
    let failed = |error| {
        StoreError::permanent(format!("cannot read the `{parameter}` file")).with_source(error)
    };
    path.as_ref().map(fs::read_to_string).transpose().map_err(failed)
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster")
            .field("servers", &self.servers)
            .field("root", &self.root)
            .field("tls", &self.tls)
            .finish_non_exhaustive()
    }
}
