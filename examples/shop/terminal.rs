//! The `rush` subcommand: a rush at running shops, with progress and a summary.

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use axum::{body::Body, http::Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};
use url::Url;

use crate::rush::{self, Instance, Outcome, Plan, Report};

#[derive(clap::Args)]
pub struct RushArgs {
    /// The shops, which must share one --db. Buyers go to each in turn.
    #[arg(value_name = "URL", default_value = "http://127.0.0.1:3000")]
    #[arg(value_delimiter = ',', value_parser = origin)]
    instances: Vec<String>,
    #[command(flatten)]
    plan: Plan,
}

pub async fn rush(RushArgs { instances, plan }: RushArgs) -> Result<ExitCode, BoxError> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new())
        .build::<_, Body>(connector)
        .map_response(|response: Response<_>| response.map(Body::new))
        .map_err(BoxError::from);
    let service = BoxCloneSyncService::new(client);
    let instances: Vec<_> = instances
        .into_iter()
        .map(|origin| Instance { name: origin.clone(), origin, service: service.clone() })
        .collect();

    let report = rush::run(&instances, plan, |done| progress(done, plan.buyers as usize)).await?;
    summarise(&report);
    Ok(if report.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn origin(text: &str) -> Result<String, &'static str> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "http");
    Ok(url.ok_or("expected a URL such as http://127.0.0.1:3000")?.origin().ascii_serialization())
}

/// Redraws one line on a terminal, and writes a line for each quarter to anything else.
fn progress(done: usize, total: usize) {
    const WIDTH: usize = 40;
    let (steps, end) = if stderr().is_terminal() { (WIDTH, '\r') } else { (4, '\n') };
    if done * steps / total > (done - 1) * steps / total {
        let bar = "#".repeat(done * WIDTH / total);
        let end = if done == total { '\n' } else { end };
        eprint!("[{bar:WIDTH$}] {done} of {total} buyers answered{end}");
    }
}

fn summarise(report: &Report) {
    let Report { instances, stock, books, elapsed_ms, visits, faults } = report;
    let width = instances.iter().map(String::len).max().unwrap_or_default();
    println!("\n{:width$}    bought  sold out   refused   unknown", "instance");
    for (index, name) in instances.iter().enumerate() {
        print!("{name:width$}");
        for outcome in [Outcome::Bought, Outcome::SoldOut, Outcome::Refused, Outcome::Unknown] {
            let served = visits.iter().filter(|v| v.instance == index && v.outcome == outcome);
            print!("{:10}", served.count());
        }
        println!();
    }

    let mut waits: Vec<_> = visits.iter().map(|visit| visit.waited_ms).collect();
    waits.sort_by(f64::total_cmp);
    let [median, p99, longest] = [50, 99, 100].map(|rank| waits[(waits.len() - 1) * rank / 100]);
    println!("\n{} buyers in {elapsed_ms:.0} ms", visits.len());
    println!("Waits: median {median:.1} ms, p99 {p99:.1} ms, longest {longest:.1} ms");
    println!("Sold {} of {stock}, with {} left", books.sold, books.stock);
    match faults.as_slice() {
        [] => println!("The books are right."),
        faults => println!("The books are WRONG: {}.", faults.join("; ")),
    }
}
