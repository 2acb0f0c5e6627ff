//! Wrong commands, and stores that do not answer.

use std::io;

use crate::{
    Outcome, binary, on_store, run,
    support::{process::free_port, redis::RedisServer},
};

#[test]
fn the_store_is_named_on_either_side_of_the_command_or_in_the_environment() {
    let checked = run("memory://", &["check"]).text();
    assert!(checked.contains("- Locks exist in this process only"), "{checked}");
    assert_eq!(run("wrong", &["--store", "memory://", "check"]).text(), checked);
    assert_eq!(run("wrong", &["check", "--store", "memory://"]).text(), checked);

    let unnamed = run("", &["check"]);
    assert!(unnamed.status == 2 && unnamed.err.contains("--store URL"), "{unnamed:?}");
}

#[test]
fn a_mistake_is_told_apart_from_an_outage_and_neither_shows_the_password() {
    let url = |scheme| format!("{scheme}://user:hunter2@127.0.0.1:{}", free_port());
    let (redis, postgres, unknown) = (url("redis"), url("postgres"), url("mongodb"));
    let cases: [(&str, &[&str], i32); 12] = [
        (&redis, &["--help"], 0),
        (&redis, &["list", "--help"], 0),
        (&redis, &[], 2),
        (&redis, &["inspect", ""], 2),
        (&unknown, &["list"], 2),
        ("", &[&redis, "list"], 2),
        ("", &["list", &redis], 2),
        ("", &["list", &format!("--json={redis}")], 2),
        ("", &["list", "--store", "user:hunter2@127.0.0.1"], 2),
        (&redis, &["list"], 3),
        (&redis, &["release", "order:7", "--json"], 3),
        (&postgres, &["check"], 3),
    ];
    for (url, args, status) in cases {
        let outcome = run(url, args);
        assert_eq!(outcome.status, status, "{args:?}: {outcome:?}");
        assert_eq!((outcome.err.is_empty(), outcome.out.is_empty()), (status == 0, status != 0));
        assert!(!format!("{outcome:?}").contains("hunter2"), "{args:?}: {outcome:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wrong_password_is_named_but_not_shown() {
    let redis = RedisServer::start_with(&["--requirepass", "right"]).await;
    let refused = run(&format!("redis://:hunter2@{}", redis.address()), &["check"]);
    assert!(refused.status == 3 && refused.err.contains("password"), "{refused:?}");
    assert!(!refused.err.contains("hunter2"), "{refused:?}");
}

#[test]
fn a_closed_pipe_changes_no_outcome() {
    for (args, status) in
        [(&["check"][..], 0), (&["--help"], 0), (&["release", "k"], 1), (&["x"], 2)]
    {
        let (_, closed) = io::pipe().unwrap();
        let mut command = on_store("memory://", &binary());
        command.args(args).stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(Outcome::of(&mut command).status, status, "{args:?}");
    }
}
