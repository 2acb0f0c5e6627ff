//! `Acquire::lead`.

use std::{assert_matches, future::pending, sync::Arc};

use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};
use tower_lock::{Error, Hold};

use crate::{probe::Probe, *};

type Campaign = JoinHandle<Result<&'static str, Error>>;

async fn campaign(locker: &Locker, probe: &Probe) -> Campaign {
    let probe = probe.clone();
    let campaign = tokio::spawn(locker.lock("leader").lead(|_| probe.work(pending::<()>())));
    sleep(MOMENT).await;
    campaign
}

#[tokio::test(start_paused = true)]
async fn one_instance_leads_for_as_long_as_it_lives_and_is_not_warned_about() {
    crate::log::capture();
    let ((_, here, there), probe) = (two_instances(), Probe::default());
    let campaigns = [campaign(&here, &probe).await, campaign(&there, &probe).await];
    sleep(secs(1000)).await;
    assert_eq!((probe.started(), probe.inside(), crate::log::count("WARN")), (1, 1, 0));
    assert!(campaigns.iter().all(|campaign| !campaign.is_finished()));
}

#[tokio::test(start_paused = true)]
async fn a_leader_campaigns_again_after_a_loss_and_through_an_outage() {
    let ((store, locker, _), probe) = (two_instances(), Probe::default());
    let fences = Arc::new(Mutex::new(vec![]));
    let (seen, work) = (fences.clone(), probe.clone());
    tokio::spawn(locker.lock("leader").lead(async move |hold: Hold| {
        seen.lock().push(hold.fence());
        work.work(pending::<()>()).await
    }));
    sleep(secs(1)).await;
    store.lose_leases();
    sleep(secs(1)).await;
    assert_eq!((probe.started(), probe.inside()), (2, 1));

    store.set_down(true);
    sleep(LEASE * 9).await;
    assert_eq!(probe.inside(), 0);
    store.set_down(false);
    sleep(secs(2)).await;
    assert_eq!((probe.started(), probe.inside(), probe.most_inside()), (3, 1, 1));
    assert!(fences.lock().is_sorted_by(|earlier, later| earlier < later));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_hands_over_within_a_second() {
    let ((_, here, there), probe) = (two_instances(), Probe::default());
    let (leader, follower) = (campaign(&here, &probe).await, campaign(&there, &probe).await);
    let began = Instant::now();
    here.shutdown().await;
    sleep(MOMENT).await;
    assert!(began.elapsed() < secs(1));
    assert_eq!((probe.started(), probe.inside(), probe.most_inside()), (2, 1, 1));
    assert_matches!(leader.await.unwrap(), Err(Error::ShuttingDown));
    assert!(!follower.is_finished());
}

#[tokio::test(start_paused = true)]
async fn work_that_heeds_a_shutdown_ends_in_its_own_way() {
    let (_, locker, _) = two_instances();
    let watched = locker.clone();
    let leader = tokio::spawn(locker.lock("leader").lead(async move |hold: Hold| {
        watched.shutting_down().await;
        sleep(MOMENT * 10).await;
        hold.is_held()
    }));
    sleep(MOMENT).await;
    locker.shutdown().await;
    assert!(leader.await.unwrap().unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_dropped_leader_resigns_and_a_hopeless_campaign_ends() {
    let ((store, locker, _), probe) = (two_instances(), Probe::default());
    campaign(&locker, &probe).await.abort();
    sleep(MOMENT).await;
    assert_eq!((probe.started(), probe.inside(), store.keys_in_use()), (1, 0, 0));
    assert_matches!(locker.lock("").lead(async |_| ()).await, Err(Error::InvalidKey(_)));
}
