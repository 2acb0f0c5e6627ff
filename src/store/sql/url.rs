use sqlx::ConnectOptions;
use url::Url;

use crate::store::StoreError;

/// Reads a database URL. sqlx would ignore a misspelt `sslmode`, so parameters are checked here.
pub(super) fn parse<O: ConnectOptions>(
    url: &str,
    schemes: [&str; 2],
    is_parameter: fn(&str) -> bool,
) -> Result<(O, Url), StoreError> {
    let invalid = || StoreError::permanent(format!("invalid `{}://` URL", schemes[0]));
    let url = Url::parse(url).map_err(|error| invalid().with_source(error))?;
    if !schemes.contains(&url.scheme()) {
        return Err(invalid().with_source("it has another scheme"));
    }
    // A bare `/`, `?` or `#` ends the authority early, and errors would then quote the password.
    if url.path().contains('@')
        || url.fragment().is_some()
        || url.query_pairs().any(|(name, _)| name.contains('@'))
    {
        return Err(invalid().with_source("percent-encode `/`, `?`, `#` and `@` inside its parts"));
    }
    // After a bare `&`, the rest of a password passes for a name.
    let mut after_password = false;
    for (name, _) in url.query_pairs() {
        if !is_parameter(&name) {
            return Err(invalid().with_source(match after_password {
                true => "unknown parameter after `password`: percent-encode any `&` in it".into(),
                false => format!("unknown parameter `{name}`"),
            }));
        }
        after_password |= name == "password";
    }
    Ok((O::from_url(&url).map_err(|error| invalid().with_source(error))?, url))
}
