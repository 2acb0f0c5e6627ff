//! An instance's note, as JSON: its owner, and the Unix milliseconds at which its claims were granted.
//!
//! Neither store knows when a claim was granted, since only its own instance concludes that.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use crate::store::ClaimId;

/// Younger grants are left out, so that brief holds never change the note.
const LEAST_AGE: Duration = Duration::from_secs(1);
const MOST_GRANTS: usize = 1000;

type Stored = (String, BTreeMap<String, u64>);

pub(super) struct Note(Stored);

impl Note {
    /// Keeps the oldest of `grants`.
    pub fn write(owner: &str, mut grants: Vec<(SystemTime, ClaimId)>) -> String {
        let latest = SystemTime::now() - LEAST_AGE;
        grants.retain(|&(at, _)| at <= latest);
        grants.sort_unstable();
        let millis = |at: SystemTime| {
            at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
        };
        let grants =
            grants.into_iter().take(MOST_GRANTS).map(|(at, claim)| (claim.to_string(), millis(at)));
        let stored: Stored = (owner.into(), grants.collect());
        serde_json::to_string(&stored).expect("text and numbers are JSON")
    }

    pub fn read(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok().map(Self)
    }

    pub fn owner(&self) -> String {
        self.0.0.clone()
    }

    /// By the holder's wall clock and ours.
    pub fn age_of(&self, claim: ClaimId) -> Option<Duration> {
        let granted = Duration::from_millis(*self.0.1.get(&claim.to_string())?);
        Some(SystemTime::UNIX_EPOCH.elapsed().ok()?.saturating_sub(granted))
    }
}
