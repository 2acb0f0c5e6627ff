//! The conditions that figures are measured under.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::Command,
    thread,
    time::Instant,
};

use super::units::time;
use crate::run::{network::Network, stores::Link, tally::median, usage::proc_field};

pub fn describe() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let cpu = proc_field("/proc/cpuinfo", "model name");
    let (linux, rust) = (version("uname", "-r"), version("rustc", "--version"));
    let redis = version("redis-server", "--version");
    let (rlock, rslock) = (locked_version("rlock"), locked_version("rslock"));
    let round_trip = time(round_trip().expect("the network carries an echo"));
    let build = if cfg!(debug_assertions) { " **This build is not optimised.**" } else { "" };
    format!(
        "{cores} cores ({cpu}), Linux {linux}, Rust {rust}, Redis {redis}, rlock {rlock}, \
         rslock {rslock}. A round trip over the network took {round_trip}.{build}"
    )
}

fn version(program: &str, flag: &str) -> String {
    let output = Command::new(program).arg(flag).output().map(|it| it.stdout).unwrap_or_default();
    version_in(&String::from_utf8_lossy(&output))
}

/// The first number with a dot in it.
fn version_in(text: &str) -> String {
    let mut numbers = text.split(|letter: char| letter != '.' && !letter.is_ascii_digit());
    numbers.find(|it| it.trim_matches('.').contains('.')).unwrap_or("unknown").to_owned()
}

fn locked_version(package: &str) -> String {
    let lock = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.lock"));
    let lock = lock.unwrap_or_default();
    version_in(lock.split_once(&format!("name = \"{package}\"\n")).unwrap_or_default().1)
}

/// The median time that one byte takes to an echo server and back.
fn round_trip() -> io::Result<Option<f64>> {
    let echo = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let delay = Link::Network.delay().unwrap_or_default();
    let network = Network::start(&[echo.local_addr()?.port()], delay)?;
    thread::spawn(move || {
        echo.accept().and_then(|(socket, _)| io::copy(&mut &socket, &mut &socket))
    });
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, network.ports[0]))?;
    let trips = (0..200).map(|_| {
        let start = Instant::now();
        socket.write_all(&[0])?;
        socket.read_exact(&mut [0])?;
        Ok(start.elapsed().as_secs_f64())
    });
    Ok(median(trips.collect::<io::Result<Vec<_>>>()?))
}
