//! `release` on a terminal, which `script` provides.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use tower_lock::Settings;

use crate::{
    binary, on_store, service,
    support::{
        process::{Process, eventually},
        redis::RedisServer,
    },
};

struct Terminal {
    process: Process,
    screen: tempfile::NamedTempFile,
}

impl Terminal {
    fn run(url: &str, args: &str) -> Self {
        let screen = tempfile::NamedTempFile::new().unwrap();
        let mut command: Command = on_store(url, "script");
        command.env("BINARY", binary()).env("SHELL", "/bin/sh");
        command.args(["-qec", &format!("\"$BINARY\" {args}"), "/dev/null"]);
        command.stdin(Stdio::piped()).stdout(screen.reopen().unwrap());
        Self { process: Process::spawn(&mut command), screen }
    }

    async fn shows(&self, text: &str) {
        eventually(text, async || fs::read_to_string(&self.screen).unwrap().contains(text)).await;
    }

    async fn answer(mut self, line: &str) -> i32 {
        self.shows("Release it? [y/N]").await;
        writeln!(self.process.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.status().await
    }

    async fn status(&mut self) -> i32 {
        eventually("the command ends", async || !self.process.is_running()).await;
        self.process.child.wait().unwrap().code().unwrap()
    }
}

#[tokio::test]
#[ignore = "needs redis-server and script"]
async fn on_a_terminal_it_releases_only_the_hold_that_was_agreed_to() {
    let redis = RedisServer::start().await;
    let url = redis.url();
    let (first, second) =
        (service(&url, Settings::new()).await, service(&url, Settings::new()).await);
    let is_held = async || !first.describe("k").await.unwrap().is_idle();
    let guard = first.lock("k").await.unwrap();

    for refusal in ["", "n"] {
        assert_eq!(Terminal::run(&url, "release k").answer(refusal).await, 1);
        assert!(is_held().await);
    }

    let slow = Terminal::run(&url, "release k");
    slow.shows(&first.instance().to_string()).await;
    guard.release().await.unwrap();
    let _next = second.lock("k").await.unwrap();
    assert_eq!(slow.answer("y").await, 1);
    assert!(is_held().await);

    assert_eq!(Terminal::run(&url, "release k").answer(" Yes").await, 0);
    assert!(!is_held().await);

    let _last = first.lock("k").await.unwrap();
    assert_eq!(Terminal::run(&url, "release k --yes").status().await, 0);
    assert!(!is_held().await);
}
