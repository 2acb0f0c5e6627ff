//! Measures tower-lock beside its peers. docs/benchmarks.md gives the method and the figures.
//!
//! `groups` says what is measured, `row` and `run` measure it, `peers` holds the other locks,
//! `scenarios` holds what needs a process of its own, and `report` prints and publishes.

mod bench;
mod child;
mod groups;
mod options;
mod peers;
mod report;
mod row;
mod run;
mod scenarios;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::{process::ExitCode, time::Instant};

use clap::Parser;

use crate::{bench::Bench, options::Options};

fn main() -> ExitCode {
    // `cargo test --all-targets` runs this program too, without the flag that `cargo bench` adds.
    if !std::env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let options = Options::parse();
    run::sleeper::sharpen_timers();
    if let Some(job) = &options.child {
        child::run(job);
        return ExitCode::SUCCESS;
    }

    let known = Bench::catalogue();
    if options.list {
        known.iter().for_each(|(group, row)| println!("{group:<12}{row}"));
        return ExitCode::SUCCESS;
    }
    if let Err(problem) = options.check(&known) {
        eprintln!("{problem}");
        return ExitCode::FAILURE;
    }

    let started = Instant::now();
    let mut bench = Bench::new(options);
    groups::ALL.iter().for_each(|group| bench.run(group));
    let succeeded = bench.summarise();
    println!("\nIn all: {:.0?}.", started.elapsed());
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
