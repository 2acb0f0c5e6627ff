//! The `tower-lock` command, as a process.
#![cfg(feature = "cli")]

mod mistakes;
mod names;
mod releasing;
mod stores;
#[path = "../support/mod.rs"]
mod support;

use std::{env, process::Command, time::Duration};

use serde_json::Value;
use tower_lock::{Locker, Settings};

use crate::support::process::PATIENCE;

fn binary() -> String {
    env::var("CARGO_BIN_EXE_tower-lock").expect("`cargo test` names the binary")
}

#[derive(Debug)]
struct Outcome {
    status: i32,
    out: String,
    err: String,
}

impl Outcome {
    /// Runs a command whose input is not a terminal.
    fn of(command: &mut Command) -> Self {
        let output = command.output().expect("the command runs");
        let text = |bytes| String::from_utf8(bytes).expect("its output is UTF-8");
        let status = output.status.code().expect("no signal ends it");
        Self { status, out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    fn text(self) -> String {
        assert!(self.status == 0 && self.err.is_empty(), "{self:?}");
        self.out
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.text()).expect("the output is JSON")
    }
}

/// `program`, with `url` as the only setting of the command's in its environment.
fn on_store(url: &str, program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("TOWER_LOCK_STORE", url).env_remove("TOWER_LOCK_PREFIX");
    command
}

fn run(url: &str, args: &[&str]) -> Outcome {
    Outcome::of(on_store(url, &binary()).args(args))
}

/// An instance of the service that is being looked at.
async fn service(url: &str, settings: Settings) -> Locker {
    let settings = settings.lease(Duration::from_secs(30)).wait(PATIENCE).store_timeout(PATIENCE);
    settings.connect(url).await.unwrap()
}
