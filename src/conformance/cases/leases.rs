//! How long claims last. These go by the validity that the store reports, and expect an end only
//! of a dead instance's claims, since a store may tie them to a session.

use tokio::time::{Instant, sleep};

use crate::{
    conformance::{
        LONG, SHORT,
        client::with_action,
        world::{POLL, World, eventually},
    },
    store::{
        Action,
        Mode::{Exclusive, Permits, Shared},
        Reply, Signal,
    },
};

cases! { leases:
    a_claim_lasts_as_long_as_reported_and_then_ends,
    renewal_keeps_a_claim_past_its_lease,
    no_operation_shortens_a_lease;
    renewal_keeps_a_waiting_claim_in_its_place,
    a_grant_lengthens_a_waiting_lease_only_as_its_signal_says,
    a_grant_does_not_lengthen_a_dead_waiters_lease,
    the_first_renewal_after_a_grant_gives_the_full_lease,
    a_dead_waiter_is_passed_over,
}

async fn a_claim_lasts_as_long_as_reported_and_then_ends(world: &World<'_>) {
    let (holder, rival) = tokio::join!(world.client(SHORT), world.client(LONG));
    let name = world.name("key");
    let held = holder.take(&name, Exclusive).await;

    let watch_until = held.valid_until.min(Instant::now() + SHORT * 2);
    let mut next = None;
    while next.is_none() && Instant::now() < watch_until {
        next = rival.try_take(&name, Exclusive).await;
        assert!(next.is_none() || Instant::now() >= held.valid_until, "the claim ended early");
        sleep(POLL).await;
    }
    holder.probe.kill();
    let next = match next {
        Some(next) => next,
        None => rival.take_eventually(&name, Exclusive).await,
    };
    assert!(next.grant > held.grant);

    rival.withdraw(&next.op).await;
    assert_eq!(rival.renew(&held.op).await, Reply::Absent, "an expired claim came back");
}

async fn renewal_keeps_a_claim_past_its_lease(world: &World<'_>) {
    let (holder, rival) = tokio::join!(world.client(SHORT), world.client(LONG));
    let mut claims = Vec::new();
    for mode in [Exclusive, Shared, Permits(1)] {
        claims.push(holder.take(&world.name(&mode.to_string()), mode).await);
    }
    let end = Instant::now() + SHORT * 2;
    while Instant::now() < end {
        sleep(SHORT / 6).await;
        for held in &claims {
            let grant = holder.grant_of(&held.op).await.expect("a holder does not wait");
            assert!(held.op.mode != Exclusive || grant == held.grant, "the grant number changed");
        }
    }
    for held in claims {
        assert!(rival.is_refused(held.op.name(), Exclusive).await);
    }
}

async fn no_operation_shortens_a_lease(world: &World<'_>) {
    let (holder, rival) = world.client_pair().await;
    let mut claims = Vec::new();
    for (action, mode) in [(Action::Renew, Exclusive), (Action::Try, Shared)] {
        let held = holder.take(&world.name(&mode.to_string()), mode).await;
        let mut shorter = with_action(&held.op, action);
        shorter.lease = SHORT / 3;
        holder.send(&shorter).await;
        claims.push(held.op);
    }
    sleep(SHORT * 2).await;
    for claim in claims {
        assert!(rival.is_refused(claim.name(), Exclusive).await, "{:?} ended early", claim.mode);
    }
}

async fn renewal_keeps_a_waiting_claim_in_its_place(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let holder = a.take(&name, Exclusive).await.op;
    let first = b.queue(&name, Exclusive).await;
    let second = a.queue(&name, Exclusive).await;
    let end = Instant::now() + SHORT * 2;
    while Instant::now() < end {
        sleep(SHORT / 10).await;
        assert_eq!(tokio::join!(a.holds(&second), b.holds(&first)), (false, false));
    }
    a.withdraw(&holder).await;
    assert_eq!((a.holds(&second).await, b.holds(&first).await), (false, true));
}

async fn a_grant_lengthens_a_waiting_lease_only_as_its_signal_says(world: &World<'_>) {
    let (holder, waiter) = tokio::join!(world.client(LONG), world.client(SHORT * 2));
    let name = world.name("key");
    let held = holder.take(&name, Exclusive).await;
    let mut claim = waiter.op(Action::Queue, &name, Exclusive);
    claim.lease = LONG;
    assert!(matches!(waiter.send(&claim).await, Reply::Waiting { .. }));
    // The store's listener may still be starting.
    sleep(SHORT / 10).await;
    assert!(!waiter.holds(&claim).await, "a waiter passed the holder");

    let released = Instant::now();
    holder.withdraw(&held.op).await;
    let signal = waiter.wake_up(claim.claim, SHORT / 3).await;
    if let Some(Signal::Leased { valid_for, .. }) = signal {
        while released.elapsed() < valid_for.min(SHORT * 3) {
            let refused = holder.is_refused(&name, Exclusive).await;
            assert!(refused || released.elapsed() >= valid_for, "a leased claim ended early");
            sleep(POLL).await;
        }
    } else {
        waiter.probe.kill();
        holder.take_eventually(&name, Exclusive).await;
    }
}

async fn a_grant_does_not_lengthen_a_dead_waiters_lease(world: &World<'_>) {
    let (holder, waiter) = tokio::join!(world.client(LONG), world.client(SHORT));
    let name = world.name("key");
    let held = holder.take(&name, Exclusive).await;
    let mut claim = waiter.op(Action::Queue, &name, Exclusive);
    claim.lease = LONG;
    assert!(matches!(waiter.send(&claim).await, Reply::Waiting { .. }));

    waiter.probe.kill();
    // Its connections take a moment to close.
    sleep(SHORT / 5).await;
    holder.withdraw(&held.op).await;
    holder.take_eventually(&name, Exclusive).await;
}

async fn the_first_renewal_after_a_grant_gives_the_full_lease(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let held = a.take(&name, Exclusive).await;
    let claim = b.queue(&name, Exclusive).await;
    a.withdraw(&held.op).await;
    let reply = b.renew(&claim).await;
    let Reply::Granted { valid_for, .. } = reply else { panic!("the next in line got {reply:?}") };

    sleep((valid_for / 2).min(SHORT * 2)).await;
    assert!(a.is_refused(&name, Exclusive).await, "the claim ended with its waiting lease");
}

async fn a_dead_waiter_is_passed_over(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let doomed = world.client(SHORT).await;
    let holder = a.take(&name, Exclusive).await.op;
    doomed.queue(&name, Exclusive).await;
    doomed.queue(&name, Shared).await;
    let last = b.queue(&name, Exclusive).await;
    doomed.probe.kill();

    eventually("only the live waiter is left", async || {
        assert!(a.holds(&holder).await && !b.holds(&last).await, "a waiter passed the holder");
        a.inspect(&name).await.waiting == 1
    })
    .await;
    a.withdraw(&holder).await;
    assert!(b.holds(&last).await);
}
