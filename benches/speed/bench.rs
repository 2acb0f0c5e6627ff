//! Runs the chosen rows of each group, and keeps going when one of them fails.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use crate::{
    groups::{self, Group},
    options::Options,
    report::{
        machine, publish,
        section::{Goal, Section},
        standings::{Role, Standings},
        units::time,
    },
    run::{
        Entry,
        stores::{MissingFeature, Store, Stores},
        tally::Figures,
    },
};

/// The rows that a group offers.
#[derive(Default)]
pub struct Rows(Vec<(String, String, Measure)>);

type Measure = Box<dyn FnOnce(&mut Row) -> Result<(), MissingFeature>>;

impl Rows {
    pub fn add(
        &mut self,
        name: &str,
        title: &str,
        measure: impl FnOnce(&mut Row) -> Result<(), MissingFeature> + 'static,
    ) {
        self.0.push((name.to_owned(), title.to_owned(), Box::new(measure)));
    }

    fn of(group: &Group) -> Vec<(String, String, Measure)> {
        let mut rows = Self::default();
        (group.rows)(&mut rows);
        rows.0
    }
}

pub struct Bench {
    options: Options,
    stores: Stores,
    misses: Vec<String>,
    failures: Vec<String>,
}

impl Bench {
    pub fn new(options: Options) -> Self {
        Self { options, stores: Stores::default(), misses: Vec::new(), failures: Vec::new() }
    }

    /// Every `(group, row)`.
    pub fn catalogue() -> Vec<(&'static str, String)> {
        let names =
            |group: &'static Group| Rows::of(group).into_iter().map(|row| (group.name, row.0));
        groups::ALL.iter().flat_map(names).collect()
    }

    pub fn run(&mut self, group: &Group) {
        let mut rows = Rows::of(group);
        rows.retain(|(name, ..)| self.options.wants_row(group.name, name));
        if rows.is_empty() {
            return;
        }
        let started = Instant::now();
        let conditions = machine::describe();
        println!("\n## {}\n\n{conditions}", group.name);
        let mut text = format!("{conditions}\n");
        for (name, title, measure) in rows {
            let heading = format!("\n#### `{name}`: {title}\n");
            print!("{heading}");
            let body = self.measure(&name, measure).to_string();
            print!("{body}");
            text += &(heading + &body);
        }
        println!("\nThe group `{}` took {:.0?}.", group.name, started.elapsed());
        if self.options.write {
            publish::write(group.name, &text);
        }
    }

    /// Lists the misses and failures. A missed target is a result, not a failure.
    pub fn summarise(&self) -> bool {
        for (heading, lines) in [("Missed", &self.misses), ("Failed", &self.failures)] {
            if !lines.is_empty() {
                println!("\n## {heading}\n\n- {}", lines.join("\n- "));
            }
        }
        self.failures.is_empty()
    }

    fn measure(&mut self, name: &str, measure: Measure) -> Section {
        let section = Section::default();
        let mut row = Row { options: &self.options, stores: &mut self.stores, section };
        let outcome = catch_unwind(AssertUnwindSafe(|| measure(&mut row)));
        let mut section = row.section;
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(MissingFeature(features))) => {
                section.note(format!("Not run: it needs `--features {features}`."));
            }
            Err(panic) => {
                let cause = panic.downcast_ref::<String>().map(String::as_str);
                let cause = cause.or(panic.downcast_ref().copied()).unwrap_or("a panic");
                section.note(format!("**Failed:** {cause}"));
                self.failures.push(format!("`{name}`: {cause}"));
                self.stores.keep_only(&[]);
            }
        }
        self.misses.extend(section.misses().map(|miss| format!("`{name}`: {miss}")));
        section
    }
}

/// One row while it is measured.
pub struct Row<'a> {
    pub options: &'a Options,
    pub stores: &'a mut Stores,
    pub section: Section,
}

impl Row<'_> {
    /// Runs the entries in turn, round after round, each for `length` times the usual run.
    pub fn compare(
        &mut self,
        length: f64,
        entries: impl IntoIterator<Item = Entry>,
    ) -> Result<Standings, MissingFeature> {
        let wanted = |entry: &Entry| self.options.wants_contender(&entry.name);
        let mut field: Vec<_> = entries.into_iter().filter(wanted).map(|it| (it, vec![])).collect();
        let needed: Vec<Store> = field.iter().map(|(entry, _)| entry.store).collect();
        self.stores.keep_only(&needed);

        let length = self.options.run_length().mul_f64(length);
        let length = field.first().map_or(length, |(entry, _)| entry.possible_length(length));
        for round in 0..self.options.runs {
            for (entry, runs) in &mut field {
                runs.push(entry.run(self.stores, length)?);
            }
            if round == 0 && !self.options.quick && self.options.contender.is_none() {
                self.add_spawned_release(&mut field, length)?;
            }
        }

        let medians =
            field.iter().map(|(it, runs)| (it.name.clone(), it.role, Figures::median(runs)));
        let standings = Standings(medians.collect());
        if !field.is_empty() {
            self.section.note(format!(
                "Median of {} runs of {}.",
                self.options.runs,
                time(Some(length.as_secs_f64()))
            ));
            self.section.table(standings.table());
        }
        Ok(standings)
    }

    /// Runs an entry without counting it, for a server that is slow until it has been used.
    pub fn rehearse(&mut self, entry: &Entry) -> Result<(), MissingFeature> {
        entry.run(self.stores, self.options.run_length()).map(drop)
    }

    /// Sets a measured value beside its goal, unless a contender that it needs was left out.
    pub fn target(&mut self, what: &str, value: Option<f64>, goal: Goal) {
        if let Some(value) = value {
            self.section.target(what, value, goal);
        }
    }

    /// Adds the fastest peer of the first round once more, not waiting for its releases.
    fn add_spawned_release(
        &mut self,
        field: &mut Vec<(Entry, Vec<Figures>)>,
        length: Duration,
    ) -> Result<(), MissingFeature> {
        let peers =
            field.iter().filter(|(entry, _)| matches!(entry.role, Role::Crate | Role::Recipe));
        let best = peers.max_by(|(_, a), (_, b)| a[0].throughput.total_cmp(&b[0].throughput));
        if let Some(entry) = best.map(|(entry, _)| entry.with_spawned_release()) {
            let figures = entry.run(self.stores, length)?;
            field.push((entry, vec![figures]));
        }
        Ok(())
    }
}
