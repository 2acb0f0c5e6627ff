//! The `rush` subcommand: three sales side by side, or one at running shops.

use std::io::{IsTerminal, stderr};
use std::{process::ExitCode, time::Duration};

use axum::{body::Body, http::Response};
use humantime::parse_duration;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};
use tower_lock::Settings;
use url::Url;

use crate::rush::{self, Instance, Outcome, Plan, Report};
use crate::sandbox::{Comparison, Sandbox};

#[derive(clap::Args)]
pub struct RushArgs {
    /// Running shops, which must share one --db. Buyers go to each in turn.
    #[arg(value_name = "URL", value_delimiter = ',', value_parser = origin)]
    instances: Vec<String>,
    #[command(flatten)]
    plan: Plan,
    /// With no URL: where the locks of the three sales live.
    #[arg(long, value_name = "URL", default_value = "memory://", conflicts_with = "instances")]
    store: String,
    /// With no URL: the pause that stands for a payment call.
    #[arg(long, default_value = "5ms", value_parser = parse_duration, conflicts_with = "instances")]
    work: Duration,
}

pub async fn rush(
    RushArgs { instances, plan, store, work }: RushArgs,
) -> Result<ExitCode, BoxError> {
    let is_right = if instances.is_empty() {
        let Comparison { unlocked, locked, batched } =
            Sandbox::new(store, Settings::new()).compare(plan, work).await?;
        println!("{} buyers for {} items, with a payment of {work:?}", plan.buyers, plan.stock);
        summarise(&[("no lock", &unlocked), ("locked", &locked), ("batched", &batched)]);
        locked.faults.is_empty() && batched.faults.is_empty()
    } else {
        let progress = |done| progress(done, plan.buyers as usize);
        let report = rush::run(&connect(instances), plan, progress).await?;
        for (index, name) in report.instances.iter().enumerate() {
            let served = report.visits.iter().filter(|visit| visit.instance == index);
            println!("{name} sold {}", served.filter(|it| it.outcome == Outcome::Bought).count());
        }
        summarise(&[("this sale", &report)]);
        report.faults.is_empty()
    };
    Ok(if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn connect(origins: Vec<String>) -> Vec<Instance> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new())
        .build::<_, Body>(connector)
        .map_response(|response: Response<_>| response.map(Body::new))
        .map_err(BoxError::from);
    let service = BoxCloneSyncService::new(client);
    let instance =
        |origin: String| Instance { name: origin.clone(), origin, service: service.clone() };
    origins.into_iter().map(instance).collect()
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

/// Prints a column for each sale, and then its verdict.
fn summarise(sales: &[(&str, &Report)]) {
    let line = |label: &str, cell: &dyn Fn(&str, &Report) -> String| {
        let cells = sales.iter().map(|(name, report)| format!("{:>12}", cell(name, report)));
        println!("{label:20}{}", cells.collect::<String>());
    };
    println!();
    line("", &|name, _| name.to_owned());
    for (label, outcome) in [
        ("bought", Outcome::Bought),
        ("heard \"sold out\"", Outcome::SoldOut),
        ("waited too long", Outcome::GaveUp),
        ("refused", Outcome::Refused),
        ("outcome unknown", Outcome::Unknown),
    ] {
        line(label, &|_, it| it.visits.iter().filter(|v| v.outcome == outcome).count().to_string());
    }
    line("holds that sold", &|_, it| it.holds.to_string());
    for (label, rank) in [("median wait", 50), ("longest wait", 100)] {
        line(label, &|_, it| {
            let mut waits: Vec<_> = it.visits.iter().map(|visit| visit.waited_ms).collect();
            waits.sort_by(f64::total_cmp);
            format!("{:.1} ms", waits[(waits.len() - 1) * rank / 100])
        });
    }
    line("whole sale", &|_, it| format!("{:.1} ms", it.elapsed_ms));
    println!();
    for (name, Report { stock, books, faults, .. }) in sales {
        print!("{name}: Sold {} of {stock}, with {} left. ", books.sold, books.stock);
        match faults.as_slice() {
            [] => println!("The books are right."),
            faults => println!("The books are WRONG: {}.", faults.join("; ")),
        }
    }
}
