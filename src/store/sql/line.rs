//! The stored form of a key: its name, and its claims as text, one to a line.

use std::fmt::Write;

use crate::store::{Claim, Ledger, MAX_NAME_LEN, StoreError};

/// A key's name as lower-case hexadecimal digits, which sort as the name's bytes do.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Name(pub(super) String);

impl Name {
    pub(super) fn new(name: &str) -> Result<Self, StoreError> {
        // MySQL may cut a longer name short, which would make two keys one.
        if name.len() > MAX_NAME_LEN {
            return Err(StoreError::permanent(format!("a name is over {MAX_NAME_LEN} bytes long")));
        }
        Ok(Self(to_hex(name)))
    }
}

pub(super) fn to_hex(text: &str) -> String {
    let digits = text.bytes().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

pub(super) fn from_hex(digits: &str) -> Option<String> {
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    String::from_utf8((0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?).ok()
}

/// A key's row, as it was read.
pub(super) struct Line {
    pub(super) claims: String,
    /// When the last of the claims ends.
    pub(super) expires: u64,
    /// The database's clock, in microseconds.
    pub(super) now: u64,
    /// The highest grant number that any key has had.
    pub(super) last_grant: u64,
}

impl Line {
    pub(super) fn parse(columns: Vec<String>) -> Result<(Name, Self), StoreError> {
        let [name, claims, expires, now, last_grant] =
            columns.try_into().expect("the `read` statement has five columns");
        // The columns are signed, and nothing that is read here lies before 1970.
        let number = |text: String| match text.parse::<i64>() {
            Ok(number) => Ok(number.max(0).unsigned_abs()),
            Err(error) => {
                Err(StoreError::permanent("a lock table has a bad number").with_source(error))
            }
        };
        let (expires, now, last_grant) = (number(expires)?, number(now)?, number(last_grant)?);
        Ok((Name(name), Self { claims, expires, now, last_grant }))
    }

    pub(super) fn ledger(&self) -> Result<Ledger, StoreError> {
        if self.expires <= self.now {
            return Ok(Ledger::default());
        }
        self.claims.lines().map(parse_claim).collect::<Option<_>>().ok_or_else(|| {
            StoreError::permanent("the key's row in `tower_lock_keys` holds something not a claim")
        })
    }
}

/// Writes only letters, digits, hyphens and white space, so the text needs no escaping.
pub(super) fn format_claims(ledger: &Ledger) -> String {
    let mut text = String::new();
    for Claim { id, mode, expires, grant } in ledger.claims() {
        let _ = match grant {
            Some(grant) => writeln!(text, "{id} {mode} {expires} {grant}"),
            None => writeln!(text, "{id} {mode} {expires} -"),
        };
    }
    text
}

fn parse_claim(text: &str) -> Option<Claim> {
    let mut fields = text.splitn(4, ' ');
    Some(Claim {
        id: fields.next()?.parse().ok()?,
        mode: fields.next()?.parse().ok()?,
        expires: fields.next()?.parse().ok()?,
        grant: match fields.next()? {
            "-" => None,
            grant => Some(grant.parse().ok()?),
        },
    })
}
