//! A crowd of buyers at one product, and a check of the books afterwards.
//!
//! The `rush` subcommand and the page both run this, over sockets and in the process.

use std::collections::HashSet;
use std::error::Error;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};
use tower_lock::Cause;

use crate::{books::Tally, cart::Receipt};

const ANSWER_TIME_LIMIT: Duration = Duration::from_mins(1);
const MAX_ANSWER_LEN: usize = 64 * 1024;

/// A running shop.
#[derive(Clone)]
pub struct Instance {
    pub name: String,
    /// What goes before a path to make a request's URI.
    pub origin: String,
    pub service: BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Plan {
    /// The product to sell. Its sale starts afresh.
    #[arg(long, default_value_t = 1000)]
    pub product: u64,
    /// How many items there are.
    #[arg(long, default_value_t = 100)]
    pub stock: u32,
    /// How many buyers come, each for one item.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub buyers: u32,
    /// How many of them are in the shop at once.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    pub concurrency: u16,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Bought,
    SoldOut,
    /// Waited for the lock for as long as allowed.
    GaveUp,
    /// Turned away with nothing written, by a shop that is overloaded or cannot reach its store.
    Refused,
    /// No answer, or one that leaves open whether the order was written.
    Unknown,
}

/// What happened to one buyer.
#[derive(Serialize)]
pub struct Visit {
    pub buyer: String,
    /// An index into [`Report::instances`].
    pub instance: usize,
    pub outcome: Outcome,
    pub waited_ms: f64,
    #[serde(skip)]
    receipt: Option<Receipt>,
}

#[derive(Serialize)]
pub struct Report {
    pub instances: Vec<String>,
    /// The stock at the start.
    pub stock: u32,
    /// The books at the end.
    pub books: Tally,
    pub elapsed_ms: f64,
    /// How many holds the orders took.
    pub holds: usize,
    /// In the order in which they were answered.
    pub visits: Vec<Visit>,
    /// Everything that is wrong with the books.
    pub faults: Vec<String>,
}

/// Starts a sale and deals the buyers out to `instances`. Tells `progress` how many are answered.
pub async fn run(
    instances: &[Instance],
    plan: Plan,
    mut progress: impl FnMut(usize),
) -> Result<Report, BoxError> {
    let path = format!("/products/{}", plan.product);
    let first = &instances[0];
    let opening = first.tally(Method::PUT, &path, Some(json!({ "stock": plan.stock }))).await?;
    for other in instances {
        let (status, body) = other.send(Method::GET, &path, None).await?;
        if status != StatusCode::OK || serde_json::from_slice(&body).ok() != Some(opening) {
            let (first, other) = (&first.name, &other.name);
            return Err(format!("{other} does not see the sale on {first}: share one --db").into());
        }
    }

    let started = Instant::now();
    let mut crowd = stream::iter(0..plan.buyers as usize)
        .map(|number| {
            let instance = number % instances.len();
            tokio::spawn(visit(instances[instance].clone(), instance, plan.product, number + 1))
        })
        .buffer_unordered(plan.concurrency.into());
    let mut visits = Vec::new();
    while let Some(visit) = crowd.next().await {
        visits.push(visit?);
        progress(visits.len());
    }
    let elapsed_ms = milliseconds_since(started);

    let books = first.tally(Method::GET, &path, None).await?;
    let faults = faults(plan.stock.into(), books, &visits);
    let instances = instances.iter().map(|instance| instance.name.clone()).collect();
    let fences = visits.iter().filter_map(|visit| Some(visit.receipt?.fence));
    let holds = fences.filter(|&fence| fence != 0).collect::<HashSet<_>>().len();
    Ok(Report { instances, stock: plan.stock, books, elapsed_ms, holds, visits, faults })
}

async fn visit(shop: Instance, instance: usize, product: u64, number: usize) -> Visit {
    let buyer = format!("Buyer {number}");
    let path = format!("/products/{product}/buy");
    let started = Instant::now();
    let answer = shop.send(Method::POST, &path, Some(json!({ "buyer": buyer }))).await;
    let (outcome, receipt) = match answer {
        Ok((StatusCode::CREATED, body)) => (Outcome::Bought, serde_json::from_slice(&body).ok()),
        Ok((StatusCode::GONE, _)) => (Outcome::SoldOut, None),
        Ok((StatusCode::CONFLICT, body)) if is_busy(&body) => (Outcome::GaveUp, None),
        Ok((StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE, _)) => (Outcome::Refused, None),
        _ => (Outcome::Unknown, None),
    };
    Visit { buyer, instance, outcome, waited_ms: milliseconds_since(started), receipt }
}

fn is_busy(problem: &[u8]) -> bool {
    serde_json::from_slice::<Value>(problem).is_ok_and(|it| it["code"] == Cause::Busy.code())
}

fn faults(stock: i64, Tally { stock: left, sold }: Tally, visits: &[Visit]) -> Vec<String> {
    let count = |outcome| visits.iter().filter(|visit| visit.outcome == outcome).count() as i64;
    let bought = count(Outcome::Bought);
    let mut receipts: Vec<_> = visits.iter().filter_map(|visit| visit.receipt).collect();
    receipts.retain(|receipt| receipt.fence != 0);
    receipts.sort_by_key(|receipt| receipt.order);

    let mut faults = Vec::new();
    if sold > stock {
        faults.push(format!("oversold by {}", sold - stock));
    }
    if sold + left != stock {
        faults.push(format!("{sold} sold and {left} left do not add up to {stock}"));
    }
    if !(bought..=bought + count(Outcome::Unknown)).contains(&sold) {
        faults.push(format!("{bought} buyers have a receipt, but there are {sold} orders"));
    }
    if left > 0 && count(Outcome::SoldOut) > 0 {
        faults.push(format!("buyers were told that it was sold out, but {left} are left"));
    }
    // The orders of one batch share a fence.
    if !receipts.is_sorted_by_key(|receipt| receipt.fence) {
        faults.push("an order has a lower fence than the one before".to_owned());
    }
    faults
}

fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

impl Instance {
    async fn tally(
        &self,
        method: Method,
        path: &str,
        json: Option<Value>,
    ) -> Result<Tally, BoxError> {
        let (status, body) = self.send(method, path, json).await?;
        let tally = serde_json::from_slice(&body).ok().filter(|_| status.is_success());
        let text = String::from_utf8_lossy(&body);
        Ok(tally.ok_or_else(|| format!("{} answered {status}: {text}", self.name))?)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        json: Option<Value>,
    ) -> Result<(StatusCode, Bytes), BoxError> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.origin))
            .header(CONTENT_TYPE, "application/json")
            .body(json.map_or_else(Body::empty, |json| json.to_string().into()))?;
        let exchange = async {
            let (head, body) = self.service.clone().oneshot(request).await?.into_parts();
            Ok((head.status, axum::body::to_bytes(body, MAX_ANSWER_LEN).await?))
        };
        let answer = tokio::time::timeout(ANSWER_TIME_LIMIT, exchange).await;
        answer.unwrap_or_else(|late| Err(late.into())).map_err(|error: BoxError| {
            let causes = std::iter::successors(Some(&*error as &dyn Error), |e| (*e).source());
            format!("no answer from {}: {}", self.name, causes.last().unwrap_or(&*error)).into()
        })
    }
}
