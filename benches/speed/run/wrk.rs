//! A run over real HTTP: each instance is an axum server in its own process, and wrk asks.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpStream},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use axum::{
    extract::Request,
    middleware::{Next, from_fn},
    response::Response,
    routing::get,
    serve::ListenerExt,
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::{
    Entry,
    contender::Contender,
    fleet::prime,
    handler::Handler,
    load::{Keys, Load, unused_ids},
    runtime,
    stores::{Site, Urls},
    tally::Figures,
    usage::CpuMeter,
};
use crate::{
    child::Job,
    support::process::{Process, temp_dir},
};

/// What a server process is to do.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Orders {
    contender: Contender,
    load: Load,
    urls: Urls,
    first_id: u64,
    witness: PathBuf,
}

pub fn run(entry: &Entry, site: &Site, length: Duration) -> Figures {
    let (dir, load, first_id) = (temp_dir(), entry.load, unused_ids());
    let (urls, witness) = (site.urls.clone(), dir.path().join("witness"));
    let job =
        Job::Serve(Box::new(Orders { contender: entry.contender, load, urls, first_id, witness }));
    let mut servers: Vec<_> = (0..load.instances).map(|_| job.start()).collect();
    let ports: Vec<_> = servers.iter_mut().map(port_of).collect();

    let requests = if load.keys == Keys::Fresh { "fresh" } else { "hot" };
    let figures = ask(&ports, &load, site, length, (requests, first_id));
    entry.check(site, ports.into_iter().map(overlaps_in).sum(), &figures, length);
    figures
}

/// Runs wrk. `wrk.lua` says what the kinds of request are.
pub fn ask(
    ports: &[u16],
    load: &Load,
    site: &Site,
    length: Duration,
    (requests, first_id): (&str, u64),
) -> Figures {
    let dir = temp_dir();
    let script = dir.path().join("wrk.lua");
    fs::write(&script, include_str!("wrk.lua")).expect("the script is written");
    let mut wrk = Command::new("wrk");
    wrk.args([format!("-t{}", load.instances), format!("-c{}", load.clients)]);
    wrk.args([&format!("-d{}s", length.as_secs()), "--timeout", "30s", "-s"]).arg(script);
    wrk.args([&format!("http://127.0.0.1:{}", ports[0]), "--", &first_id.to_string()]);
    wrk.arg(requests);
    wrk.args(ports.iter().map(u16::to_string));
    let mut cpu = CpuMeter::of(&site.servers());
    cpu.restart();
    let output =
        wrk.output().expect("wrk runs: install Debian's package `wrk`, or run scripts/test");
    let cores = cpu.cores_in_use();

    let report = String::from_utf8_lossy(&output.stdout);
    let figures = serde_json::from_str(report.lines().last().unwrap_or_default());
    let mut figures: Figures =
        figures.unwrap_or_else(|_| panic!("wrk: {}", String::from_utf8_lossy(&output.stderr)));
    figures.charge(cores);
    figures
}

/// Prints its port once it is ready, and serves until it is killed.
pub fn serve(Orders { contender, load, urls, first_id, witness }: Orders) {
    let witness = File::create(witness).expect("the witness opens");
    runtime().block_on(async {
        let books = urls.open_books(contender, 1).await;
        let handler = Handler::new(&load, first_id, Some(witness), books);
        let lock = contender.connect(&load, &urls).await;
        prime(&lock, &load).await;
        let mut router = lock.router(handler.clone());
        if urls.books.is_some() && matches!(contender, Contender::Peer(_)) {
            router = router.layer(from_fn(outlive_the_connection));
        }
        let router = router.route("/overlaps", get(async move || handler.overlaps().to_string()));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a port is free");
        println!("{}", listener.local_addr().expect("the listener has an address").port());
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        axum::serve(listener, router).await.expect("the server runs");
    });
}

/// When wrk hangs up, a peer would otherwise give up its lock under a write that it has sent.
async fn outlive_the_connection(request: Request, next: Next) -> Response {
    tokio::spawn(next.run(request)).await.expect("no request panics")
}

fn port_of(server: &mut Process) -> u16 {
    let output = BufReader::new(server.child.stdout.as_mut().expect("the output is piped"));
    let port = output.lines().next().and_then(|line| line.ok()?.parse().ok());
    port.expect("the server starts")
}

fn overlaps_in(port: u16) -> u64 {
    let mut answer = String::new();
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).expect("the server listens");
    socket.write_all(b"GET /overlaps HTTP/1.0\r\n\r\n").expect("the server reads");
    socket.read_to_string(&mut answer).expect("the server answers");
    answer.lines().last().and_then(|count| count.parse().ok()).expect("the answer is a count")
}
