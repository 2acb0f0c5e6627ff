//! Another instance, in a process of its own, that is killed, frozen, or wrong about the time.

use std::{
    fs,
    process::Command,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::{sleep, timeout};
use tower_lock::Error;

use crate::{
    scene::{KEY, LONG, SHORT, Scene, settings, start},
    support::{
        process::{PATIENCE, Process, temp_dir},
        role,
        wire::Wire,
    },
};

#[derive(Serialize, Deserialize)]
enum Order {
    /// Answered with the fence, or with `None` if the key is busy.
    Lock {
        wait: Duration,
    },
    IsHeld,
    /// Answered with whether the hold was valid.
    Release,
    WallClock,
}

struct Remote {
    process: Process,
    wire: Wire,
}

impl Remote {
    /// Call this first in the test. In the child it never returns.
    async fn enter() {
        let Some((url, port)) = role::assigned::<(String, u16)>() else { return };
        let locker = settings(SHORT).connect(&url).await.unwrap();
        let mut wire = Wire::connect(port).await;
        let mut guard = None;
        while let Some(order) = wire.receive().await {
            match order {
                Order::Lock { wait } => {
                    guard = match locker.lock(KEY).wait(wait).await {
                        Err(Error::Busy) => None,
                        outcome => Some(outcome.unwrap()),
                    };
                    wire.send(&guard.as_ref().map(|guard| guard.fence())).await;
                }
                Order::IsHeld => wire.send(&guard.as_ref().unwrap().is_held()).await,
                Order::Release => wire.send(&guard.take().unwrap().release().await.is_ok()).await,
                Order::WallClock => wire.send(&SystemTime::now()).await,
            }
        }
        std::process::exit(0);
    }

    async fn start(scene: &Scene, variables: &[(&str, &str)]) -> Self {
        let (listener, port) = Wire::listen().await;
        let process = Process::spawn(&mut role::command(variables, &(scene.redis.url(), port)));
        let wire = timeout(PATIENCE, Wire::accept(&listener)).await.expect("the child starts");
        Self { process, wire }
    }

    async fn ask<T: DeserializeOwned>(&mut self, order: Order) -> T {
        self.wire.send(&order).await;
        timeout(PATIENCE, self.wire.receive()).await.ok().flatten().expect("the child answers")
    }

    async fn lock(&mut self) -> i64 {
        self.ask::<Option<i64>>(Order::Lock { wait: PATIENCE }).await.expect("the key frees up")
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_key_of_a_killed_holder_frees_up_within_its_lease() {
    Remote::enter().await;
    let scene = Scene::new(LONG).await;
    let mut remote = Remote::start(&scene, &[]).await;
    let fence = remote.lock().await;
    let waiter = start(scene.locker.lock(KEY));
    scene.sees(1, 1).await;
    let lease_left = scene.rival.inspect(KEY).await.unwrap().holders[0].lease_left;
    assert!(lease_left.unwrap() <= SHORT);

    drop(remote);
    assert!(scene.admit(waiter).await.fence() > fence);
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_frozen_holder_wakes_up_knowing_that_it_has_lost() {
    Remote::enter().await;
    let scene = Scene::new(LONG).await;
    let mut remote = Remote::start(&scene, &[]).await;
    let fence = remote.lock().await;
    remote.process.freeze();
    let next = scene.enter(scene.locker.lock(KEY)).await;
    assert!(next.fence() > fence);

    // With Redis silent, only its own clock can tell it.
    scene.redis.freeze();
    remote.process.thaw();
    assert!(!remote.ask::<bool>(Order::IsHeld).await);
    scene.redis.thaw();
    assert!(!remote.ask::<bool>(Order::Release).await);
    scene.assert_busy(&scene.rival).await;
    next.release().await.unwrap();
    drop(remote);
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server and faketime"]
async fn a_wall_clock_that_is_off_or_steps_changes_nothing() {
    Remote::enter().await;
    let scene = Scene::new(LONG).await;
    let library =
        Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
    let library = String::from_utf8(library.expect("faketime is installed").stdout).unwrap();
    let dir = temp_dir();
    let (file, next_file) = (dir.path().join("offset"), dir.path().join("next"));
    fs::write(&file, "+600").unwrap();
    let variables = [
        ("LD_PRELOAD", library.trim()),
        ("FAKETIME_TIMESTAMP_FILE", file.to_str().unwrap()),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ];
    let mut remote = Remote::start(&scene, &variables).await;
    let step_to = async |remote: &mut Remote, seconds: i64| {
        fs::write(&next_file, format!("{seconds:+}")).unwrap();
        fs::rename(&next_file, &file).unwrap();
        let unix =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
        let offset =
            unix(remote.ask(Order::WallClock).await) as i64 - unix(SystemTime::now()) as i64;
        assert!((offset - seconds).abs() < 100, "the child's clock is {offset} s off");
    };

    for offset in [600, -600] {
        step_to(&mut remote, offset).await;
        let before = scene.enter(scene.locker.lock(KEY)).await;
        assert_eq!(remote.ask::<Option<i64>>(Order::Lock { wait: SHORT / 4 }).await, None);
        let earlier_fence = before.fence();
        drop(before);

        let fence = remote.lock().await;
        step_to(&mut remote, -offset).await;
        sleep(SHORT * 5 / 4).await;
        scene.assert_busy(&scene.locker).await;
        assert!(remote.ask::<bool>(Order::Release).await, "the hold did not survive the step");

        let after = scene.enter(scene.locker.lock(KEY)).await;
        assert!(earlier_fence < fence && fence < after.fence());
    }
    drop(remote);
    scene.finish().await;
}
