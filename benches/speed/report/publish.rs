//! Rewrites one group's figures in docs/benchmarks.md.

use std::{fs, path::Path};

use super::chart;

pub fn write(group: &str, figures: &str) {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let path = docs.join("benchmarks.md");
    let page = fs::read_to_string(&path).expect("docs/benchmarks.md is there");
    let (start, end) = (format!("<!-- {group} -->\n"), format!("<!-- /{group} -->\n"));
    let (Some((before, _)), Some((_, after))) = (page.split_once(&start), page.split_once(&end))
    else {
        panic!("docs/benchmarks.md lacks the lines {start:?} and {end:?}");
    };
    let page = format!("{before}{start}\n{figures}\n{end}{after}");
    fs::write(path, &page).expect("the page is written");
    if let Some(chart) = chart::draw(&page) {
        fs::write(docs.join("benchmarks.svg"), chart).expect("the chart is written");
    }
}
