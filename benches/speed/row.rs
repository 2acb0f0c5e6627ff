//! One row while it is measured: its contenders take turns, and only those that can win go on.

use std::time::Duration;

use crate::{
    options::Options,
    report::{
        section::{Goal, Section},
        standings::{
            Column::{LongestWait, Throughput},
            Role, Standings,
            Who::{Crates, Lockless, Peers, Recipes},
        },
        units::time,
    },
    run::{
        Entry,
        contender::Contender,
        stores::{MissingFeature, Stores},
        tally::Figures,
    },
};

/// With more rivals than this, a heat picks those that run in full.
const MOST_FINALISTS: usize = 3;
/// In usual runs.
const SHORTEST_HEAT: f64 = 0.5;

pub struct Row<'a> {
    pub options: &'a Options,
    pub stores: &'a mut Stores,
    pub section: Section,
}

/// Entries, each with its runs so far.
type Field = Vec<(Entry, Vec<Figures>)>;

impl Row<'_> {
    /// Runs the entries in turn, round after round, each for `length` times the usual run.
    pub fn compare(
        &mut self,
        length: f64,
        entries: impl IntoIterator<Item = Entry>,
    ) -> Result<Standings, MissingFeature> {
        self.compare_in(self.options.runs.into(), length, entries)
    }

    /// As [`Self::compare`], in so many rounds.
    pub fn compare_in(
        &mut self,
        rounds: usize,
        length: f64,
        entries: impl IntoIterator<Item = Entry>,
    ) -> Result<Standings, MissingFeature> {
        let wanted = |entry: &Entry| self.options.wants_contender(&entry.name);
        let mut field: Field = entries.into_iter().filter(wanted).map(|it| (it, vec![])).collect();
        let Some((first, _)) = field.first() else { return Ok(Standings::default()) };
        let [length, heat] = [length, SHORTEST_HEAT.max(length / 3.0)]
            .map(|times| first.possible_length(self.options.run_length().mul_f64(times)));
        self.stores.keep_only(&field.iter().map(|(entry, _)| entry.store).collect::<Vec<_>>());

        let mut beaten = Field::new();
        if field.iter().filter(|(entry, _)| is_rival(entry)).count() > MOST_FINALISTS {
            beaten = self.hold_heat(&mut field, heat)?;
            if heat != length {
                field.iter_mut().for_each(|(_, runs)| runs.clear());
            }
        }
        for round in 1..=rounds {
            for (entry, runs) in field.iter_mut().filter(|(_, runs)| runs.len() < round) {
                runs.push(entry.run(self.stores, length)?);
            }
        }

        let [length, heat] = [length, heat].map(|it| time(Some(it.as_secs_f64())));
        let heats =
            if beaten.is_empty() { String::new() } else { format!(" A heat is one of {heat}.") };
        self.section.note(format!("Median of {rounds} runs of {length}.{heats}"));
        self.section.standings.get_or_insert_with(|| standings(&field));
        field.extend(beaten.into_iter().map(|(entry, runs)| (entry.variant("heat only"), runs)));
        let standings = standings(&field);
        self.section.table(standings.table());
        Ok(standings)
    }

    /// Runs an entry without counting it, for a server that is slow until it has been used.
    pub fn rehearse(&mut self, entry: &Entry) -> Result<(), MissingFeature> {
        entry.run(self.stores, 3 * self.options.run_length()).map(drop)
    }

    /// Sets a measured value beside its goal, unless a contender that it needs was left out.
    pub fn target(&mut self, what: &str, value: Option<f64>, goal: Goal) {
        if let Some(value) = value {
            self.section.target(what, value, goal);
        }
    }

    /// Runs each rival once, and the fastest crate and recipe again with their releases spawned.
    /// Takes out and returns those that are best at nothing.
    fn hold_heat(&mut self, field: &mut Field, length: Duration) -> Result<Field, MissingFeature> {
        let mut rivals: Field = field.extract_if(.., |(entry, _)| is_rival(entry)).collect();
        for (entry, runs) in &mut rivals {
            runs.push(entry.run(self.stores, length)?);
        }
        let first = standings(&rivals);
        for (name, _) in [Crates, Recipes].into_iter().filter_map(|it| first.winner(Throughput, it))
        {
            let fastest = rivals.iter().find(|(entry, _)| entry.name == name);
            if let Some(entry) = fastest.and_then(|(entry, _)| entry.with_spawned_release())
                && rivals.iter().all(|(other, _)| other.name != entry.name)
            {
                let figures = entry.run(self.stores, length)?;
                rivals.push((entry, vec![figures]));
            }
        }

        let all = standings(&rivals);
        let prizes = [
            (Throughput, Crates),
            (Throughput, Recipes),
            (Throughput, Lockless),
            (LongestWait, Peers),
        ];
        let winners = prizes.map(|(column, who)| all.winner(column, who).map(|(name, _)| name));
        field.extend(rivals.extract_if(.., |(entry, _)| winners.contains(&Some(&entry.name))));
        Ok(rivals)
    }
}

/// The row lock is what a sale's reader would ask about, so it always runs in full.
fn is_rival(entry: &Entry) -> bool {
    let competes = entry.role.is_peer() || entry.role == Role::Lockless;
    competes && !matches!(entry.contender, Contender::RowLock { .. })
}

fn standings(field: &Field) -> Standings {
    let line =
        |(entry, runs): &(Entry, Vec<_>)| (entry.name.clone(), entry.role, Figures::median(runs));
    Standings(field.iter().map(line).collect())
}
