//! From the name that was typed or pasted to the key that it means.

use tower_lock::{Error, Key, Locker, store::KeyReport};

use crate::{commands::Failure, escape};

/// Reports on the key that `typed` means.
///
/// A name in quotes has escapes. Without them it may be a script's exact text, or one whose quotes
/// the shell took, so it is read both ways.
pub async fn find(locker: &Locker, prefix: &str, typed: &str) -> Result<KeyReport, Failure> {
    let describe = async |name: &str| match name.starts_with(prefix) {
        true => locker.describe(key_called(name)).await,
        false if name.len() > Key::MAX_ID_LEN => locker.describe(format!("{prefix}{name}")).await,
        false => locker.describe(name).await,
    };
    if let Some(name) = escape::unquote(typed.trim()) {
        return Ok(describe(&name).await?);
    }
    let exact = describe(typed).await;
    let Some(name) = escape::undo(typed.trim()).filter(|name| name != typed) else {
        return Ok(exact?);
    };
    match (exact, describe(&name).await) {
        (Ok(exact), Ok(unescaped)) if !exact.is_idle() && !unescaped.is_idle() => {
            let message = format!(
                "that could mean {:?} or {:?}: give one of them, so that its quotes get past the shell",
                exact.name, unescaped.name
            );
            Err(Failure { message, status: Failure::MISTAKE })
        }
        (Ok(exact), _) if !exact.is_idle() => Ok(exact),
        (Ok(_) | Err(Error::InvalidKey(_)), unescaped) => Ok(unescaped?),
        (Err(error), _) => Err(error.into()),
    }
}

/// The key with this full name, and no other.
pub fn key_called(name: &str) -> Key {
    // Text that is too long for an id can only be a full name.
    if name.len() > Key::MAX_ID_LEN { name.into() } else { Key::exact("any", name) }
}
