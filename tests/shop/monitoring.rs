//! The alerts and the dashboard, against Prometheus's own tools.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::Value;
use url::Url;

use crate::support::process::{Server, eventually, free_port, temp_dir};
use crate::support::redis::RedisServer;
use crate::support::sale::{Shops, http_client};

const SHOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop");

fn shipped(file: &str) -> String {
    fs::read_to_string(format!("{SHOP}/{file}")).unwrap()
}

#[test]
#[ignore = "needs promtool"]
fn each_alert_fires_when_it_should_and_only_then() {
    let mut promtool = Command::new("promtool");
    promtool.current_dir(SHOP).args(["test", "rules", "alerts.test.yml"]);
    let output = promtool.output().expect("promtool is on PATH");
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&printed));
}

struct Prometheus(Server);

impl Prometheus {
    /// Runs the shipped configuration, sped up and pointed at `target`.
    async fn scraping(target: &str) -> Self {
        let (dir, port) = (temp_dir(), free_port());
        let config = shipped("prometheus.yml");
        assert!(config.contains("127.0.0.1:3000"));
        let config = config.replace("127.0.0.1:3000", target).replace(": 5s", ": 500ms");
        fs::write(dir.path().join("prometheus.yml"), config).unwrap();
        fs::write(dir.path().join("alerts.yml"), shipped("alerts.yml")).unwrap();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        Self(Server::start(command, dir, port).await)
    }

    /// Whether the query gives at least one series, and a number for each.
    async fn has_data(&self, query: &str) -> bool {
        let endpoint = format!("http://{}/api/v1/query", self.0.address());
        let url = Url::parse_with_params(&endpoint, [("query", query)]).unwrap();
        let response = http_client().get(url).send().await.unwrap();
        assert_ne!(response.status(), 400, "`{query}` is malformed");
        let answer: Value = response.json().await.unwrap_or_default();
        let series = answer["data"]["result"].as_array().cloned().unwrap_or_default();
        !series.is_empty() && series.iter().all(|series| series["value"][1] != "NaN")
    }
}

#[tokio::test]
#[ignore = "needs prometheus and redis-server"]
async fn every_dashboard_query_has_data_and_a_lost_lease_raises_its_alert() {
    let redis = RedisServer::start().await;
    let shops =
        Shops::start(1, &["--store", &redis.url(), "--lease", "3s", "--work", "1500ms"]).await;
    shops.restock(7, 5).await;
    let prometheus = Prometheus::scraping(&shops.servers[0].address()).await;
    eventually("the shop is scraped", async || prometheus.has_data("up == 1").await).await;

    let fence = crate::stamped_fence(&shops, 7);
    tokio::join!(shops.buy(0, 7), async {
        crate::stock_is_read(&shops, 7, fence).await;
        redis.run(&["DEL", "lock:product:7"]).await;
    });
    let alert = r#"ALERTS{alertname="LockLeasesLost", alertstate="firing", resource="product"}"#;
    eventually("the alert fires", async || prometheus.has_data(alert).await).await;

    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    let variable = dashboard["templating"]["list"][1]["query"].as_str().unwrap();
    queries.push(variable.trim_start_matches("label_values(").trim_end_matches(", resource)"));
    for query in &queries {
        let query = (query.replace("$resource", "product"))
            .replace("$__rate_interval", "5m")
            .replace("$__range", "5m");
        eventually(&format!("`{query}` has data"), async || prometheus.has_data(&query).await)
            .await;
    }

    // Both ways round: every metric is on the dashboard, and the alerts name no other.
    let page = shops.get(0, "/metrics").await.text;
    let names = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let names: BTreeSet<_> = names.collect();
    for name in &names {
        assert!(queries.iter().any(|query| query.contains(name)), "no panel shows {name}");
    }
    for word in shipped("alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_') {
        assert!(!word.starts_with("tower_lock_") || names.contains(word), "no metric is {word}");
    }
}
