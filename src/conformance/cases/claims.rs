//! Placing, repeating and removing claims.

use futures_util::future::join_all;

use crate::{
    conformance::{
        LONG,
        client::{renewal_as, with_action},
        world::{World, eventually},
    },
    store::{
        Action, Inspection, MAX_NAME_LEN,
        Mode::{self, Exclusive, Permits, Shared},
        Reply,
    },
};

cases! { claims:
    modes_join_by_the_claim_rule,
    simultaneous_tries_never_overfill_a_key,
    a_repeated_try_is_the_same_claim,
    a_wrong_id_neither_renews_nor_releases,
    a_renewal_never_creates_a_claim,
    late_operations_leave_the_next_holder_alone,
    grants_rise_although_the_key_was_idle,
    a_batch_is_answered_in_order,
    renewals_in_one_batch_get_their_own_answers,
    a_batch_hands_a_key_on,
    a_downgrade_admits_readers_and_cannot_be_undone,
    another_semaphore_size_is_a_mismatch,
    inspection_names_the_holders,
    a_forced_release_removes_every_holder,
    similar_names_are_distinct;
}

const MODES: [Mode; 3] = [Exclusive, Shared, Permits(2)];

async fn modes_join_by_the_claim_rule(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    for first in MODES {
        for second in MODES {
            let name = world.name(&format!("{first}-{second}"));
            a.take(&name, first).await;
            let joined = !b.is_refused(&name, second).await;
            assert_eq!(joined, second.may_join(first, 1), "{second:?} after {first:?}");
        }
    }
    assert!(a.is_refused(&world.name("2-2"), Permits(2)).await, "a third of two permits");
    assert!(a.is_refused(&world.name("x-x"), Exclusive).await, "an instance excludes itself");
}

async fn simultaneous_tries_never_overfill_a_key(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    for (mode, room) in [(Exclusive, 1), (Permits(2), 2)] {
        // Tries that meet may refuse each other, as when votes are split, but not every time.
        let mut rounds_with_a_grant = 0;
        for round in 0.. {
            assert!(round < 50, "simultaneous tries as {mode:?} are hardly ever granted");
            let name = world.name(&format!("{mode}-{round}"));
            let tries = join_all([&a, &b, &a, &b].map(|client| client.try_take(&name, mode))).await;
            let granted = tries.iter().flatten().count();
            assert!(granted <= room, "{granted} claims were granted as {mode:?}");
            assert!(granted == room || !a.queues(), "only {granted} were granted as {mode:?}");
            rounds_with_a_grant += usize::from(granted > 0);
            if rounds_with_a_grant == 4 {
                break;
            }
        }
    }
}

async fn a_repeated_try_is_the_same_claim(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    for mode in MODES {
        let name = world.name(&mode.to_string());
        let held = a.take(&name, mode).await;
        for reply in [a.send(&held.op).await, a.renew(&held.op).await] {
            let Reply::Granted { grant, .. } = reply else { panic!("a repeat got {reply:?}") };
            assert!(mode != Exclusive || grant == held.grant, "one grant has one number");
        }
        assert_eq!(b.inspect(&name).await.holders.len(), 1);

        a.withdraw(&held.op).await;
        b.take(&name, Exclusive).await;
    }
}

async fn a_wrong_id_neither_renews_nor_releases(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    for mode in MODES {
        let name = world.name(&mode.to_string());
        let held = a.take(&name, mode).await;
        // The first differs from the holder only in its serial, the second only in its instance.
        let mut twin = b.op(Action::Renew, &name, mode);
        twin.claim.serial = held.op.claim.serial;
        for (client, wrong) in [(&a, a.op(Action::Renew, &name, mode)), (&b, twin)] {
            assert_eq!(client.renew(&wrong).await, Reply::Absent);
            client.withdraw(&wrong).await;
        }
        assert!(b.is_refused(&name, Exclusive).await, "a wrong id released {mode:?}");
        assert!(a.holds(&held.op).await);
    }
}

