//! The figures of a row's contenders, and the ratios between them.

use super::{
    section::Table,
    units::{count, time},
};
use crate::run::tally::Figures;

pub const THROUGHPUT_HEADER: &str = "Requests/s";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ours,
    /// A peer that is a published lock for Redis.
    Crate,
    /// A peer that a user would write.
    Recipe,
    Floor,
    /// Shown, but never counted as a peer.
    Context,
}

/// Which contenders a ratio is about. Of several, the best in that column counts.
#[derive(Clone, Copy)]
pub enum Who<'a> {
    Ours,
    Peers,
    Crates,
    Floor,
    Named(&'a str),
    AnyOf(&'a [&'a str]),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Throughput,
    P50,
    LongestWait,
    StoreCpu,
}

pub struct Standings(pub Vec<(String, Role, Figures)>);

impl Standings {
    fn best(&self, column: Column, who: Who) -> Option<f64> {
        let chosen = self.0.iter().filter(|(name, role, _)| match who {
            Who::Ours => *role == Role::Ours,
            Who::Peers => matches!(role, Role::Crate | Role::Recipe),
            Who::Crates => *role == Role::Crate,
            Who::Floor => *role == Role::Floor,
            Who::Named(wanted) => name == wanted,
            Who::AnyOf(wanted) => wanted.contains(&name.as_str()),
        });
        let values = chosen.filter_map(|(.., figures)| match column {
            Column::Throughput => Some(figures.throughput),
            Column::P50 => figures.p50,
            Column::LongestWait => figures.longest_wait,
            Column::StoreCpu => figures.store_cpu,
        });
        values.reduce(if column == Column::Throughput { f64::max } else { f64::min })
    }

    pub fn throughput(&self, who: Who) -> Option<f64> {
        self.best(Column::Throughput, who)
    }

    pub fn ratio(&self, column: Column, who: Who, to: Who) -> Option<f64> {
        Some(self.best(column, who)? / self.best(column, to)?)
    }

    /// How many times as many requests `who` completes as `than`.
    pub fn speed(&self, who: Who, than: Who) -> Option<f64> {
        self.ratio(Column::Throughput, who, than)
    }

    /// The microseconds that `who` adds to each request of a lone client.
    pub fn added_micros(&self, who: Who, to: Who) -> Option<f64> {
        let micros = |who| self.throughput(who).map(|throughput| 1e6 / throughput);
        Some(micros(who)? - micros(to)?)
    }

    pub fn table(&self) -> Table {
        let header =
            ["Contender", THROUGHPUT_HEADER, "p50", "p99", "Longest wait", "Store CPU", "Refusals"];
        let mut table = Table::new(&header);
        for (name, _, figures) in &self.0 {
            table.push([
                name.clone(),
                count(figures.throughput),
                time(figures.p50),
                time(figures.p99),
                time(figures.longest_wait),
                time(figures.store_cpu),
                count(figures.refusals),
            ]);
        }
        table
    }
}
