//! Names that a service's clients chose.

use tower_lock::{Key, Settings};

use crate::{Outcome, binary, on_store, run, service, support::redis::RedisServer};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_name_stays_text_and_can_be_pasted_back() {
    let redis = RedisServer::start().await;
    let url = redis.url();
    let locker = service(&url, Settings::new().owner("web\x1b[2J\u{202e}")).await;
    let longest = "x".repeat(Key::MAX_ID_LEN);
    let ids = [
        "7",
        "注文",
        "a b ",
        "\x1b]0;x\x07\r\n\0",
        "\u{9b}\u{202e}",
        r#"it's "\d""#,
        "$HOME*",
        &longest,
    ];

    for id in ids {
        let guard = locker.lock(("order", id)).await.unwrap();
        let name = format!("lock:order:{id}");
        let (table, json) = (run(&url, &["list"]).text(), run(&url, &["list", "--json"]).text());
        let is_harmless = |it| matches!(it, ' '..='~' | '\n' | '注' | '文');
        assert!(table.chars().chain(json.chars()).all(is_harmless), "{table:?} {json:?}");
        assert_eq!((table.lines().count(), json.lines().count()), (2, 1), "{table:?}");

        let listed = table.lines().nth(1).unwrap().split("  exclusive").next().unwrap();
        let in_shell = format!("\"$0\" inspect --json {listed}");
        let mut found = vec![Outcome::of(on_store(&url, "sh").args(["-c", &in_shell, &binary()]))];
        let (logged, in_json) = (format!("{name:?}"), serde_json::to_string(&name).unwrap());
        let short = format!("order:{id}");
        let forms = [listed, &logged, &logged[1..logged.len() - 1], &in_json, &name, &short];
        // No argument can hold a NUL.
        let forms = forms.into_iter().filter(|form| !form.contains('\0'));
        found.extend(forms.map(|form| run(&url, &["inspect", "--json", form])));
        for (nth, key) in found.into_iter().map(Outcome::json).enumerate() {
            assert_eq!(key["name"], name, "form {nth}");
            assert_eq!(key["holders"][0]["instance"], locker.instance().to_string(), "{name:?}");
        }
        guard.release().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_name_never_releases_its_lookalike() {
    let redis = RedisServer::start().await;
    let url = redis.url();
    let locker = service(&url, Settings::new()).await;
    let _held = locker.lock_all(["a\nb", r"a\nb", "k", "lock:k"]).await.unwrap();
    let is_held = async |name| !locker.describe(Key::exact("any", name)).await.unwrap().is_idle();

    let unclear = run(&url, &["release", r"lock:a\nb"]);
    assert!(unclear.status == 2 && unclear.err.contains(r#""lock:a\\nb""#), "{unclear:?}");
    run(&url, &["release", r#""lock:a\nb""#]).text();
    assert_eq!((is_held("lock:a\nb").await, is_held(r"lock:a\nb").await), (false, true));

    run(&url, &["release", "lock:k"]).text();
    assert_eq!((is_held("lock:k").await, is_held("lock:lock:k").await), (false, true));

    redis.run(&["SET", "session:1", "not a lock"]).await;
    assert_eq!(run(&url, &["release", "session:1"]).status, 1);
    assert!(redis.query::<bool>(&["EXISTS", "session:1"]).await);
}
