//! The URL of a cluster: `scheme://user:password@host:port,host:port/root?parameters`.

use std::{fmt, fs};

use crate::store::{
    Credentials, FENCES_PER_GRANT, StoreError,
    plumbing::{Server, StoreUrl},
};

/// Leaves half of all fences for the store's own counter.
const FENCE_FLOOR_LIMIT: u64 = 1 << 62;
const PARAMETERS: &[&str] = &["fence_floor", "tls", "tls_ca", "tls_cert", "tls_key"];

#[derive(Clone)]
pub(in crate::store) struct Cluster {
    /// Each as `host:port`.
    pub servers: Vec<String>,
    /// The path that everything is kept under, with no slash at its end.
    pub root: String,
    pub credentials: Option<Credentials>,
    user: Option<String>,
    password: Option<String>,
    /// The grant number that the `fence_floor` parameter stands for, or zero.
    pub floor: u64,
    pub tls: bool,
    ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

impl Cluster {
    pub fn parse(url: &str, scheme: &str, default_port: u16) -> Result<Self, StoreError> {
        let url = StoreUrl::parse(url, &[scheme])?;
        let servers = url.servers(default_port)?.iter().map(Server::to_string).collect();
        let root = match url.decode(&url.path)?.trim_end_matches('/') {
            "" => "/tower-lock".into(),
            root => root.into(),
        };
        if url.user.is_some() != url.password.is_some() {
            return Err(url.invalid("it needs both parts of `user:password@`"));
        }
        url.allow_only(PARAMETERS)?;
        let floor = match url.value("fence_floor", "a whole number")?.unwrap_or(0) {
            fence @ 0..FENCE_FLOOR_LIMIT => fence / FENCES_PER_GRANT,
            _ => return Err(url.invalid("`fence_floor` must be below 2^62")),
        };
        let [ca, cert, key] =
            ["tls_ca", "tls_cert", "tls_key"].map(|it| url.text(it).map(String::from));
        if cert.is_some() != key.is_some() {
            return Err(url.invalid("`tls_cert` and `tls_key` go together"));
        }
        let has_files = ca.is_some() || cert.is_some();
        let tls = url.value("tls", "`true` or `false`")?.unwrap_or(has_files);
        if has_files && !tls {
            return Err(url.invalid("it names certificates but says `tls=false`"));
        }
        let StoreUrl { user, password, .. } = url;
        Ok(Self { servers, root, credentials: None, user, password, floor, tls, ca, cert, key })
    }

    /// The user and password for a new connection.
    pub async fn login(&self) -> Result<Option<(String, String)>, StoreError> {
        let Some(credentials) = &self.credentials else {
            return Ok(self.user.clone().zip(self.password.clone()));
        };
        let login = credentials.login().await?;
        let user = login.user.or_else(|| self.user.clone());
        let user = user.ok_or_else(|| StoreError::permanent("the credentials name no user"))?;
        Ok(Some((user, login.password)))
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
