use serde_json::{Value, from_value, json};
use tower_lock::{Lease, Settings, Wait};

use crate::world::{ms, secs};

#[test]
fn every_field_is_read() {
    let read: Settings = from_value(json!({
        "prefix": "staging:", "lease": "1m 30s", "fixed_lease": true, "max_hold": "1h",
        "expected_hold": "250ms", "max_waiters_per_key": 5, "max_waiters": 9, "store_timeout": "3s",
        "attempts": { "count": 3, "min_pause": "100ms", "max_pause": "500 ms" },
    }))
    .unwrap();
    let built = Settings::new()
        .prefix("staging:")
        .lease(Lease::fixed(secs(90)).max_hold(secs(3600)).expected_hold(ms(250)))
        .wait(Wait::attempts(3, ms(100)..=ms(500)))
        .max_waiters_per_key(5)
        .max_waiters(9)
        .store_timeout(secs(3));
    assert_eq!(read, built);
    assert_eq!(from_value::<Settings>(json!({})).unwrap(), Settings::new());
    let never = Settings::new().wait(Wait::NEVER);
    assert_eq!(from_value::<Settings>(json!({ "wait": "0s" })).unwrap(), never);
}

#[test]
fn a_misspelt_field_or_impossible_value_is_named() {
    let attempts = |count, min| json!({ "count": count, "min_pause": min, "max_pause": "1s" });
    let cases: [(Value, &str); 8] = [
        (json!({ "leese": "10s" }), "leese"),
        (json!({ "lease": "soon" }), "lease"),
        (json!({ "lease": "0s" }), "lease"),
        (json!({ "wait": 5 }), "wait"),
        (json!({ "max_waiters": 0 }), "max_waiters"),
        (json!({ "attempts": attempts(0, "1s") }), "attempts.count"),
        (json!({ "attempts": attempts(2, "2s") }), "attempts.min_pause"),
        (json!({ "attempts": attempts(2, "1s"), "wait": "1s" }), "not both"),
    ];
    for (settings, name) in cases {
        let error = from_value::<Settings>(settings).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}
