//! The order in which waiting claims are granted, and how they hear of it.

use std::time::Duration;

use futures_util::future::join_all;

use crate::{
    conformance::{
        client::{Client, renewal_as, with_action},
        world::World,
    },
    store::{
        Action,
        Mode::{self, Exclusive, Permits, Shared},
        Op, Reply, Signal,
    },
};

cases! { line: ;
    claims_are_granted_in_order_with_rising_numbers,
    readers_and_permits_at_the_head_are_granted_together,
    a_try_does_not_jump_the_line,
    a_repeated_claim_keeps_its_place,
    a_withdrawn_waiter_lets_those_behind_move_up,
    a_claim_queued_again_in_one_batch_goes_to_the_back,
    a_downgrade_grants_the_readers_at_the_head,
    a_forced_release_spares_the_waiters,
    a_promised_wake_up_comes_and_is_true,
}

/// Claims on one key from two instances in turn.
struct Line {
    name: String,
    claims: Vec<(Client, Op)>,
}

impl Line {
    async fn new(world: &World<'_>, modes: &[Mode]) -> Self {
        let ((a, b), name) = (world.client_pair().await, world.name("key"));
        let mut line = Self { name, claims: Vec::new() };
        for (client, &mode) in [a, b].into_iter().cycle().zip(modes) {
            let op = client.op(Action::Queue, &line.name, mode);
            tokio::join!(client.send(&op), line.renew());
            line.claims.push((client, op));
        }
        line
    }

    fn client(&self) -> &Client {
        &self.claims[0].0
    }

    async fn withdraw(&mut self, index: usize) {
        let (client, op) = self.claims.remove(index);
        client.withdraw(&op).await;
    }

    /// Whether each claim is granted. One after another, they would take longer than a waiting lease
    /// on a slow store.
    async fn renew(&self) -> Vec<bool> {
        // From the back, so that asking first gains nothing.
        let mut granted =
            join_all(self.claims.iter().rev().map(|(client, op)| client.holds(op))).await;
        granted.reverse();
        granted
    }

    /// Checks that the first `count` claims are granted, and that the rest wait.
    async fn expect_granted(&self, count: usize) {
        for (place, granted) in self.renew().await.into_iter().enumerate() {
            let mode = self.claims[place].1.mode;
            assert_eq!(granted, place < count, "whether {mode:?} in place {place} is granted");
        }
        let seen = self.client().inspect(&self.name).await;
        assert_eq!((seen.holders.len(), seen.waiting), (count, self.claims.len() - count));
    }
}

async fn claims_are_granted_in_order_with_rising_numbers(world: &World<'_>) {
    let mut line = Line::new(world, &[Exclusive; 4]).await;
    let mut last = None;
    while let Some((client, op)) = line.claims.first() {
        line.expect_granted(1).await;
        let grant = client.grant_of(op).await;
        assert!(grant > last, "grant {grant:?} follows {last:?}");
        last = grant;
        line.withdraw(0).await;
    }
}

async fn readers_and_permits_at_the_head_are_granted_together(world: &World<'_>) {
    let modes = [Exclusive, Shared, Shared, Permits(2), Permits(2), Permits(2), Shared];
    let mut line = Line::new(world, &modes).await;
    for granted in [1, 2, 1, 2, 2, 1, 1] {
        line.expect_granted(granted).await;
        line.withdraw(0).await;
    }
}

async fn a_try_does_not_jump_the_line(world: &World<'_>) {
    let line = Line::new(world, &[Shared, Exclusive]).await;
    assert!(line.client().is_refused(&line.name, Shared).await);
    line.expect_granted(1).await;
}

async fn a_repeated_claim_keeps_its_place(world: &World<'_>) {
    let mut line = Line::new(world, &[Exclusive; 3]).await;
    let [(holder, held), (waiter, waiting), _] = &line.claims[..] else { unreachable!() };
    assert!(matches!(holder.send(held).await, Reply::Granted { .. }));
    for action in [Action::Queue, Action::Try] {
        let reply = waiter.send(&with_action(waiting, action)).await;
        assert!(matches!(reply, Reply::Waiting { .. }), "a repeat as {action:?} got {reply:?}");
    }
    line.withdraw(0).await;
    line.expect_granted(1).await;
}

async fn a_withdrawn_waiter_lets_those_behind_move_up(world: &World<'_>) {
    let mut line = Line::new(world, &[Shared, Exclusive, Exclusive, Shared]).await;
    for granted in [1, 2] {
        line.withdraw(1).await;
        line.expect_granted(granted).await;
    }
}

async fn a_claim_queued_again_in_one_batch_goes_to_the_back(world: &World<'_>) {
    let mut line = Line::new(world, &[Exclusive; 2]).await;
    for _ in 0..3 {
        let (client, old) = line.claims.remove(0);
        let new = client.op(Action::Queue, &line.name, Exclusive);
        let ops = [with_action(&old, Action::Withdraw), new.clone()];
        for batch in ops.chunks(client.probe.capabilities.max_batch) {
            client.send_all(batch).await;
        }
        line.claims.push((client, new));
        line.expect_granted(1).await;
    }
}

async fn a_downgrade_grants_the_readers_at_the_head(world: &World<'_>) {
    let mut line = Line::new(world, &[Exclusive, Shared, Exclusive, Shared]).await;
    let (waiter, waiting) = &line.claims[2];
    // Only a granted claim can change its mode.
    waiter.send(&renewal_as(waiting, Shared)).await;

    let (holder, held) = &mut line.claims[0];
    held.mode = Shared;
    assert!(holder.holds(held).await);
    line.expect_granted(2).await;
}

async fn a_forced_release_spares_the_waiters(world: &World<'_>) {
    let mut line = Line::new(world, &[Shared, Shared, Exclusive, Exclusive]).await;
    assert_eq!(line.client().force_release(&line.name).await, 2);
    for (client, op) in line.claims.drain(..2) {
        assert_eq!(client.renew(&op).await, Reply::Absent);
    }
    line.expect_granted(1).await;
}

async fn a_promised_wake_up_comes_and_is_true(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    let mut promised = false;
    // Signals may be lost, above all while the listener starts, but not every time.
    for round in 0..8 {
        let name = world.name(&round.to_string());
        let held = a.take(&name, Exclusive).await;
        let claim = b.queue(&name, Exclusive).await;
        let early = b.wake_up(claim.claim, Duration::from_millis(100)).await;
        assert!(matches!(early, None | Some(Signal::Check(_))), "granted beside the holder");
        let reply = b.renew(&claim).await;
        let Reply::Waiting { will_wake, valid_for } = reply else { panic!("it got {reply:?}") };

        a.withdraw(&held.op).await;
        promised |= will_wake;
        let signal = if will_wake { b.wake_up(claim.claim, valid_for / 2).await } else { None };
        let grant = b.grant_of(&claim).await.expect("the next in line is granted");
        match signal {
            Some(
                Signal::Granted { grant: signalled, .. } | Signal::Leased { grant: signalled, .. },
            ) => return assert_eq!(signalled, grant),
            Some(_) => return,
            None => {}
        }
    }
    assert!(!promised, "`will_wake` was set, but no signal ever came");
}
