//! Tells what an error from Redis means, and whether it may pass.

use std::time::Duration;

use redis::{ErrorKind, RedisError, ServerErrorKind, Value};

use crate::store::StoreError;

/// Errors that last until someone acts. Inside a script they arrive as text, worded by version.
const LASTING: &[&str] = &[
    "NOAUTH",
    "WRONGPASS",
    "NOPERM",
    "WRONGTYPE",
    "ACL failure",
    "can't run this command",
    "can't access",
    "unknown command",
    "DB index is out of range",
    "cluster support disabled",
    "not allowed in cluster mode",
    "invalid peer certificate",
];

pub(super) fn explain(cause: RedisError) -> StoreError {
    match cause.kind() {
        ErrorKind::Io => because("the connection to Redis failed", cause),
        _ => because("Redis refused", cause),
    }
}

pub(super) fn because(message: impl Into<String>, cause: RedisError) -> StoreError {
    let misconfigured =
        matches!(cause.kind(), ErrorKind::AuthenticationFailed | ErrorKind::InvalidClientConfig)
            || cause.code() == Some("NOPERM");
    let text = cause.to_string();
    // A server without AUTH or HELLO quotes the command's arguments, and so the password.
    match text.split_once("with args beginning with") {
        Some((harmless, _)) => classify(format!("{}: {harmless}", message.into()), true),
        None => classify(message.into(), misconfigured || is_lasting(&text)).with_source(cause),
    }
}

/// The failure of one operation in a batch.
pub(super) fn in_script(message: &[u8]) -> StoreError {
    let message = String::from_utf8_lossy(message);
    classify(format!("Redis refused: {message}"), is_lasting(&message))
}

pub(super) fn closed(millis: i64) -> StoreError {
    StoreError::transient(format!(
        "Redis lost its data, and grants no lock until old leases have run out in {:?}",
        Duration::from_millis(millis as u64),
    ))
}

pub(super) fn silent() -> StoreError {
    StoreError::transient("Redis did not answer in time")
}

pub(super) fn malformed() -> StoreError {
    StoreError::permanent("the server's reply is not one that Redis gives")
}

pub(super) fn is_unknown_script(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoScript))
}

/// The error, if a script's reply shows that its server has become a replica.
pub(super) fn demotion(reply: &Value) -> Option<RedisError> {
    let says_so = |text: &str| text.contains("read only replica");
    let demoted = match reply {
        Value::ServerError(error) => error.details().is_some_and(says_so),
        Value::Array(items) => items.iter().any(|item| {
            matches!(item, Value::BulkString(text) if str::from_utf8(text).is_ok_and(says_so))
        }),
        _ => false,
    };
    demoted.then(|| (ServerErrorKind::ReadOnly.into(), "the server has become a replica").into())
}

fn is_lasting(message: &str) -> bool {
    LASTING.iter().any(|sign| message.contains(sign))
}

fn classify(message: String, lasting: bool) -> StoreError {
    if lasting { StoreError::permanent(message) } else { StoreError::transient(message) }
}
