//! Rewrites the figures in the manual. They stand between `<!-- name -->` and `<!-- /name -->`.

use std::{fs, path::PathBuf};

use super::{
    chart,
    section::{MISSED, Section},
};
use crate::{
    bench::Rows,
    groups::{self, HEADLINES},
};

const BENCHMARKS: &str = "benchmarks.md";
/// It has the whole table of each row that it names.
const FLASH_SALE: &str = "flash-sale.md";

const HEADER: &str =
    "| Workload | Ours | Best peer | Floor | Ratio | Targets |\n|---|--:|--:|--:|--:|---|\n";

/// Replaces one row's figures, and all that is derived from them. Other rows keep theirs.
pub fn write(row: &str, section: &Section, conditions: &str) {
    let mut page = Page::open(BENCHMARKS);
    let mut missed = Vec::new();
    for group in groups::ALL {
        let mut table = HEADER.to_owned();
        for (name, title, _) in Rows::of(group) {
            let cells = match cells(&page.text, group.name, &name) {
                _ if name == row => section.summary().join(" | "),
                Some(cells) => cells[1..].join(" | "),
                None => "– | – | – | – | Not measured".to_owned(),
            };
            missed.extend(cells.contains(MISSED).then(|| format!("`{name}`")));
            table += &format!("| `{name}`: {title} | {cells} |\n");
        }
        assert!(page.fill(group.name, &table), "{BENCHMARKS} has no place for `{}`", group.name);
    }

    let text = page.text.clone();
    let line_of = |row| groups::ALL.iter().find_map(|group| cells(&text, group.name, row));
    let headlines: Vec<_> = HEADLINES.into_iter().filter_map(line_of).collect();
    let lines = headlines.iter().map(|cells| format!("| {} |\n", cells.join(" | ")));
    page.fill("headlines", &(HEADER.to_owned() + &lines.collect::<String>()));
    let missed = if missed.is_empty() { "none".to_owned() } else { missed.join(", ") };
    page.fill("missed", &format!("Rows that miss a target: {missed}.\n"));
    page.fill("machine", &format!("{conditions}\n"));
    page.save();
    fs::write(in_docs("benchmarks.svg"), chart::draw(&headlines)).expect("the chart is written");

    let mut page = Page::open(FLASH_SALE);
    if let Some(all) = &section.standings
        && page.fill(row, &all.table().to_string())
    {
        page.fill("machine", &format!("{conditions}\n"));
        page.save();
    }
}

/// The cells of a row's line in its group's table.
fn cells<'a>(page: &'a str, group: &str, row: &str) -> Option<Vec<&'a str>> {
    let table = page.split_once(&format!("<!-- {group} -->"))?.1.split("<!--").next()?;
    let line = table.lines().find(|line| line.starts_with(&format!("| `{row}`")))?;
    Some(line.trim_matches('|').split('|').map(str::trim).collect())
}

fn in_docs(file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "docs", file].iter().collect()
}

struct Page {
    path: PathBuf,
    text: String,
}

impl Page {
    fn open(file: &str) -> Self {
        let path = in_docs(file);
        Self { text: fs::read_to_string(&path).expect("the page is there"), path }
    }

    /// Returns whether the page has such a region.
    fn fill(&mut self, region: &str, content: &str) -> bool {
        let (start, end) = (format!("<!-- {region} -->\n"), format!("<!-- /{region} -->\n"));
        let (Some(from), Some(to)) = (self.text.find(&start), self.text.find(&end)) else {
            return false;
        };
        self.text.replace_range(from + start.len()..to, &format!("\n{content}\n"));
        true
    }

    fn save(&self) {
        fs::write(&self.path, &self.text).expect("the page is written");
    }
}
