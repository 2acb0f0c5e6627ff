//! `tower-lock`: shows who holds the keys in a store, and frees one that is stuck.

mod args;
mod commands;
mod escape;
mod json;
mod names;
mod table;

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
    time::Duration,
};

use tower_lock::{Error, Settings};

use crate::{
    args::{Args, Command},
    commands::{Answer, Failure},
};

/// Longer than a service would wait, since the first call also connects.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = match Args::from_command_line() {
        Ok(args) => args,
        Err(mistake) => return complain(&mistake, Failure::MISTAKE),
    };
    let answer = match run(&args).await {
        Ok(answer) => answer,
        Err(failure) => return complain(&[format!("error: {}", failure.message)], failure.status),
    };
    let text = if args.json { json::line(&answer) } else { table::text(&answer) };
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` may have seen enough.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            complain(&[format!("error: cannot write the answer: {error}")], Failure::UNAVAILABLE)
        }
        _ if matches!(answer, Answer::Released { claims: 0, .. }) => Failure::NOT_RELEASED.into(),
        _ => ExitCode::SUCCESS,
    }
}

async fn run(args: &Args) -> Result<Answer, Failure> {
    let url = args.store.as_deref().filter(|url| !url.is_empty()).ok_or_else(|| {
        Error::InvalidSettings("name the store with `--store URL` or TOWER_LOCK_STORE".to_owned())
    })?;
    // Lazily, so that a store which cannot grant locks now can still be looked at.
    let settings = Settings::new().prefix(&args.prefix).store_timeout(STORE_TIMEOUT);
    let locker = settings.connect_lazy(url)?;
    let find = async |name| names::find(&locker, &args.prefix, name).await;
    match &args.command {
        Command::List => commands::list(&locker, &args.prefix).await,
        Command::Inspect { name } => find(name).await.map(Answer::Key),
        Command::Release { name, yes } => commands::release(&locker, find(name).await?, *yes).await,
        Command::Check => commands::check(&locker).await,
    }
}

fn complain(lines: &[String], status: u8) -> ExitCode {
    for line in lines {
        let _ = writeln!(io::stderr(), "{}", escape::sentence(line));
    }
    status.into()
}
