//! What happens when more is asked of a hot key than it can give.

use std::time::Duration;

use crate::{
    bench::Rows,
    child::Job,
    report::{
        section::Goal::{self, AtLeast, AtMost},
        standings::{Role, Standings, Who::Ours},
        units::mebibytes,
    },
    row::Row,
    run::{
        Entry,
        load::{Arrivals, Keys, Kind, Load, Work},
        stores::{Link, MissingFeature, Store},
    },
    scenarios::overload::{BUILD_UP, Findings, LONG_HOLDS, WATCHED_FOR},
};

pub fn rows(rows: &mut Rows) {
    let title = "Hot key at 150% of its capacity, network, 4 instances, 100 µs hold";
    rows.add("overloaded", title, |row| {
        row.stores.keep_only(&[]);
        let Findings { peak, overloaded, free_alone, free_beside, memory, long_holds_lost } =
            Job::Overload.findings();
        let [first, last] = memory.map(mebibytes);
        row.section.note(format!(
            "One run, watched for {WATCHED_FOR:?} after {BUILD_UP:?} of overload, beside \
             {LONG_HOLDS} holds that last throughout. Memory went from {first} to {last}."
        ));
        let lines = [
            ("hot key, 64 clients", peak),
            ("hot key, at 150%", overloaded),
            ("free keys, alone", free_alone),
            ("free keys, beside the overload", free_beside),
        ];
        let lines = lines.map(|(name, figures)| (name.to_owned(), Role::Context, figures));
        row.section.table(Standings(lines.into()).table());

        let ratio = |beside: Option<f64>, alone: Option<f64>| {
            Some(beside.unwrap_or(f64::INFINITY) / alone?)
        };
        let lost = long_holds_lost as f64 + overloaded.losses + free_beside.losses;
        row.section.target(
            "Throughput ÷ the peak",
            overloaded.throughput / peak.throughput,
            AtLeast(0.9),
        );
        row.section.target("Memory at the end ÷ at the start", memory[1] / memory[0], AtMost(1.05));
        row.target("Free keys' p50 ÷ alone", ratio(free_beside.p50, free_alone.p50), AtMost(1.25));
        row.target("Free keys' p99 ÷ alone", ratio(free_beside.p99, free_alone.p99), Goal::None);
        row.section.target("Leases lost", lost, AtMost(0.0));
        Ok(())
    });
    let hot = Load::hot(Work::Sleep(Duration::from_millis(20)));
    for (name, kind, load) in [
        ("sets", "Sets with one hot key", Load { keys: Keys::HotAndFresh, ..hot }.with_sets_of(3)),
        ("strict", "Strict order", Load { kind: Kind::StrictOrder, ..hot }),
    ] {
        let title = format!("{kind} at 5 times capacity, 20 ms round trip, 20 ms hold, 1 s wait");
        rows.add(&format!("overloaded-{name}"), &title, move |row| five_times(row, load));
    }
}

fn five_times(row: &mut Row, load: Load) -> Result<(), MissingFeature> {
    let far = |load| Entry::ours(Store::Redis, Link::Far, load);
    let busy = row.compare_in(1, 8.0, [far(Load { clients: 16, ..load })])?;
    let Some(capacity) = busy.throughput(Ours) else { return Ok(()) };
    let arrivals = Arrivals::PerSecond(5.0 * capacity.max(1.0));
    let crowd = far(Load { arrivals, wait: Some(Duration::from_secs(1)), ..load });
    let share = row.compare_in(1, 8.0, [crowd])?.throughput(Ours).map(|speed| speed / capacity);
    row.target("Throughput when overloaded ÷ capacity", share, AtLeast(0.8));
    Ok(())
}
