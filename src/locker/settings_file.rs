//! Reads [`Settings`] through serde.

use std::time::Duration;

use humantime_serde::Serde;
use serde::{Deserialize, Deserializer, de::Error as _};

use super::{Lease, Settings, Wait};
use crate::store::Capabilities;

type Span = Serde<Duration>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    prefix: Option<String>,
    owner: Option<String>,
    lease: Option<Span>,
    #[serde(default)]
    fixed_lease: bool,
    max_hold: Option<Span>,
    expected_hold: Option<Span>,
    wait: Option<Span>,
    attempts: Option<Attempts>,
    max_waiters_per_key: Option<usize>,
    max_waiters: Option<usize>,
    store_timeout: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Attempts {
    count: std::num::NonZeroU32,
    min_pause: Span,
    max_pause: Span,
}

impl Fields {
    fn lease(&self) -> Lease {
        let length = self.lease.map_or(Lease::default().length(), Serde::into_inner);
        let lease = if self.fixed_lease { Lease::fixed(length) } else { Lease::renewing(length) };
        let lease = self.max_hold.map_or(lease, |limit| lease.max_hold(*limit));
        self.expected_hold.map_or(lease, |expected| lease.expected_hold(*expected))
    }

    fn wait(&self) -> Result<Wait, &'static str> {
        match (self.wait, &self.attempts) {
            (None, None) => Ok(Wait::default()),
            (Some(limit), None) => Ok(Wait::up_to(*limit)),
            (None, Some(Attempts { count, min_pause, max_pause })) => (**min_pause <= **max_pause)
                .then(|| Wait::attempts(count.get(), **min_pause..=**max_pause))
                .ok_or("`attempts.min_pause` is longer than `attempts.max_pause`"),
            (Some(_), Some(_)) => Err("give `wait` or `attempts`, not both"),
        }
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Most formats do not say which field a bad value was in.
        let fields: Fields =
            serde_path_to_error::deserialize(deserializer).map_err(D::Error::custom)?;
        let base = Settings::new().lease(fields.lease());
        let base = base.wait(fields.wait().map_err(D::Error::custom)?);
        let timeout = fields.store_timeout.map_or(base.store_timeout, Serde::into_inner);
        let settings = Settings {
            prefix: fields.prefix.unwrap_or(base.prefix),
            owner: fields.owner.unwrap_or(base.owner),
            max_waiters_per_key: fields.max_waiters_per_key.unwrap_or(base.max_waiters_per_key),
            max_waiters: fields.max_waiters.unwrap_or(base.max_waiters),
            ..base
        };
        let settings = settings.store_timeout(timeout);
        settings.validate(&Capabilities::default()).map_err(D::Error::custom)?;
        Ok(settings)
    }
}
