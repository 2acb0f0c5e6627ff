//! Runs the chosen rows of each group, and keeps going when one of them fails.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use crate::{
    groups::{self, Group},
    options::Options,
    report::{machine, publish, section::Section},
    row::Row,
    run::stores::{MissingFeature, Stores},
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

    /// Each row's name, title and measurement.
    pub fn of(group: &Group) -> Vec<(String, String, Measure)> {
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
        for (name, title, measure) in rows {
            println!("\n#### `{name}`: {title}");
            let section = self.measure(&name, measure);
            print!("{section}");
            if self.options.write {
                publish::write(&name, &section, &conditions);
            }
        }
        println!("\nThe group `{}` took {:.0?}.", group.name, started.elapsed());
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
                section.failure = Some("Not measured");
            }
            Err(panic) => {
                let cause = panic.downcast_ref::<String>().map(String::as_str);
                let cause = cause.or(panic.downcast_ref().copied()).unwrap_or("a panic");
                section.note(format!("**Failed:** {cause}"));
                section.failure = Some("**Failed**");
                self.failures.push(format!("`{name}`: {cause}"));
                self.stores.keep_only(&[]);
            }
        }
        self.misses.extend(section.misses().map(|miss| format!("`{name}`: {miss}")));
        section
    }
}
