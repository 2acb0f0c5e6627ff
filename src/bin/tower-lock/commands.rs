//! What each command asks of the store.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
};

use tower_lock::{Error, Locker, store::KeyReport};

use crate::{names, table};

/// What a command found or did.
pub enum Answer {
    Keys { prefix: String, keys: Vec<KeyReport> },
    Key(KeyReport),
    Released { name: String, claims: usize },
    Guarantees(Vec<String>),
}

/// Why a command has no answer.
pub struct Failure {
    pub message: String,
    pub status: u8,
}

impl Failure {
    pub const NOT_RELEASED: u8 = 1;
    pub const MISTAKE: u8 = 2;
    pub const UNAVAILABLE: u8 = 3;

    fn not_released(why: &str) -> Self {
        Self { message: format!("nothing was released: {why}"), status: Self::NOT_RELEASED }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::InvalidKey(_) | Error::InvalidSettings(_) => Self::MISTAKE,
            _ => Self::UNAVAILABLE,
        };
        Self { message: error.to_string(), status }
    }
}

pub async fn list(locker: &Locker, prefix: &str) -> Result<Answer, Failure> {
    // Pages come in the store's own order, and may repeat a key.
    let (mut keys, mut cursor) = (BTreeMap::new(), None);
    loop {
        let page = locker.list(cursor.as_deref()).await?;
        keys.extend(page.items.into_iter().map(|key| (key.name.clone(), key)));
        cursor = page.next;
        if cursor.is_none() {
            let keys = keys.into_values().collect();
            return Ok(Answer::Keys { prefix: prefix.to_owned(), keys });
        }
    }
}

pub async fn release(locker: &Locker, seen: KeyReport, yes: bool) -> Result<Answer, Failure> {
    if seen.holders.is_empty() {
        return Ok(Answer::Released { name: seen.name, claims: 0 });
    }
    let key = names::key_called(&seen.name);
    if !yes && io::stdin().is_terminal() {
        if !is_confirmed(&seen).unwrap_or(false) {
            return Err(Failure::not_released("the answer was not `y`"));
        }
        if has_new_holder(&seen, &locker.describe(&key).await?) {
            return Err(Failure::not_released("the key has changed hands since it was shown"));
        }
    }
    Ok(Answer::Released { claims: locker.force_release(key).await?, name: seen.name })
}

pub async fn check(locker: &Locker) -> Result<Answer, Failure> {
    locker.health().await?;
    Ok(Answer::Guarantees(locker.guarantees().await?))
}

fn is_confirmed(key: &KeyReport) -> io::Result<bool> {
    let warning = "The next holder may enter while this work still runs.";
    write!(io::stderr(), "{}\n{warning} Release it? [y/N] ", table::of([key]))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// A person may take minutes to answer, and agreed to end only the holds that they saw.
fn has_new_holder(before: &KeyReport, now: &KeyReport) -> bool {
    !now.holders.iter().all(|holder| {
        (before.holders.iter()).any(|seen| {
            seen.holder.instance == holder.holder.instance && seen.held_for <= holder.held_for
        })
    })
}
