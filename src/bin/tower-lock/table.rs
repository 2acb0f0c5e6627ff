//! Answers for people.

use std::{array, iter, time::Duration};

use tower_lock::{
    Mode,
    store::{HolderReport, KeyReport},
};

use crate::{
    commands::Answer,
    escape::{sentence, word},
};

const HEADINGS: [&str; 7] = ["KEY", "MODE", "OWNER", "INSTANCE", "HELD", "LEASE", "WAITING"];
/// A longer cell pushes its own row along, and leaves the others as they are.
const WIDEST_COLUMN: usize = 60;
const UNKNOWN: &str = "-";

type Row = [String; HEADINGS.len()];

pub fn text(answer: &Answer) -> String {
    match answer {
        Answer::Keys { prefix, keys } if keys.is_empty() => {
            format!("No key is in use under the prefix {prefix:?}.\n")
        }
        Answer::Keys { keys, .. } => of(keys),
        Answer::Key(key) if key.is_idle() => format!("{} is free.\n", word(&key.name)),
        Answer::Key(key) => of([key]),
        Answer::Released { name, claims } => match claims {
            0 => format!("Nobody holds {}, so nothing was released.\n", word(name)),
            1 => format!("Released {} from 1 holder.\n", word(name)),
            _ => format!("Released {} from {claims} holders.\n", word(name)),
        },
        Answer::Guarantees(facts) => {
            let facts = facts.iter().map(|fact| format!("- {}\n", sentence(fact)));
            iter::once("The store can keep locks.\n".to_owned()).chain(facts).collect()
        }
    }
}

/// A row for each holder, and one for a key that has only waiters.
pub fn of<'a>(keys: impl IntoIterator<Item = &'a KeyReport>) -> String {
    let mut rows = vec![HEADINGS.map(str::to_owned)];
    for key in keys {
        rows.extend(key.holders.iter().map(|holder| row(key, Some(holder))));
        rows.extend(key.holders.is_empty().then(|| row(key, None)));
    }
    let widths: [usize; HEADINGS.len()] = array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|&width| width <= WIDEST_COLUMN).max().unwrap_or(0)
    });
    let line = |row: Row| {
        let cells = iter::zip(row, widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.into_iter().map(line).collect()
}

fn row(key: &KeyReport, report: Option<&HolderReport>) -> Row {
    let holder = report.map(|report| report.holder);
    let cells = [
        Some(word(&key.name)),
        holder.map(|holder| match holder.mode {
            Mode::Exclusive => "exclusive".to_owned(),
            Mode::Shared => "shared".to_owned(),
            Mode::Permits(permits) => format!("permits({permits})"),
        }),
        report.and_then(|report| report.owner.as_deref()).map(word),
        holder.and_then(|holder| holder.instance).map(|instance| instance.to_string()),
        report.and_then(|report| report.held_for).map(roughly),
        holder.and_then(|holder| holder.lease_left).map(roughly),
        Some(key.waiting.to_string()),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| UNKNOWN.to_owned()))
}

/// `340ms`, `9s` or `4m12s`.
fn roughly(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{}ms", time.as_millis()),
        secs => humantime::format_duration(Duration::from_secs(secs)).to_string().replace(' ', ""),
    }
}
