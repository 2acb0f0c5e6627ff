//! Headless Chromium, driven over WebDriver.

use std::process::Command;

use reqwest::Client;
use serde_json::{Value, json};

use crate::support::process::{Server, eventually, free_port, temp_dir, user_id};
use crate::support::sale::{http_client, send};

pub const TAB: char = '\u{e004}';
pub const ENTER: char = '\u{e007}';

pub struct Browser {
    client: Client,
    session_url: String,
    _driver: Server,
}

impl Browser {
    /// Opens `url` on a screen that is `width` pixels wide.
    pub async fn open(url: &str, width: u32) -> Self {
        let (dir, port) = (temp_dir(), free_port());
        let profile = format!("--user-data-dir={}", dir.path().join("profile").display());
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
            "--no-first-run",
            &profile,
        ];
        if user_id() == 0 {
            args.push("--no-sandbox"); // Chromium does not start as root otherwise.
        }
        let metrics = json!({ "width": width, "height": 900, "pixelRatio": 1, "touch": false });
        let screen = json!({ "deviceMetrics": metrics });
        let options = json!({ "goog:chromeOptions": { "args": args, "mobileEmulation": screen } });

        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("TMPDIR", dir.path());
        let driver = Server::start(command, dir, port).await;
        let session_url = format!("http://{}/session", driver.address());
        let mut browser = Self { client: http_client(), session_url, _driver: driver };
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": options } })).await;
        browser.session_url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.call("/url", json!({ "url": url })).await;
        browser
    }

    /// The value of a JavaScript expression.
    pub async fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .await
    }

    pub async fn text(&self, selector: &str) -> String {
        let text =
            self.eval(&format!("document.querySelector({})?.textContent", json!(selector))).await;
        text.as_str().unwrap_or_default().to_owned()
    }

    pub async fn count(&self, selector: &str) -> u64 {
        let count =
            self.eval(&format!("document.querySelectorAll({}).length", json!(selector))).await;
        count.as_u64().unwrap()
    }

    pub async fn shows(&self, selector: &str, text: &str) {
        let what = format!("`{selector}` shows `{text}`");
        eventually(&what, async || self.text(selector).await == text).await;
    }

    pub async fn mentions(&self, selector: &str, text: &str) {
        let what = format!("`{selector}` mentions `{text}`");
        eventually(&what, async || self.text(selector).await.contains(text)).await;
    }

    /// Whether all of the element is within the window.
    pub async fn is_on_screen(&self, selector: &str) -> bool {
        let edges = format!("document.querySelector({}).getBoundingClientRect()", json!(selector));
        self.eval(&format!("{edges}.top >= 0 && {edges}.bottom <= innerHeight")).await == true
    }

    /// Scrolls to the element and clicks it.
    pub async fn click(&self, selector: &str) {
        let element = format!("document.querySelector({})", json!(selector));
        self.eval(&format!("{element}.scrollIntoView({{ block: 'center' }})")).await;
        let actions = json!([
            { "type": "pointerMove", "origin": self.eval(&element).await, "x": 0, "y": 0 },
            { "type": "pointerDown", "button": 0 },
            { "type": "pointerUp", "button": 0 },
        ]);
        let mouse = json!({ "type": "pointer", "id": "mouse", "actions": actions });
        self.call("/actions", json!({ "actions": [mouse] })).await;
    }

    /// Types into whatever has the focus.
    pub async fn press(&self, keys: impl IntoIterator<Item = char>) {
        let strokes: Vec<_> = keys
            .into_iter()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })))
            .collect();
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes });
        self.call("/actions", json!({ "actions": [keyboard] })).await;
    }

    /// Presses Tab until the focus is on `selector`.
    pub async fn tab_to(&self, selector: &str) {
        for _ in 0..30 {
            self.press([TAB]).await;
            if self.count(&format!("{selector}:focus")).await == 1 {
                return;
            }
        }
        panic!("the keyboard does not reach `{selector}`");
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let answer =
            send(self.client.post(format!("{}{path}", self.session_url)).json(&body)).await;
        assert_eq!(answer.status, 200, "{path}: {}", answer.text);
        serde_json::from_str::<Value>(&answer.text).unwrap()["value"].take()
    }
}
