//! The example shop as real processes, and the flash sale that every store must get right.

use std::{env, path::Path, path::PathBuf, process::Command, sync::OnceLock};

use futures_util::future::join_all;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::{PATIENCE, Server, free_port, temp_dir};

pub const STOCK: usize = 60;

/// Three shops on `store_url`, with twice as many buyers as items, sell exactly the stock, under
/// fences that rise from order to order.
pub async fn sells_exactly_the_stock(store_url: &str) {
    let shops = Shops::start(3, &["--store", store_url, "--work", "2ms", "--wait", "50s"]).await;
    let answers = shops.sale(7).await;

    // A purchase that the fence alone stopped would be a 409, so this also shows that the lock held.
    let (sold, others): (Vec<_>, Vec<_>) = answers.iter().partition(|answer| answer.status == 201);
    for answer in others {
        assert_eq!(answer.status, 410, "{answer:?}");
    }
    assert_eq!(sold.len(), STOCK);
    for shop in 0..3 {
        assert_eq!(shops.tally(shop, 7).await, (0, STOCK as i64));
    }
    assert_fences_rise(sold);
}

pub fn assert_fences_rise<'a>(sales: impl IntoIterator<Item = &'a Answer>) {
    let mut receipts: Vec<_> =
        sales.into_iter().map(|it| (it.number("order"), it.number("fence"))).collect();
    receipts.sort();
    for pair in receipts.windows(2) {
        let rises = pair[0].0 < pair[1].0 && pair[0].1 < pair[1].1;
        assert!(rises, "a fence went back, as (order, fence): {pair:?}");
    }
}

/// Shop processes on one SQLite file. Requests name a shop by its index.
pub struct Shops {
    pub servers: Vec<Server>,
    client: Client,
    books: TempDir,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub text: String,
}

impl Answer {
    pub fn number(&self, field: &str) -> i64 {
        let json: Value = serde_json::from_str(&self.text).unwrap_or_default();
        json[field].as_i64().unwrap_or_else(|| panic!("no `{field}` in {self:?}"))
    }
}

impl Shops {
    pub async fn start(count: usize, args: &[&str]) -> Self {
        let books = temp_dir();
        let spawn = |_| {
            let port = free_port();
            let mut command = shop_command();
            command.args(["--listen", &format!("127.0.0.1:{port}")]).args(args);
            command.arg("--db").arg(books.path().join("shop.db"));
            Server::spawn(command, temp_dir(), port)
        };
        let servers: Vec<_> = (0..count).map(spawn).collect();
        join_all(servers.iter().map(Server::listening)).await;
        Self { servers, client: http_client(), books }
    }

    pub fn db(&self) -> PathBuf {
        self.books.path().join("shop.db")
    }

    pub fn url(&self, shop: usize) -> String {
        format!("http://{}", self.servers[shop % self.servers.len()].address())
    }

    pub fn request(&self, shop: usize, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, self.url(shop) + path)
    }

    pub async fn get(&self, shop: usize, path: &str) -> Answer {
        send(self.request(shop, Method::GET, path)).await
    }

    pub async fn post(&self, shop: usize, path: &str, body: Value) -> Answer {
        send(self.request(shop, Method::POST, path).json(&body)).await
    }

    pub async fn restock(&self, product: u64, stock: usize) {
        let request = self.request(0, Method::PUT, &format!("/products/{product}"));
        let answer = send(request.json(&json!({ "stock": stock }))).await;
        assert_eq!(answer.status, 200, "{answer:?}");
    }

    pub async fn buy(&self, shop: usize, product: u64) -> Answer {
        self.post(shop, &format!("/products/{product}/buy"), json!({ "buyer": "Ada" })).await
    }

    /// A product's stock, and how many are sold.
    pub async fn tally(&self, shop: usize, product: u64) -> (i64, i64) {
        let answer = self.get(shop, &format!("/products/{product}")).await;
        (answer.number("stock"), answer.number("sold"))
    }

    /// Puts [`STOCK`] items on sale, and sends twice as many buyers at once, to each shop in turn.
    pub async fn sale(&self, product: u64) -> Vec<Answer> {
        self.restock(product, STOCK).await;
        join_all((0..2 * STOCK).map(|buyer| self.buy(buyer, product))).await
    }
}

pub fn http_client() -> Client {
    Client::builder().no_proxy().timeout(PATIENCE).build().expect("a plain client builds")
}

pub async fn send(request: RequestBuilder) -> Answer {
    let response = request.send().await.expect("the server answers");
    let status = response.status().as_u16();
    Answer { status, text: response.text().await.expect("the body arrives") }
}

/// The shop, up to date. `cargo test --test x` builds no examples, so the first call does.
pub fn shop_command() -> Command {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    Command::new(BINARY.get_or_init(build_shop))
}

/// Without the variables that were set for this test. Build scripts watch them, and would run again.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn build_shop() -> PathBuf {
    let test = env::current_exe().expect("the test has a path");
    let target_dir = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().expect("in <target>/tmp");
    let profile = test.strip_prefix(target_dir).ok().and_then(|path| path.iter().next());
    let profile = profile.expect("in <target>/<profile>");

    let mut cargo = cargo();
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--example", "shop", "--message-format", "json-render-diagnostics"]);
    cargo.arg("--target-dir").arg(target_dir);
    if profile != "debug" {
        cargo.arg("--profile").arg(profile);
    }
    // The shop turns on every other store by itself.
    if cfg!(feature = "etcd") {
        cargo.arg("--all-features");
    }
    let output = cargo.output().expect("cargo runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .find_map(|message| message.ok()?["executable"].as_str().map(PathBuf::from))
        .expect("cargo names the binary")
}
