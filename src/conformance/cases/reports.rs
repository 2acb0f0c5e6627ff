//! What an operator sees.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    Key,
    conformance::world::{World, eventually},
    store::Store,
};

cases! { reports where reports:
    pages_list_the_keys_in_use_under_a_prefix_and_no_others,
    a_holder_shows_its_owner_and_its_age,
    a_listed_name_can_be_inspected_and_released,
}

async fn pages_list_the_keys_in_use_under_a_prefix_and_no_others(world: &World<'_>) {
    let (a, b) = world.pair().await;
    // Each of these means something in a pattern or a path.
    let prefix = "p%_*?[a]\\/:";
    let wanted = ["1", "2", "3", "A", "a", "a/b", "{x}", "ü\0 "].map(|id| format!("{prefix}{id}"));
    let others = ["p", "pxxxxa/:1", "q"].map(String::from);
    let _writer = a.lock_all(wanted[..6].iter().chain(&others)).await.expect("they are free");
    let _reader = a.lock_all(&wanted[6..]).shared().await.expect("they are free");

    let (mut listed, mut cursor) = (BTreeSet::new(), None);
    loop {
        let page = b.probe.list(&world.name(prefix), cursor.as_deref(), 3).await.expect("it lists");
        listed.extend(page.items);
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }
    assert_eq!(listed, wanted.iter().map(|name| world.name(name)).collect());
}

async fn a_holder_shows_its_owner_and_its_age(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let (asked_at, least) = (Instant::now(), Duration::from_millis(300));
    let _guard = a.lock("key").await.expect("the key is free");
    sleep(least).await;
    eventually("the holder shows its owner and its age", async || {
        let report = b.describe("key").await.expect("the store answers");
        let Some(held_for) = report.holders[0].held_for else { return false };
        assert!((least / 2..asked_at.elapsed() + least).contains(&held_for), "{held_for:?}");
        report.holders[0].owner.as_ref() == Some(&a.owner)
    })
    .await;
}

async fn a_listed_name_can_be_inspected_and_released(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let guard = a.lock(("order", "x".repeat(Key::MAX_ID_LEN))).await.expect("the key is free");
    let mut page = b.list(None).await.expect("it lists");
    while page.items.is_empty() {
        page = b.list(Some(&page.next.expect("the key is on some page"))).await.expect("it lists");
    }
    let name = &page.items[0].name;
    assert_eq!(b.inspect(name).await.expect("it answers").holders[0].instance, Some(a.instance()));
    assert_eq!(b.force_release(name).await.expect("it answers"), 1);
    drop(guard);
}
