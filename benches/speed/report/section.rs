//! What one row reports: notes and tables, then each target with its verdict.

use std::fmt;

use super::{
    standings::{Column::Throughput, Standings, Who},
    units::{count, number},
};

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// The value is only reported.
    None,
}

/// Lines of cells, of which the first is the header.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self(vec![header.iter().map(ToString::to_string).collect()])
    }

    pub fn push(&mut self, cells: impl Into<Vec<String>>) {
        self.0.push(cells.into());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.0.iter().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..self.0[0].len()).filter_map(width).collect();
        for (index, line) in self.0.iter().enumerate() {
            write!(f, "| {:<width$} |", line[0], width = widths[0])?;
            for (cell, width) in line.iter().zip(&widths).skip(1) {
                write!(f, " {cell:>width$} |")?;
            }
            if index == 0 {
                write!(f, "\n|-{}-|", "-".repeat(widths[0]))?;
                widths[1..].iter().try_for_each(|&width| write!(f, "-{}:|", "-".repeat(width)))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Section {
    blocks: Vec<String>,
    /// Those who ran in full in the row's first comparison, which is what is published.
    pub standings: Option<Standings>,
    /// Why the row has no result.
    pub failure: Option<&'static str>,
    /// What was measured, its value, its goal and the verdict.
    targets: Vec<[String; 4]>,
}

pub const MISSED: &str = "**missed**";

impl Section {
    pub fn note(&mut self, text: String) {
        self.blocks.push(text + "\n");
    }

    pub fn table(&mut self, table: Table) {
        self.blocks.push(table.to_string());
    }

    pub fn target(&mut self, what: &str, value: f64, goal: Goal) {
        let verdict = |met| if met && value.is_finite() { "met" } else { MISSED };
        let (goal, verdict) = match goal {
            Goal::AtLeast(least) => (format!("≥ {least}"), verdict(value >= least)),
            Goal::AtMost(most) => (format!("≤ {most}"), verdict(value <= most)),
            Goal::None => (String::new(), ""),
        };
        self.targets.push([what.to_owned(), number(value), goal, verdict.to_owned()]);
    }

    /// The row's cells on the published page: ours, the best peer, the floor, the ratio of the
    /// first two, and the targets.
    pub fn summary(&self) -> [String; 5] {
        let all = self.standings.clone().unwrap_or_default();
        let dash = || "–".to_owned();
        let speed = |who| all.throughput(who).map_or_else(dash, count);
        let peer = all.winner(Throughput, Who::Peers);
        let targets = self.targets.iter().map(|[what, value, goal, verdict]| match goal.as_str() {
            "" => format!("{what}: {value}"),
            _ => format!("{what}: {value} ({goal}, {verdict})"),
        });
        [
            speed(Who::Ours),
            peer.map_or_else(dash, |(name, speed)| format!("{} ({name})", count(speed))),
            speed(Who::Floor),
            all.speed(Who::Ours, Who::Peers).map_or_else(dash, number),
            targets.chain(self.failure.map(str::to_owned)).collect::<Vec<_>>().join("<br>"),
        ]
    }

    pub fn misses(&self) -> impl Iterator<Item = String> {
        let missed = self.targets.iter().filter(|[.., verdict]| verdict == MISSED);
        missed.map(|[what, value, goal, _]| format!("{what}: {value}, not {goal}"))
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.blocks.iter().try_for_each(|block| write!(f, "\n{block}"))?;
        if self.targets.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(&["Measure", "Result", "Target", "Verdict"]);
        self.targets.iter().for_each(|target| table.push(target.clone()));
        write!(f, "\n{table}")
    }
}