async fn a_renewal_never_creates_a_claim(world: &World<'_>) {
    let (client, name) = (world.client(LONG).await, world.name("key"));
    for mode in MODES {
        assert_eq!(client.send(&client.op(Action::Renew, &name, mode)).await, Reply::Absent);

        let held = client.take(&name, mode).await;
        client.withdraw(&held.op).await;
        assert_eq!(client.renew(&held.op).await, Reply::Absent);
        assert_eq!(client.inspect(&name).await, Inspection::default());
    }
}

async fn late_operations_leave_the_next_holder_alone(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let old = a.take(&name, Exclusive).await.op;
    a.withdraw(&old).await;
    let new = b.take(&name, Exclusive).await;

    for late in [renewal_as(&old, Shared), old.clone(), with_action(&old, Action::Withdraw)] {
        assert_eq!(a.send(&late).await, Reply::Absent, "a late {:?}", late.action);
        assert!(a.is_refused(&name, Shared).await, "a late {:?} let a reader in", late.action);
    }
    assert_eq!(b.grant_of(&new.op).await, Some(new.grant));
}

async fn grants_rise_although_the_key_was_idle(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let mut last = 0;
    for client in [&a, &a, &b, &a, &b, &b] {
        let held = client.take(&name, Exclusive).await;
        assert!(held.grant > last, "grant {} follows {last}", held.grant);
        assert!(held.grant < 1 << 53, "grant {} is too large for a fence", held.grant);
        last = held.grant;
        client.withdraw(&held.op).await;
    }
    let newcomer = world.client(LONG).await;
    assert!(newcomer.take(&name, Exclusive).await.grant > last, "a new instance starts lower");
}

async fn a_batch_is_answered_in_order(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    let batch: Vec<_> = (0..a.probe.capabilities.max_batch.min(24))
        .map(|index| a.op(Action::Try, &world.name(&index.to_string()), Exclusive))
        .collect();
    for op in batch.iter().step_by(3) {
        b.take(op.name(), Exclusive).await;
    }
    for (index, reply) in a.send_all(&batch).await.into_iter().enumerate() {
        let granted = matches!(reply, Reply::Granted { .. });
        assert_eq!(granted, index % 3 != 0, "reply {index} is {reply:?}");
    }
}

async fn renewals_in_one_batch_get_their_own_answers(world: &World<'_>) {
    let client = world.client(LONG).await;
    let (mut renewals, mut grants) = (Vec::new(), Vec::new());
    for index in 0..client.probe.capabilities.max_batch.min(7) {
        let held = client.take(&world.name(&index.to_string()), Exclusive).await;
        let is_gone = index % 3 == 1;
        if is_gone {
            client.withdraw(&held.op).await;
        }
        renewals.push(with_action(&held.op, Action::Renew));
        grants.push((!is_gone).then_some(held.grant));
    }
    let grant_in =
        |reply| if let Reply::Granted { grant, .. } = reply { Some(grant) } else { None };
    assert_eq!(Vec::from_iter(client.send_all(&renewals).await.into_iter().map(grant_in)), grants);
}

async fn a_batch_hands_a_key_on(world: &World<'_>) {
    let (client, name) = (world.client(LONG).await, world.name("key"));
    let old = client.take(&name, Exclusive).await;
    let new = || client.op(Action::Try, &name, Exclusive);
    let mut replies = Vec::new();
    let ops = [with_action(&old.op, Action::Withdraw), new(), new()];
    for batch in ops.chunks(client.probe.capabilities.max_batch) {
        replies.extend(client.send_all(batch).await);
    }
    let [Reply::Absent, Reply::Granted { grant, .. }, Reply::Absent] = replies[..] else {
        panic!("a withdrawal and two tries got {replies:?}");
    };
    assert!(grant > old.grant);
}

async fn a_downgrade_admits_readers_and_cannot_be_undone(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let writer = a.take(&name, Exclusive).await.op;
    a.send(&renewal_as(&writer, Permits(2))).await;
    assert!(b.is_refused(&name, Permits(2)).await, "a writer became a permit");

    let reader = renewal_as(&writer, Shared);
    assert!(a.holds(&reader).await);
    assert!(b.is_refused(&name, Exclusive).await, "a downgrade released the key");
    // As if it had been sent before the downgrade.
    a.renew(&writer).await;
    let other = b.take(&name, Shared).await.op;

    b.withdraw(&other).await;
    assert!(b.is_refused(&name, Exclusive).await, "one reader's withdrawal removed both");
    a.withdraw(&reader).await;
    b.take(&name, Exclusive).await;
}

