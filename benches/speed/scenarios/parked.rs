//! What waiters cost the store while another instance holds their key.

use std::{mem, time::Duration};

use tokio::time::sleep;
use tower_lock::Locker;

use super::counting;
use crate::run::{
    clients::Clients,
    contender::{Lock, RESOURCE},
    fleet::Fleet,
    load::{Load, Work},
    runtime,
};

/// With the time to settle, this stays within the default wait.
const WATCHED_FOR: Duration = Duration::from_secs(2);
const TIME_TO_SETTLE: Duration = Duration::from_millis(500);

pub fn operations_per_second(url: &str, waiters: usize) -> f64 {
    let runtime = runtime();
    runtime.block_on(async {
        let load = Load { instances: 1, clients: waiters, ..Load::hot(Work::Nothing) };
        let (locker, traffic) = counting::locker(url);
        let fleet = Fleet::of(&[Lock::ours(locker, &load)], &load);
        let holder = Locker::connect(url).await.expect("the locker connects");
        let _guard = holder.lock((RESOURCE, fleet.first_id)).await.expect("the key is free");

        let _clients = Clients::start(runtime.handle(), &fleet, &load);
        sleep(TIME_TO_SETTLE).await;
        mem::take(&mut *traffic.lock());
        sleep(WATCHED_FOR).await;
        let operations = traffic.lock().operations;
        operations as f64 / WATCHED_FOR.as_secs_f64()
    })
}
