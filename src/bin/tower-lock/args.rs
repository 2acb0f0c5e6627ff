//! The command line.

use std::env;

use clap::{Parser, Subcommand};

const EXIT_CODES: &str = "\
Exit codes:
  0  Done
  1  `release` freed nothing
  2  A mistake in the command or the URL
  3  The store could not be reached, or failed";

/// Shows who holds the keys in a lock store, and frees one that is stuck.
#[derive(Parser)]
#[command(name = "tower-lock", version, after_help = EXIT_CODES)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    /// The store, as the service names it. Other users can see a flag, so a password is safer in
    /// the variable
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "TOWER_LOCK_STORE",
        hide_env_values = true
    )]
    pub store: Option<String>,
    /// What the service's keys start with
    #[arg(long, global = true, env = "TOWER_LOCK_PREFIX", default_value = "lock:")]
    pub prefix: String,
    /// Print one line of JSON in place of a table
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the keys in use, and their holders
    List,
    /// Show who holds one key
    Inspect {
        /// `order:7`, or a full name as `list` or a log shows it
        name: String,
    },
    /// Take a key away from its holders. On a terminal it asks first
    Release {
        /// `order:7`, or a full name as `list` or a log shows it
        name: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Check that the store can keep locks, and say what it guarantees as it is set up
    Check,
}

impl Args {
    /// Exits after `--help` and `--version`. The error is the lines that explain a mistake.
    pub fn from_command_line() -> Result<Self, Vec<String>> {
        Self::try_parse().map_err(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            without_urls(error.to_string()).lines().map(str::to_owned).collect()
        })
    }
}

/// The parser quotes an argument that is out of place, which may be a URL with a password.
fn without_urls(mut message: String) -> String {
    for argument in env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        let flag_and_value = argument.split_once('=').filter(|(flag, _)| flag.starts_with('-'));
        let parts = flag_and_value.map_or([&*argument, ""], <[&str; 2]>::from);
        for url in parts.into_iter().filter(|part| part.contains("://") || part.contains('@')) {
            message = message.replace(url, "<URL>");
        }
    }
    message
}
