//! Reads `scheme://user:password@host:port,host:port/path?name=value`.
//!
//! A bare `/`, `?`, `#` or `&` cuts a password short, and the rest of it then passes for a host, a
//! path or a parameter. So errors quote a parameter's name at most, and only where it cannot be that.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::store::StoreError;

#[derive(Clone)]
pub(in crate::store) struct StoreUrl {
    /// In lower case.
    pub scheme: String,
    /// Decoded, and never empty.
    pub user: Option<String>,
    /// Decoded.
    pub password: Option<String>,
    /// As written: empty, or from its first slash. See [`decode`](Self::decode).
    pub path: String,
    /// In order. Names are in lower case, and values decoded. A `+` stays one.
    pub parameters: Vec<(String, String)>,
    hosts: String,
}

/// Displayed as `host:port`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::store) struct Server {
    /// An IPv6 address keeps its brackets.
    pub host: String,
    pub port: u16,
}

impl StoreUrl {
    /// Reads a URL that has one of `schemes`.
    pub fn parse(text: &str, schemes: &[&str]) -> Result<Self, StoreError> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if !schemes.contains(&&*scheme) {
            let schemes = schemes.join("://`, `");
            return Err(StoreError::permanent(format!("the URL must start with `{schemes}://`")));
        }
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').map_or((login, None), |(u, p)| (u, Some(p)));
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));

        // In `host:1?name=x@y`, the host and port may be a user and the start of a password.
        let may_be_login = login.is_empty() && hosts.contains(':') && path.is_empty();
        let (hosts, path, parameters) = (hosts.into(), path.into(), Vec::new());
        let mut url = Self { scheme, user: None, password: None, path, parameters, hosts };
        let is_cut_short = |(name, value): (&str, &str)| {
            name.contains('@') || (value.contains('@') && may_be_login && !is_login(name))
        };
        if tail.contains('#') || url.path.contains('@') || pairs.clone().any(is_cut_short) {
            return Err(url.invalid("percent-encode any `/`, `?`, `#` or `@` inside its parts"));
        }
        url.user = Some(url.decode(user)?).filter(|user| !user.is_empty());
        url.password = password.map(|password| url.decode(password)).transpose()?;
        for (name, value) in pairs {
            url.parameters.push((url.decode(name)?.to_ascii_lowercase(), url.decode(value)?));
        }
        Ok(url)
    }

    /// At least one server.
    pub fn servers(&self, default_port: u16) -> Result<Vec<Server>, StoreError> {
        let server = |text: &str| {
            let url = Url::parse(&format!("server://{}", text.trim()))
                .map_err(|error| self.invalid("it has an invalid server").with_source(error))?;
            let host = url.host_str().ok_or_else(|| self.invalid("it lacks a host"))?;
            Ok(Server { host: host.into(), port: url.port().unwrap_or(default_port) })
        };
        self.hosts.split(',').map(server).collect()
    }

    /// Reads a parameter's value in any letter case. `expected` is such as "a number".
    pub fn value<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, StoreError> {
        let value = self.text(name).map(|value| value.to_ascii_lowercase().parse());
        value.transpose().map_err(|_| self.invalid(&format!("`{name}` must be {expected}")))
    }

    /// A parameter's value. The last one counts.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.parameters.iter().rfind(|(given, _)| given == name).map(|(_, value)| &**value)
    }

    /// Fails on the first parameter that is not `known`.
    pub fn allow_only(&self, known: &[&str]) -> Result<(), StoreError> {
        match self.parameters.iter().find(|(name, _)| !known.contains(&&**name)) {
            Some((name, _)) => Err(self.unknown(name, &format!("known: {}", known.join(", ")))),
            None => Ok(()),
        }
    }

    /// The error for a parameter that the store does not take.
    pub fn unknown(&self, name: &str, hint: &str) -> StoreError {
        self.invalid(&match (self.quote(name), self.password_before(name)) {
            (Some(name), _) => format!("unknown parameter `{name}` ({hint})"),
            (None, Some(secret)) => {
                format!("unknown parameter after `{secret}`: percent-encode any `&` in it as `%26`")
            }
            (None, None) => format!("unknown parameter ({hint})"),
        })
    }

    /// A parameter's name, unless it may be part of a password.
    pub fn quote<'a>(&self, name: &'a str) -> Option<&'a str> {
        let is_in_names = |it: char| it.is_ascii_alphanumeric() || "_-.[]".contains(it);
        let has_at = self.parameters.iter().any(|(_, value)| value.contains('@'));
        let is_safe = !has_at && self.password_before(name).is_none();
        (is_safe && name.chars().all(is_in_names)).then_some(name)
    }

    fn password_before(&self, name: &str) -> Option<&str> {
        let names = self.parameters.iter().map(|(given, _)| &**given);
        names.take_while(|given| *given != name).find(|given| given.ends_with("password"))
    }

    pub fn decode(&self, part: &str) -> Result<String, StoreError> {
        let text = percent_decode_str(part).decode_utf8();
        Ok(text.map_err(|_| self.invalid("it has an escape that is not UTF-8"))?.into_owned())
    }

    /// An error about this URL. `reason` must quote nothing from it.
    pub fn invalid(&self, reason: &str) -> StoreError {
        StoreError::permanent(format!("invalid `{}://` URL: {reason}", self.scheme))
    }
}

fn is_login(parameter: &str) -> bool {
    let parameter = parameter.to_ascii_lowercase();
    ["user", "username", "pass", "password"].iter().any(|end| parameter.ends_with(end))
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_decoded_and_a_plus_stays() {
        let text = " X://a%40b:p+%2F@w@one, [::1]:7/r%20?TLS=True&password=c+d@e ";
        let url = StoreUrl::parse(text, &["x"]).unwrap();
        assert_eq!((url.user.as_deref(), url.password.as_deref()), (Some("a@b"), Some("p+/@w")));
        let servers: Vec<_> = url.servers(1).unwrap().iter().map(Server::to_string).collect();
        assert_eq!(servers, ["one:1", "[::1]:7"]);
        assert_eq!(url.decode(&url.path).unwrap(), "/r ");
        assert_eq!(url.value("tls", "a flag").unwrap(), Some(true));
        assert_eq!(url.text("password"), Some("c+d@e"));
    }

    #[test]
    fn no_error_quotes_a_password_that_was_cut_short() {
        for text in [
            "x://u:1/secret@h",
            "x://u:1?secret@h",
            "x://u:1?secret=2@h",
            "x://u:1@2?secret=2@h",
            "x://u:1#secret@h",
            "x://h?password=1&secret",
            "x://u:secret",
            "u:secret@x://h",
        ] {
            let read = StoreUrl::parse(text, &["x"])
                .and_then(|url| url.allow_only(&["password"]).and(url.servers(1)));
            assert!(!read.unwrap_err().to_string().contains("secret"), "{text}");
        }
    }
}
