//! Runs this program again, for the jobs that need a process of their own.

use std::{
    env,
    io::read_to_string,
    process::{Command, Stdio},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{
    run::wrk,
    scenarios::{holds, overload, soak},
    support::process::Process,
};

#[derive(Debug, Deserialize, Serialize)]
pub enum Job {
    Serve(Box<wrk::Orders>),
    Holds { count: usize, locked: bool },
    Overload,
    Soak(Duration),
}

impl Job {
    pub fn start(&self) -> Process {
        let mut command = Command::new(env::current_exe().expect("this program has a path"));
        command.args(["--bench", "--child", &json!(self).to_string()]);
        Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()))
    }

    /// Runs the job to its end, and reads its findings.
    pub fn findings<T: DeserializeOwned>(&self) -> T {
        let mut process = self.start();
        let output = read_to_string(process.child.stdout.take().expect("the output is piped"));
        let findings = serde_json::from_str(&output.expect("the output is text"));
        findings.unwrap_or_else(|_| panic!("the process for {self:?} failed: see its errors above"))
    }
}

/// The child's side.
pub fn run(job: &str) {
    let findings = match serde_json::from_str(job).expect("the parent wrote the job") {
        Job::Serve(orders) => return wrk::serve(*orders),
        Job::Holds { count, locked } => json!(holds::run(count, locked)),
        Job::Overload => json!(overload::run()),
        Job::Soak(length) => json!(soak::run(length)),
    };
    println!("{findings}");
}
