//! Tells what an error from Redis means, and whether it may pass.

use std::{error::Error, fmt, time::Duration};

use redis::{ErrorKind, RedisError, ServerError, ServerErrorKind, Value};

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
    "Unknown Redis command",
    "unsupported command",
    "DB index is out of range",
    "cluster support disabled",
    "not allowed in cluster mode",
    "invalid peer certificate",
];

/// How a node of a cluster refuses a script a key that it does not serve just now.
const ELSEWHERE: &[&str] = &["non local key", "slot is unstable", "being migrated"];

#[derive(Debug)]
struct Moving;

impl Error for Moving {}

impl fmt::Display for Moving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it is moving to another Redis node")
    }
}

pub fn moving() -> StoreError {
    StoreError::transient("the key's slot is not served").with_source(Moving)
}

/// Whether nothing was done, and another node of the cluster may do it.
pub fn is_moving(error: &StoreError) -> bool {
    error.get_ref().is_some_and(|source| source.is::<Moving>())
}

pub fn explain(cause: RedisError) -> StoreError {
    use ServerErrorKind::{Ask, Moved, TryAgain};
    match cause.kind() {
        ErrorKind::Server(Moved | Ask | TryAgain) => moving(),
        _ if is_elsewhere(&cause.to_string()) => moving(),
        ErrorKind::Io => because("the connection to Redis failed", cause),
        _ => because("Redis refused", cause),
    }
}

pub fn because(message: impl Into<String>, cause: RedisError) -> StoreError {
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
pub fn in_script(message: &[u8]) -> StoreError {
    let message = String::from_utf8_lossy(message);
    if is_elsewhere(&message) {
        return moving();
    }
    classify(format!("Redis refused: {message}"), is_lasting(&message))
}

pub fn closed(millis: i64) -> StoreError {
    StoreError::transient(format!(
        "Redis lost its data, and grants no lock until old leases have run out in {:?}",
        Duration::from_millis(millis as u64),
    ))
}

pub fn malformed() -> StoreError {
    StoreError::permanent("the server's reply is not one that Redis gives")
}

pub fn is_unknown_script(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoScript))
}

/// The error, if a script's reply shows that its server has become a replica.
pub fn demotion(reply: &Value) -> Option<RedisError> {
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

/// Whether a server refuses a script because its keys are in several slots, in whatever words.
pub fn is_across_slots(reply: &Value) -> bool {
    let Value::ServerError(error) = reply else { return false };
    error.to_string().to_ascii_lowercase().replace(' ', "").contains("crossslot")
        || error.details().is_some_and(|text| text.contains("same slot"))
}

/// Whether a server does not offer a command. One that is busy, full or demoted has it all the same.
pub fn is_lacking(refusal: &ServerError) -> bool {
    let passes = |text: &str| text.contains("replica instances") || text.contains("max number");
    matches!(refusal.code(), "ERR" | "NOPERM") && !refusal.details().is_some_and(passes)
}

fn is_elsewhere(message: &str) -> bool {
    ELSEWHERE.iter().any(|sign| message.contains(sign))
}

fn is_lasting(message: &str) -> bool {
    LASTING.iter().any(|sign| message.contains(sign))
}

fn classify(message: String, lasting: bool) -> StoreError {
    if lasting { StoreError::permanent(message) } else { StoreError::transient(message) }
}
