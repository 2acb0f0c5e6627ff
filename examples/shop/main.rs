//! A flash sale that stays right across any number of instances.
//!
//! `cargo run --example shop` needs no server and prints what to try. All the locking is
//! at the top of `shop.rs`.

mod books;
mod cart;
mod page;
mod problem;
mod rush;
mod sandbox;
mod server;
mod shop;
mod sold_out;
mod sqlite;
mod terminal;

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// A flash sale behind tower-lock.
#[derive(Parser)]
#[command(name = "shop", args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(flatten)]
    server: server::ServerArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Sends a crowd of buyers at a sale, then checks the books.
    ///
    /// With no URL it needs no server, and compares three sales: no lock, locked and batched.
    ///
    /// Exits with 0 if the books are right, 1 if they are wrong, and 2 if the rush could not run.
    Rush(terminal::RushArgs),
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .init();

    let outcome = match cli.command {
        Some(Command::Rush(args)) => terminal::rush(args).await,
        None => server::serve(cli.server).await.map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(2)
    })
}
