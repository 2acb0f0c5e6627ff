//! What processes use, as Linux counts it.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use crate::support::process::Server;

/// The CPU time of all the threads of a store's processes.
pub struct CpuMeter {
    processes: Vec<PathBuf>,
    before: HashMap<PathBuf, u64>,
    since: Instant,
}

impl CpuMeter {
    /// Finds each server's processes, PostgreSQL's backends among them, by its own directory.
    pub fn of(servers: &[&Server]) -> Self {
        let homes: Vec<_> = servers.iter().flat_map(|it| it.dir().canonicalize()).collect();
        let is_server = |process: &PathBuf| {
            let dir = fs::read_link(process.join("cwd"));
            dir.is_ok_and(|dir| homes.iter().any(|home| dir.starts_with(home)))
        };
        let processes = entries("/proc".as_ref()).filter(is_server).collect();
        Self { processes, before: HashMap::new(), since: Instant::now() }
    }

    pub fn restart(&mut self) {
        self.before = self.nanos_by_thread();
        self.since = Instant::now();
    }

    /// The average since the restart, or `None` if the store has no process.
    pub fn cores_in_use(&self) -> Option<f64> {
        let elapsed = self.since.elapsed();
        let used = |(thread, nanos): (PathBuf, u64)| {
            nanos.saturating_sub(self.before.get(&thread).copied().unwrap_or_default())
        };
        let nanos: u64 = self.nanos_by_thread().into_iter().map(used).sum();
        (!self.processes.is_empty()).then(|| nanos as f64 / elapsed.as_nanos() as f64)
    }

    fn nanos_by_thread(&self) -> HashMap<PathBuf, u64> {
        let threads = self.processes.iter().flat_map(|process| entries(&process.join("task")));
        let nanos = |thread: PathBuf| {
            let statistics = fs::read_to_string(thread.join("schedstat")).ok()?;
            Some((thread, statistics.split(' ').next()?.parse().ok()?))
        };
        threads.filter_map(nanos).collect()
    }
}

/// The resident memory of this process.
pub fn resident_bytes() -> f64 {
    let kibibytes = proc_field("/proc/self/status", "VmRSS");
    1024.0 * kibibytes.trim_end_matches(" kB").parse::<f64>().expect("Linux reports memory")
}

/// The value on a `name: value` line.
pub fn proc_field(file: &str, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap_or_default();
    let field = text.lines().filter_map(|line| line.split_once(':')).find(|it| it.0.trim() == name);
    field.map_or("unknown", |(_, value)| value.trim()).to_owned()
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
