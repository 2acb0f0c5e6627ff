use std::{
    assert_matches,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use tokio::time::{Instant, sleep, timeout};
use tower_lock::{Error, Hold, Reservations};

use crate::world::{World, ms, secs};

fn seats(world: &World) -> Reservations {
    world.locker().reservations("seat").unwrap()
}

async fn pay(_: Hold) -> Result<(), &'static str> {
    sleep(secs(1)).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_reservation_is_not_renewed_and_holds_up_no_shutdown() {
    let world = World::default();
    let locker = world.locker();
    let seats = locker.reservations("seat").unwrap();
    let made = seats.reserve(1, secs(600)).await.unwrap();
    assert!(!format!("{made:?}").contains(&made.token));
    let start = Instant::now();
    locker.shutdown().await;
    assert_eq!(start.elapsed(), ms(0));
    assert_matches!(seats.reserve(2, secs(600)).await, Err(Error::ShuttingDown));
    sleep(secs(599)).await;
    assert_eq!(world.store.keys_in_use(), 1);
    sleep(secs(1)).await;
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_token_works_as_people_paste_it_and_only_for_its_own_key() {
    let seats = seats(&World::default());
    let token = seats.reserve(1, secs(60)).await.unwrap().token;
    seats.reserve(2, secs(60)).await.unwrap();
    for (seat, wrong) in [(2, token.as_str()), (1, &token[1..31]), (1, ""), (1, "ü"), (1, "0")] {
        assert_matches!(seats.release(seat, wrong).await, Err(Error::StaleToken), "{wrong}");
    }
    seats.release(1, &format!(" {}\r\n", token.to_uppercase())).await.unwrap();
    assert_matches!(seats.reserve(2, secs(60)).await, Err(Error::Busy));
    assert_matches!(seats.reserve(1, ms(0)).await, Err(Error::InvalidSettings(_)));
}

#[tokio::test(start_paused = true)]
async fn a_double_click_pays_once_and_a_cancellation_beside_it_frees_nothing_early() {
    let world = World::default();
    let token = seats(&world).reserve(1, secs(60)).await.unwrap().token;
    let click = async |delay| {
        sleep(ms(delay)).await;
        seats(&world).confirm(1, &token, pay).await
    };
    let cancel = async {
        sleep(ms(100)).await;
        seats(&world).release(1, &token).await
    };
    let next_customer = async {
        sleep(ms(500)).await;
        seats(&world).reserve(1, secs(60)).await
    };
    let (first, second, cancel, next) = tokio::join!(click(0), click(1), cancel, next_customer);
    assert_matches!(first, Ok(Ok(())));
    assert_matches!((second, cancel), (Err(Error::StaleToken), Err(Error::StaleToken)));
    assert_matches!(next, Err(Error::Busy));
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_confirmation_that_begins_in_time_is_renewed_to_its_end_even_if_its_caller_leaves() {
    let world = World::default();
    let (seats, paid) = (seats(&world), Arc::new(AtomicU32::new(0)));
    let token = seats.reserve(1, secs(1)).await.unwrap().token;
    let counter = paid.clone();
    let slowly = async move |_| {
        sleep(secs(60)).await;
        Ok::<_, ()>(counter.fetch_add(1, SeqCst))
    };
    assert!(timeout(secs(1), seats.confirm(1, &token, slowly)).await.is_err());
    sleep(secs(58)).await;
    assert_matches!(seats.reserve(1, secs(1)).await, Err(Error::Busy));
    sleep(secs(2)).await;
    assert_eq!(paid.load(SeqCst), 1);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_declined_card_keeps_the_seat() {
    let world = World::default();
    let seats = seats(&world);
    let token = seats.reserve(1, secs(600)).await.unwrap().token;
    let declined = seats.confirm(1, &token, async |_| Err::<(), _>("declined")).await;
    assert_matches!(declined, Ok(Err("declined")));
    sleep(secs(300)).await;
    assert_matches!(seats.confirm(1, &token, pay).await, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_after_the_payment_does_not_let_the_token_pay_again() {
    let world = World::default();
    let token = seats(&world).reserve(1, secs(600)).await.unwrap().token;
    let outage = async {
        sleep(ms(900)).await;
        world.store.set_down(true);
        sleep(secs(2)).await;
        world.store.set_down(false);
        seats(&world).confirm(1, &token, pay).await
    };
    let here = seats(&world);
    let (first, second) = tokio::join!(here.confirm(1, &token, pay), outage);
    assert_matches!((first, second), (Ok(Ok(())), Err(Error::StaleToken)));
}

#[tokio::test(start_paused = true)]
async fn a_reservation_whose_reply_was_lost_does_not_block_its_seat() {
    let world = World::default();
    let seats = seats(&world);
    world.delay_replies(secs(3600));
    assert_matches!(seats.reserve(1, secs(600)).await, Err(Error::Unavailable(_)));
    world.delay_replies(ms(0));
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_payment_just_before_a_long_outage_is_reported_and_its_token_is_spent_afterwards() {
    let world = World::default();
    let (seats, store) = (seats(&world), world.store.clone());
    let token = seats.reserve(1, secs(600)).await.unwrap().token;
    let pay_as_the_store_fails = async move |_| {
        store.set_down(true);
        Ok::<_, ()>("receipt")
    };
    assert_matches!(seats.confirm(1, &token, pay_as_the_store_fails).await, Ok(Ok("receipt")));
    sleep(secs(30)).await;
    world.store.set_down(false);
    // First before the store has heard that it is spent, and then after.
    for _ in 0..2 {
        assert_matches!(seats.confirm(1, &token, pay).await, Err(Error::StaleToken));
        sleep(secs(2)).await;
    }
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_first_try_that_lands_late_does_not_revive_a_token() {
    let world = World::default();
    let seats = seats(&world);
    world.delay_requests(secs(5));
    let mend = async {
        sleep(ms(1)).await;
        world.delay_requests(ms(0));
    };
    let token = tokio::join!(seats.reserve(1, secs(600)), mend).0.unwrap().token;
    seats.confirm(1, &token, pay).await.unwrap().unwrap();
    sleep(secs(60)).await;
    assert_matches!(seats.confirm(1, &token, pay).await, Err(Error::StaleToken));
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_hold_has_no_token_and_is_not_in_the_way_once_it_has_ended() {
    let locker = World::default().locker();
    let seats = locker.reservations("seat").unwrap();
    let guard = locker.lock(("seat", 1)).await.unwrap();
    let first_claim = format!("{}{:016x}", locker.instance(), 1 << 28);
    assert_matches!(seats.release(1, &first_claim).await, Err(Error::StaleToken));
    drop(guard);
    let token = seats.reserve(1, secs(60)).await.unwrap().token;

    let downgrade = seats.confirm(1, &token, async |hold: Hold| hold.downgrade()).await;
    assert_matches!(downgrade, Ok(Err(Error::Upgrade)));
}

#[tokio::test(start_paused = true)]
async fn a_cancellation_that_lands_late_does_not_free_the_seat_under_a_payment() {
    let world = World::default();
    let (here, there) = (seats(&world), seats(&world));
    let token = here.reserve(1, secs(600)).await.unwrap().token;
    let pay_meanwhile = async {
        // The cancellation has its lock and has found the reservation, and is about to withdraw.
        sleep(ms(3)).await;
        world.delay_requests(secs(5));
        sleep(secs(3)).await;
        world.delay_requests(ms(0));
        there.confirm(1, &token, pay).await
    };
    let (cancelled, paid) = tokio::join!(here.release(1, &token), pay_meanwhile);
    assert_matches!(
        (&cancelled, &paid),
        (Ok(()), Err(Error::StaleToken)),
        "{cancelled:?} {paid:?}"
    );
}
