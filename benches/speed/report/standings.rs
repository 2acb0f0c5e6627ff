//! The figures of a row's contenders, and the ratios between them.

use super::{
    section::Table,
    units::{count, time},
};
use crate::run::tally::Figures;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ours,
    /// A peer that is a published lock for Redis.
    Crate,
    /// A peer that a user would write.
    Recipe,
    /// A way to the same end with no lock.
    Lockless,
    Floor,
    /// Shown, but never counted as a peer.
    Context,
}

impl Role {
    pub fn is_peer(self) -> bool {
        matches!(self, Self::Crate | Self::Recipe)
    }
}

/// Which contenders a ratio is about. Of several, the best in that column counts.
#[derive(Clone, Copy)]
pub enum Who<'a> {
    Ours,
    Peers,
    Crates,
    Recipes,
    Lockless,
    Floor,
    Named(&'a str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Throughput,
    P50,
    LongestWait,
    StoreCpu,
}

#[derive(Clone, Default)]
pub struct Standings(pub Vec<(String, Role, Figures)>);

impl Standings {
    /// The name and the value of whoever is best in a column.
    pub fn winner(&self, column: Column, who: Who) -> Option<(&str, f64)> {
        let chosen = self.0.iter().filter(|(name, role, _)| match who {
            Who::Ours => *role == Role::Ours,
            Who::Peers => role.is_peer(),
            Who::Crates => *role == Role::Crate,
            Who::Recipes => *role == Role::Recipe,
            Who::Lockless => *role == Role::Lockless,
            Who::Floor => *role == Role::Floor,
            Who::Named(wanted) => name == wanted,
        });
        let values = chosen.filter_map(|(name, _, figures)| {
            let value = match column {
                Column::Throughput => Some(figures.throughput),
                Column::P50 => figures.p50,
                Column::LongestWait => figures.longest_wait,
                Column::StoreCpu => figures.store_cpu,
            };
            Some((name.as_str(), value?))
        });
        let sign = if column == Column::Throughput { -1.0 } else { 1.0 };
        values.min_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))
    }

    fn best(&self, column: Column, who: Who) -> Option<f64> {
        self.winner(column, who).map(|(_, value)| value)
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
            ["Contender", "Requests/s", "p50", "p99", "Longest wait", "Store CPU", "Refusals"];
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
