//! Reads a database URL as the program's own driver does.

use sqlx::ConnectOptions;
use url::Url;

use crate::store::{StoreError, plumbing::StoreUrl};

/// A name this few edits from one that matters is taken for a misspelling of it.
const SLIPS: usize = 2;

/// Gives the driver's options, and the value of the store's `own` parameter.
///
/// Providers add parameters for other drivers, which sqlx ignores. So does this, except for what
/// looks like a misspelling of `own` or of `sslmode`.
pub(super) fn parse<O: ConnectOptions>(
    text: &str,
    schemes: &[&str],
    own: &str,
    is_for_driver: fn(&str) -> bool,
) -> Result<(O, Option<String>), StoreError> {
    let checked = StoreUrl::parse(text, schemes)?;
    let unreadable = || checked.invalid("the driver cannot read it");
    let given = Url::parse(text.trim()).map_err(|error| unreadable().with_source(error))?;
    let (mut url, mut own_value) = (given.clone(), None);
    url.set_query(None);
    let mut follows_password = false;
    for (name, value) in given.query_pairs() {
        let name = name.to_ascii_lowercase();
        let slips = |from: &str| strsim::osa_distance(&letters(&name), &letters(from));
        if slips(own) == 0 {
            own_value = Some(value.into_owned());
        } else if slips("sslmode") == 0 {
            url.query_pairs_mut().append_pair("sslmode", &value);
        } else if is_for_driver(&name) {
            url.query_pairs_mut().append_pair(&name, &value);
        } else if slips(own) <= SLIPS {
            return Err(checked.unknown(&name, &format!("is it `{own}`?")));
        } else if slips("sslmode") <= SLIPS && name.starts_with("ss") {
            return Err(checked.unknown(&name, "is it `sslmode`?"));
        } else if value.contains('@') || (follows_password && value.is_empty()) {
            return Err(checked.unknown(&name, "percent-encode any `?` or `&` in a password"));
        } else {
            let name = checked.quote(&name).unwrap_or("(not shown)");
            tracing::warn!(name, "ignoring a parameter of the database's URL, as sqlx does");
        }
        follows_password |= name == "password";
    }
    Ok((O::from_url(&url).map_err(|error| unreadable().with_source(error))?, own_value))
}

fn letters(name: &str) -> String {
    name.replace(['-', '_'], "")
}
