//! Locks that outlive their instance: reservations, and keys that are kept after a hold.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    Error, Hold, Lease,
    conformance::{LONG, SHORT, world::World},
};

cases! { lasting where lasting_claims:
    a_reservation_outlives_its_instance_and_is_confirmed_on_another,
    a_stale_token_does_not_touch_the_next_reservation,
    a_reservation_lasts_as_long_as_it_was_extended,
    a_key_is_kept_after_its_hold_and_its_instance,
}

async fn a_reservation_outlives_its_instance_and_is_confirmed_on_another(world: &World<'_>) {
    let (a, b) = tokio::join!(world.instance(SHORT), world.instance(LONG));
    let made = a.reservations("seat").unwrap().reserve(1, LONG).await.expect("the key is free");
    a.shutdown().await;
    a.probe.kill();
    sleep(2 * SHORT).await;

    let seats = b.reservations("seat").unwrap();
    assert!(matches!(seats.reserve(1, LONG).await, Err(Error::Busy)));
    assert!(matches!(b.try_lock(("seat", 1)).await, Err(Error::Busy)));
    let confirmed = seats.confirm(1, &made.token, async |hold: Hold| Ok::<_, ()>(hold.fence()));
    assert_eq!(confirmed.await.expect("the token is good"), Ok(made.fence));
    assert!(b.try_lock(("seat", 1)).await.expect("the key is free").fence() > made.fence);
}

async fn a_stale_token_does_not_touch_the_next_reservation(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let (here, there) = (a.reservations("seat").unwrap(), b.reservations("seat").unwrap());
    let first = here.reserve(1, SHORT).await.expect("the key is free");
    drop(b.lock(("seat", 1)).await.expect("the reservation runs out"));
    b.sees(("seat", 1), 0, 0).await;
    let second = there.reserve(1, LONG).await.expect("the key is free");

    assert!(matches!(here.release(1, &first.token).await, Err(Error::StaleToken)));
    assert!(matches!(here.extend(1, &first.token, LONG).await, Err(Error::StaleToken)));
    b.sees(("seat", 1), 1, 0).await;
    here.release(1, &second.token).await.expect("the token is good");
    b.sees(("seat", 1), 0, 0).await;
}

async fn a_reservation_lasts_as_long_as_it_was_extended(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let made = a.reservations("seat").unwrap().reserve(1, 2 * SHORT).await.expect("it is free");
    let seats = b.reservations("seat").unwrap();
    seats.extend(1, &made.token, LONG).await.expect("the token is good");
    sleep(3 * SHORT).await;
    seats.release(1, &made.token).await.expect("the token is still good");
}

async fn a_key_is_kept_after_its_hold_and_its_instance(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let kept = 2 * SHORT + Duration::from_millis(500);
    let guard = a.lock("job").lease(Lease::renewing(SHORT).keep_after(kept)).await;
    let ended = Instant::now();
    guard.expect("the key is free").release().await.expect("the store has heard");
    a.shutdown().await;
    a.probe.kill();
    let _next = b.lock("job").await.expect("the key is not kept for ever");
    assert!(ended.elapsed() >= kept.mul_f64(0.98), "it was kept for {:?}", ended.elapsed());
}
