//! Child processes that never outlive their test, and ports that no other test takes.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, TcpStream},
    ops::Range,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};
use parking_lot::Mutex;
use tempfile::TempDir;

/// How long a test waits for something that must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_mins(1);

const POLL: Duration = Duration::from_millis(20);

/// With the bus offset added these are still below the ephemeral range, so that no outgoing
/// connection takes one.
const PORTS: Range<u16> = 12_000..22_000;
const CLUSTER_BUS_OFFSET: u16 = 10_000;

/// Waits until `condition` holds, and panics with `what` if it never does.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        assert!(Instant::now() < deadline, "waited {PATIENCE:?} in vain until {what}");
        tokio::time::sleep(POLL).await;
    }
}

/// A loopback port that stays reserved, with its Redis Cluster bus port, until this process ends.
pub fn free_port() -> u16 {
    static RESERVATIONS: Mutex<Vec<File>> = Mutex::new(Vec::new());

    let locks = std::env::temp_dir().join(format!("tower-lock-ports-{}", user_id()));
    fs::create_dir_all(&locks).expect("the temporary directory is writable");
    for port in std::iter::repeat_with(|| fastrand::u16(PORTS)).take(PORTS.len()) {
        let lock = File::create(locks.join(port.to_string())).expect("a port's lock file opens");
        if lock.try_lock().is_ok()
            && !is_listening(port)
            && !is_listening(port + CLUSTER_BUS_OFFSET)
        {
            RESERVATIONS.lock().push(lock);
            return port;
        }
    }
    panic!("no port in {PORTS:?} is free");
}

/// Whether anything accepts connections on a loopback port.
pub fn is_listening(port: u16) -> bool {
    TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), Duration::from_secs(1)).is_ok()
}

/// A directory that is removed on drop.
pub fn temp_dir() -> TempDir {
    TempDir::with_prefix("tower-lock-").expect("the temporary directory is writable")
}

/// The user that the tests run as.
pub fn user_id() -> u32 {
    temp_dir().path().metadata().expect("a new directory has an owner").uid()
}

/// A child process. It is killed on drop, and also when this process dies without unwinding.
pub struct Process {
    pub child: Child,
    /// A shell that kills the child when its input, a pipe from this process, closes.
    warden: Child,
    frozen: bool,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("cannot run {:?}, which scripts/test installs: {error}", command.get_program())
        });
        let warden = Command::new("sh")
            .args(["-c", "read _; kill -KILL $0", &child.id().to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("sh runs");
        Self { child, warden, frozen: false }
    }

    /// Signals the process and its descendants, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if !self.is_running() {
            return;
        }
        let pid = Pid::from_raw(self.child.id() as i32);
        signal_tree(pid, signal);
        if signal == Signal::SIGSTOP && !self.frozen {
            // Its other threads run on until the one that got the signal is scheduled.
            let _ = waitpid(pid, Some(WaitPidFlag::WUNTRACED));
        }
        self.frozen = signal == Signal::SIGSTOP || self.frozen && signal != Signal::SIGCONT;
    }

    pub fn freeze(&mut self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&mut self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn is_running(&mut self) -> bool {
        let running = matches!(self.child.try_wait(), Ok(None));
        if !running {
            // The child's id is free now, and may go to a stranger.
            let _ = self.warden.kill();
        }
        running
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Frozen first, so that it cannot replace the descendants as they die.
        self.freeze();
        self.signal(Signal::SIGKILL);
        let _ = self.warden.kill();
        let _ = self.warden.wait();
        let _ = self.child.wait();
    }
}

/// Walks the tree because a process group would miss PostgreSQL's backends, which leave theirs.
fn signal_tree(root: Pid, signal: Signal) {
    let parents: Vec<_> = (fs::read_dir("/proc").into_iter().flatten().flatten())
        .filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?;
            Some((Pid::from_raw(pid), Pid::from_raw(parent)))
        })
        .collect();
    let mut pending = vec![root];
    while let Some(pid) = pending.pop() {
        let _ = kill(pid, signal);
        pending.extend(parents.iter().filter(|(_, parent)| *parent == pid).map(|(child, _)| child));
    }
}

/// A server that runs in a directory of its own. Its log is shown if the test fails.
pub struct Server {
    process: Mutex<Option<Process>>,
    command: Mutex<Command>,
    port: u16,
    dir: TempDir,
}

impl Server {
    /// Runs `command` in `dir`, and waits until it listens on `port`.
    pub async fn start(command: Command, dir: TempDir, port: u16) -> Self {
        let server = Self::spawn(command, dir, port);
        server.listening().await;
        server
    }

    /// Does not wait, for the members of a cluster that have to start together.
    pub fn spawn(mut command: Command, dir: TempDir, port: u16) -> Self {
        let log = File::options().create(true).append(true).open(dir.path().join("output.log"));
        let log = log.expect("the server's log opens");
        let errors = log.try_clone().expect("the server's log opens");
        command.current_dir(&dir).stdin(Stdio::null()).stdout(log).stderr(errors);
        let process = Process::spawn(&mut command);
        Self { process: Mutex::new(Some(process)), command: Mutex::new(command), port, dir }
    }

    pub async fn listening(&self) {
        eventually("the server listens", async || {
            assert!(self.is_running(), "the server ended before it listened");
            is_listening(self.port)
        })
        .await;
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// All that the server has printed, over all its restarts.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.dir().join("output.log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn is_running(&self) -> bool {
        self.process.lock().as_mut().is_some_and(Process::is_running)
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(process) = self.process.lock().as_mut() {
            process.signal(signal);
        }
    }

    /// Stops the server with its sockets open.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Ends the server as a crash would. Its directory stays.
    pub fn kill(&self) {
        *self.process.lock() = None;
    }

    /// Kills the server if it runs, and starts it again on the same port and directory.
    pub async fn restart(&self) {
        self.kill();
        eventually("the port is free again", async || !is_listening(self.port)).await;
        *self.process.lock() = Some(Process::spawn(&mut self.command.lock()));
        self.listening().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- {:?} on {}\n{tail}", self.command.lock().get_program(), self.port);
        }
    }
}