async fn another_semaphore_size_is_a_mismatch(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    let held = a.take(&name, Permits(2)).await;
    let action = if b.queues() { Action::Queue } else { Action::Try };
    for (action, permits) in [(Action::Try, 1), (action, 3)] {
        let reply = b.send(&b.op(action, &name, Permits(permits))).await;
        assert_eq!(reply, Reply::Mismatch { permits: 2 });
    }
    let seen = b.inspect(&name).await;
    assert_eq!((seen.holders.len(), seen.waiting), (1, 0), "a mismatch was placed");

    a.withdraw(&held.op).await;
    let resized = async || {
        matches!(b.send(&b.op(Action::Try, &name, Permits(3))).await, Reply::Granted { .. })
    };
    eventually("an idle semaphore takes a new size", resized).await;
}

async fn inspection_names_the_holders(world: &World<'_>) {
    let (a, b) = world.client_pair().await;
    for mode in MODES {
        let name = world.name(&mode.to_string());
        assert_eq!(b.inspect(&name).await, Inspection::default());
        let holders = if mode == Exclusive { vec![&a] } else { vec![&a, &b] };
        for client in &holders {
            client.take(&name, mode).await;
        }

        let seen = b.inspect(&name).await;
        assert_eq!((seen.holders.len(), seen.waiting), (holders.len(), 0), "{seen:?}");
        for client in holders {
            let holder = seen.holders.iter().find(|holder| holder.instance == Some(client.id));
            let holder = holder.unwrap_or_else(|| panic!("{} is not in {seen:?}", client.id));
            assert_eq!(holder.mode, mode);
            let plausible = |left| LONG / 100 < left && left < LONG * 10;
            assert!(holder.lease_left.is_none_or(plausible), "{holder:?} asked for {LONG:?}");
        }
    }
}

async fn a_forced_release_removes_every_holder(world: &World<'_>) {
    let ((a, b), name) = (world.client_pair().await, world.name("key"));
    assert_eq!(b.force_release(&name).await, 0);
    for (mode, holders) in [(Exclusive, 1), (Shared, 3), (Permits(2), 2)] {
        let mut claims = Vec::new();
        for _ in 0..holders {
            claims.push(a.take(&name, mode).await.op);
        }
        assert_eq!(b.force_release(&name).await, holders);
        for claim in claims {
            assert_eq!(a.renew(&claim).await, Reply::Absent);
        }
    }
}

async fn similar_names_are_distinct(world: &World<'_>) {
    const SUFFIXES: &[&str] = &[
        "", "k", "K", "k ", " k", "k\0", "k\0x", "k\n", "k/", "k/1", "k/..", "k%2F1", "k:q", "k*",
        "k_", "{k}", "{k}x", "}k", "{}", "k'; --", "k\"\\", "e", "\u{e9}", "e\u{301}", "🔒", "🔓",
    ];
    let room = MAX_NAME_LEN - world.name("a").len();
    let fillers = ["k".repeat(999), "k".repeat(room), "🔒".repeat(room / 4)];
    let long = fillers.iter().flat_map(|filler| [format!("{filler}a"), format!("{filler}b")]);
    let names: Vec<_> =
        SUFFIXES.iter().map(ToString::to_string).chain(long).map(|end| world.name(&end)).collect();

    let (a, b) = world.client_pair().await;
    let mut claims = Vec::new();
    for name in &names {
        claims.push(a.take(name, Exclusive).await.op);
    }
    for claim in claims {
        let name = claim.name();
        assert!(b.is_refused(name, Exclusive).await, "{name:?} is not held");
        assert_eq!(b.inspect(name).await.holders.len(), 1, "holders of {name:?}");
        a.withdraw(&claim).await;
    }
}
