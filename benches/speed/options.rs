//! The command line.

use std::time::Duration;

use clap::Parser;

use crate::groups::{HEADLINES, SOAK};

const USUAL_SECONDS: f64 = 0.25;
const QUICK_SECONDS: f64 = 0.13;

/// Measures tower-lock beside its peers.
#[derive(Clone, Default, Parser)]
pub struct Options {
    /// Groups or rows to run. Without any, all but the soak.
    pub names: Vec<String>,
    /// The length of one run, which slow rows multiply [default: 0.25; for the soak, 600].
    #[arg(long, value_parser = seconds)]
    pub seconds: Option<Duration>,
    /// How many runs each median is taken from.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub runs: u16,
    /// Runs only the contenders with this name, or whose name starts with it and a comma.
    #[arg(long)]
    pub contender: Option<String>,
    /// Runs the headline rows, briefly.
    #[arg(long, conflicts_with = "names")]
    pub quick: bool,
    /// Rewrites the figures of these rows in docs/, and redraws the chart.
    #[arg(long, conflicts_with_all = ["quick", "contender"])]
    pub write: bool,
    /// Lists the groups and rows.
    #[arg(long)]
    pub list: bool,
    #[arg(long, hide = true)]
    pub child: Option<String>,
    #[arg(long = "bench", hide = true)]
    _from_cargo: bool,
}

impl Options {
    /// Checks the names against each known `(group, row)`.
    pub fn check(&self, known: &[(&str, String)]) -> Result<(), String> {
        for name in &self.names {
            if !known.iter().any(|(group, row)| group == name || row == name) {
                return Err(format!("no group or row is called `{name}`: see --list"));
            }
        }
        if self.write && self.runs < 3 {
            return Err("--write needs at least three runs".to_owned());
        }
        Ok(())
    }

    pub fn wants_row(&self, group: &str, row: &str) -> bool {
        match &self.names[..] {
            [] if self.quick => HEADLINES.contains(&row),
            [] => group != SOAK,
            names => names.iter().any(|name| name == group || name == row),
        }
    }

    pub fn wants_contender(&self, name: &str) -> bool {
        self.contender.as_ref().is_none_or(|wanted| {
            name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with(','))
        })
    }

    pub fn run_length(&self) -> Duration {
        let usual = if self.quick { QUICK_SECONDS } else { USUAL_SECONDS };
        self.seconds.unwrap_or(Duration::from_secs_f64(usual))
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let length = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    length.filter(|length| !length.is_zero()).ok_or("not a number of seconds above 0")
}
