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
    if let Some((name, _)) = url.query_pairs().find(|(name, _)| !is_parameter(name)) {
        return Err(invalid().with_source(format!("unknown parameter `{name}`")));
    }
    Ok((O::from_url(&url).map_err(|error| invalid().with_source(error))?, url))
}
