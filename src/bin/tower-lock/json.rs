//! Answers for scripts.

use std::time::Duration;

use serde_json::{Value, json};
use tower_lock::{
    Mode,
    store::{HolderReport, KeyReport},
};

use crate::{commands::Answer, escape::is_printable};

pub fn line(answer: &Answer) -> String {
    let value = match answer {
        Answer::Keys { keys, .. } => keys.iter().map(key).collect(),
        Answer::Key(report) => key(report),
        Answer::Released { name, claims } => json!({ "name": name, "released": claims }),
        Answer::Guarantees(facts) => json!({ "guarantees": facts }),
    };
    // JSON itself lets bidi and some control characters through, and this may reach a terminal.
    let mut line = String::new();
    for letter in value.to_string().chars() {
        if is_printable(letter) {
            line.push(letter);
        } else {
            line.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|it| format!("\\u{it:04x}")));
        }
    }
    line + "\n"
}

fn key(report: &KeyReport) -> Value {
    let holders: Value = report.holders.iter().map(holder).collect();
    json!({ "name": report.name, "holders": holders, "waiting": report.waiting })
}

fn holder(report: &HolderReport) -> Value {
    let millis = |time: Duration| time.as_millis() as u64;
    let (mode, permits) = match report.holder.mode {
        Mode::Exclusive => ("exclusive", None),
        Mode::Shared => ("shared", None),
        Mode::Permits(permits) => ("permits", Some(permits)),
    };
    json!({
        "owner": report.owner,
        "instance": report.holder.instance.map(|instance| instance.to_string()),
        "mode": mode,
        "permits": permits,
        "held_for_ms": report.held_for.map(millis),
        "lease_left_ms": report.holder.lease_left.map(millis),
    })
}
