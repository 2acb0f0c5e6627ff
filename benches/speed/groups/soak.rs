//! Whether anything piles up over a long run with disconnects.

use std::time::Duration;

use crate::{
    bench::Rows,
    child::Job,
    report::{
        section::{Goal::AtMost, Table},
        standings::{Role, Standings},
        units::{count, mebibytes},
    },
    run::tally::median,
    scenarios::soak::{Findings, Sample},
};

const USUAL_LENGTH: Duration = Duration::from_mins(10);

pub fn rows(rows: &mut Rows) {
    rows.add(
        "disconnects",
        "Mixed locks on 4 instances, with every connection cut each 2 s",
        |row| {
            row.stores.keep_only(&[]);
            let length = row.options.seconds.unwrap_or(USUAL_LENGTH);
            let Findings { idle_before, under_load, idle_after, cuts, loads } =
                Job::Soak(length).findings();
            let section = &mut row.section;
            section.note(format!("One run of {length:?}, with {cuts} cuts."));
            let loads = loads.into_iter().map(|(name, figures)| (name, Role::Context, figures));
            let loads = Standings(loads.collect());
            section.table(loads.table());

            let quarters = under_load.chunks_exact(under_load.len() / 4).map(typical);
            let quarters: Vec<_> = quarters.take(4).collect();
            let mut table = Table::new(&["When", "Memory", "Tasks", "Store keys"]);
            let names =
                ["idle before", "quarter 1", "quarter 2", "quarter 3", "quarter 4", "idle after"];
            let samples = [&[idle_before], &quarters[..], &[idle_after]].concat();
            for (name, Sample { memory, tasks, keys }) in names.into_iter().zip(samples) {
                table.push([name.to_owned(), mebibytes(memory), count(tasks), count(keys)]);
            }
            section.table(table);

            let (early, late) = (quarters[1], quarters[3]);
            section.target(
                "Memory, quarter 4 ÷ quarter 2",
                late.memory / early.memory,
                AtMost(1.1),
            );
            section.target("Tasks, quarter 4 ÷ quarter 2", late.tasks / early.tasks, AtMost(1.1));
            section.target(
                "Store keys left behind",
                idle_after.keys - idle_before.keys,
                AtMost(0.0),
            );
            section.target("Tasks left behind", idle_after.tasks - idle_before.tasks, AtMost(0.0));
            assert!(
                loads.0.iter().all(|(.., figures)| figures.throughput > 0.0),
                "a load got nowhere"
            );
            assert!(section.misses().next().is_none(), "the soak did not end flat");
            Ok(())
        },
    );
}

fn typical(samples: &[Sample]) -> Sample {
    let of = |part: fn(&Sample) -> f64| median(samples.iter().map(part)).unwrap_or_default();
    Sample { memory: of(|it| it.memory), tasks: of(|it| it.tasks), keys: of(|it| it.keys) }
}
