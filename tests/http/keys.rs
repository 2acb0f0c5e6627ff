//! Which key a request names, however it spells it.

use axum::{
    Extension, Router,
    extract::{Path, Request},
    routing,
};
use http::StatusCode;
use tower::{Layer, ServiceExt};
use tower_lock::{
    Cause, Hold, LockLayer, Locker, Refusal,
    key::{self, Extractor, Ids},
};
use uuid::Uuid;

use crate::rig::*;

const MISSING: &str = "400 key_missing";
const REPEATED: &str = "400 key_repeated";
const INVALID: &str = "400 key_invalid";
const UNSUPPORTED: &str = "415 body_unsupported";
const MISCONFIGURED: &str = "500 lock_misconfigured";

fn layer(id: Extractor) -> LockLayer {
    LockLayer::new(&Locker::memory(), "k", id)
}

async fn found(id: Extractor, request: Request) -> String {
    ask(&app(layer(id), show_keys), request).await
}

async fn assert_finds(
    id: Extractor,
    request: fn(&'static str) -> Request,
    rows: &[[&'static str; 2]],
) {
    for [sent, expected] in rows {
        assert_eq!(found(id.clone(), request(sent)).await, *expected, "for {sent}");
    }
}

fn by_path(id: Extractor) -> Router {
    Router::new().route("/{id}", routing::post(show_keys)).route_layer(layer(id))
}

#[tokio::test]
async fn a_number_in_the_path_is_one_id_however_it_is_spelt() {
    for id in [key::path::<u64>("id"), key::path_segment::<u64>(0), key::path::<u128>("id")] {
        let app = by_path(id);
        for uri in ["/7", "/007", "/%37", "/+7", "/7?id=8"] {
            assert_eq!(ask(&app, post(uri)).await, "k:7", "for {uri}");
        }
        for uri in ["/seven", "/-7", "/7.0", "/%2537", "/%FF"] {
            assert_eq!(ask(&app, post(uri)).await, INVALID, "for {uri}");
        }
    }
}

#[tokio::test]
async fn a_uuid_is_one_id_in_any_case_and_place() {
    let id = Uuid::from_u128(0xfeed_beef);
    let expected = format!("k:{id}");
    for spelt in [id.to_string(), id.to_string().to_uppercase(), id.simple().to_string()] {
        let in_path = post(&format!("/{spelt}"));
        assert_eq!(ask(&by_path(key::path::<Uuid>("id")), in_path).await, expected);
        let in_json = json(format!(r#"{{"id": "{spelt}"}}"#));
        assert_eq!(found(key::json::<Uuid>("id"), in_json).await, expected);
    }
}

#[tokio::test]
async fn newtypes_and_enums_parse_as_in_the_handler() {
    #[derive(serde::Deserialize)]
    struct Wrapped(Shelf);
    #[derive(Debug, serde::Deserialize)]
    enum Shelf {
        #[serde(rename = "top", alias = "upper")]
        Top,
    }
    impl std::fmt::Display for Wrapped {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "{:?}", self.0)
        }
    }
    let handler = async |Path(id): Path<Wrapped>, hold: Hold| format!("{id} {}", hold.key());
    let app = Router::new().route("/{id}", routing::post(handler));
    let app = app.route_layer(layer(key::path::<Wrapped>("id")));
    assert_eq!(ask(&app, post("/top")).await, "Top k:Top");
    assert_eq!(ask(&app, post("/upper")).await, "Top k:Top");
    assert_eq!(ask(&app, post("/floor")).await, INVALID);
}

#[tokio::test]
async fn a_query_names_its_id_once() {
    let rows = [
        ["/x?a=1&id=007", "k:7"],
        ["/x?%69d=%37", "k:7"],
        ["/x", MISSING],
        ["/x?ID=7", MISSING],
        ["/x?id=", MISSING],
        ["/x?id=7&id=7", REPEATED],
        ["/x?id=7&%69d=8", REPEATED],
    ];
    assert_finds(key::query::<u64>("id"), post, &rows).await;
    let rows = [["/x?id=a+b", "k:a b"], ["/x?id=a%20b", "k:a b"]];
    assert_finds(key::query::<String>("id"), post, &rows).await;
}

#[tokio::test]
async fn a_header_names_its_id_once() {
    let id = || key::header::<u64>("X-Order");
    let order = |value| with_header(post("/x"), "x-order", value);
    assert_finds(id(), order, &[["07", "k:7"], [" 7 ", "k:7"], ["7, 8", INVALID]]).await;
    assert_eq!(found(id(), post("/x")).await, MISSING);
    assert_eq!(found(id(), with_header(order("7"), "x-order", "8")).await, REPEATED);
}

#[tokio::test]
async fn a_json_field_is_read_as_the_handler_reads_it() {
    let rows = [
        [r#" { "note": {"id": 1}, "list": [{"id": 2}], "id" : 7 } "#, "k:7"],
        [r#"{"\u0069d": 7}"#, "k:7"],
        [r#"{"id": 7, "\u0069d": 8}"#, REPEATED],
        [r#"{"id": null, "id": 8}"#, REPEATED],
        [r#"{"id": null}"#, MISSING],
        ["{}", MISSING],
        ["", MISSING],
        ["[7]", INVALID],
        [r#"{"id": "7"}"#, INVALID],
        [r#"{"id": 7} {"id": 8}"#, INVALID],
        [r#"{"id": 7, "#, INVALID],
    ];
    assert_finds(key::json::<u64>("id"), json, &rows).await;
    let rows = [
        [r#"{"id": 1, "order": {"id": 7}}"#, "k:7"],
        [r#"{"order": {"id": 7}, "order": {}}"#, REPEATED],
        [r#"{"order": [7]}"#, INVALID],
        [r#"{"order": {}}"#, MISSING],
    ];
    assert_finds(key::json::<u64>("order.id"), json, &rows).await;
}

#[tokio::test]
async fn deep_nesting_beside_the_id_is_skipped() {
    let body = format!(r#"{{"a": {}{}, "id": 7}}"#, "[".repeat(200_000), "]".repeat(200_000));
    assert_eq!(found(key::json::<u64>("id"), json(body)).await, "k:7");
}

#[tokio::test]
async fn json_is_known_by_its_content_type() {
    let rows = [
        ["Application/JSON", "k:7"],
        ["application/json; charset=utf-8", "k:7"],
        ["application/merge-patch+json", "k:7"],
        ["text/plain", UNSUPPORTED],
        ["application/jsonl", UNSUPPORTED],
    ];
    assert_finds(key::json::<u64>("id"), |kind| post_body(kind, r#"{"id": 7}"#), &rows).await;
}

#[tokio::test]
async fn a_json_array_is_a_set_of_keys() {
    let rows = [
        [r#"{"ids": [2, 1, 2]}"#, "k:1 k:2"],
        [r#"{"ids": []}"#, MISSING],
        [r#"{"ids": 1}"#, INVALID],
        [r#"{"ids": [1, null]}"#, INVALID],
    ];
    assert_finds(key::json_each::<u64>("ids"), json, &rows).await;
    let rows = [
        [r#"{"items": [{"id": 1, "n": 5}, {"id": 2}]}"#, "k:1 k:2"],
        [r#"{"items": [{"id": 1}, {}]}"#, INVALID],
        [r#"{"items": [{"id": 1}, [2]]}"#, INVALID],
    ];
    assert_finds(key::json_each::<u64>("items[].id").optional(), json, &rows).await;
    assert_finds(key::json_each::<u64>("[]"), json, &[["[1, 2]", "k:1 k:2"]]).await;
}

#[tokio::test]
async fn ids_and_sets_past_their_limits_are_refused() {
    let set = |len: u64| json(format!("{:?}", Vec::from_iter(0..len)));
    assert_eq!(found(key::json_each::<u64>("[]"), set(256)).await.split(' ').count(), 256);
    assert_eq!(found(key::json_each::<u64>("[]"), set(257)).await, INVALID);
    let long = |len| post(&format!("/x?id={}", "a".repeat(len)));
    assert_eq!(found(key::query::<String>("id"), long(1024)).await.len(), 1026);
    assert_eq!(found(key::query::<String>("id"), long(1025)).await, INVALID);
}

#[tokio::test]
async fn a_form_is_in_the_body_except_for_get() {
    let id = || key::form::<u64>("id");
    let form = |body| post_body("Application/X-WWW-Form-Urlencoded; charset=UTF-8", body);
    assert_finds(id(), form, &[["a=b&id=%37", "k:7"], ["id=7&id=8", REPEATED], ["a=b", MISSING]])
        .await;
    assert_eq!(found(id(), request("GET", "/x?id=7")).await, "k:7");
    assert_eq!(found(id(), post("/x?id=7")).await, MISSING);
    assert_eq!(found(id(), json("id=7")).await, UNSUPPORTED);
}

#[tokio::test]
async fn only_an_absent_optional_id_goes_unlocked() {
    let id = || key::json::<u64>("id").optional();
    let rows = [["{}", "unlocked"], [r#"{"id": 7}"#, "k:7"], ["[7]", INVALID], ["{", INVALID]];
    assert_finds(id(), json, &rows).await;
    assert_eq!(found(id(), with_header(json("{}"), "content-encoding", "gzip")).await, UNSUPPORTED);
    assert_eq!(found(id(), post_body("text/plain", r#"{"id": 7}"#)).await, UNSUPPORTED);
}

#[tokio::test]
async fn the_parts_of_a_combined_id_cannot_run_together() {
    let part = key::query::<String>;
    let rows = [
        ["/x?a=acme&b=7", "k:acme:7"],
        ["/x?a=x:y&b=z", "k:x%3Ay:z"],
        ["/x?a=x&b=y:z", "k:x:y%3Az"],
        ["/x?a=x%253Ay&b=z", "k:x%253Ay:z"],
        ["/x?a=x", MISSING],
    ];
    assert_finds(part("a").and(part("b")), post, &rows).await;
    let rows = [["/x?a=1&b=2&c=3", "k:1:2:3"]];
    assert_finds(part("a").and(part("b")).and(part("c")), post, &rows).await;
    assert_finds(part("a").and(part("b").and(part("c"))), post, &rows).await;
}

#[tokio::test]
async fn several_extractors_make_one_set() {
    let account = key::query::<u64>;
    let rows = [["/x?from=2&to=1", "k:1 k:2"], ["/x?to=1", "k:1"], ["/x", "unlocked"]];
    assert_finds(account("from").also(account("to")).optional(), post, &rows).await;

    let cart = layer(key::fixed("acme").and(key::json_each::<u64>("ids")));
    let app = app(cart.also("coupon", key::json::<String>("code")), show_keys);
    let answer = ask(&app, json(r#"{"ids": [1, 2], "code": "x"}"#)).await;
    assert_eq!(answer, "coupon:x k:acme:1 k:acme:2");
}

#[tokio::test]
async fn closures_lock_skip_or_refuse() {
    fn decide(path: &str) -> Result<Ids, Refusal> {
        match path {
            "/one" => Ok(Ids::one(7)),
            "/two" => Ids::all([1, 2]),
            "/none" => Ids::all([0; 0]),
            "/skip" => Ok(Ids::skip()),
            _ => Err(Refusal::new(Cause::Rejected, "sold out").with_status(StatusCode::GONE)),
        }
    }
    let rows = [
        ["/one", "k:7"],
        ["/two", "k:1 k:2"],
        ["/none", MISSING],
        ["/skip", "unlocked"],
        ["/other", "410 rejected"],
    ];
    assert_finds(key::from_fn(|head| decide(head.uri.path())), post, &rows).await;
    let looked_up = key::from_async_fn(|head| async move {
        tokio::task::yield_now().await;
        decide(head.uri.path())
    });
    assert_finds(looked_up, post, &rows).await;
    let in_body = key::from_body_fn(|_, body| decide(str::from_utf8(body).unwrap()));
    assert_finds(in_body, |body| post_body("text/plain", body), &rows).await;
}

#[tokio::test]
async fn an_extension_gives_the_id_or_names_the_missing_layer() {
    #[derive(Clone)]
    struct User(u64);
    let app = app(layer(key::extension(|user: &User| user.0).optional()), show_keys);
    let answer = send(&app, post("/x")).await;
    assert_eq!(answer.brief(), MISCONFIGURED);
    assert!(answer.problem("detail").contains("::User`"));
    assert_eq!(ask(&app.layer(Extension(User(7))), post("/x")).await, "k:7");
}

#[tokio::test]
async fn however_it_is_mounted_the_layer_finds_the_key_or_refuses() {
    let lock = || layer(key::path::<u64>("id"));
    let routes = || Router::new().route("/orders/{id}", routing::post(show_keys));

    let by_layer = routes().layer(lock());
    assert_eq!(ask(&by_layer, post("/orders/7")).await, "k:7");
    let unmatched = send(&by_layer, post("/nowhere")).await;
    assert_eq!(unmatched.brief(), MISCONFIGURED);
    assert!(unmatched.problem("detail").contains("route_layer"));

    let by_route_layer = || routes().route_layer(lock());
    assert_eq!(send(&by_route_layer(), post("/nowhere")).await.status, 404);
    let nested = Router::new().nest("/shops/{shop}", by_route_layer());
    assert_eq!(ask(&nested, post("/shops/1/orders/7")).await, "k:7");
    let ambiguous = Router::new().nest_service("/shops/{id}", by_route_layer());
    assert_eq!(ask(&ambiguous, post("/shops/1/orders/7")).await, MISCONFIGURED);

    let outside = lock().layer(routes()).oneshot(post("/orders/7")).await.unwrap();
    assert_eq!(outside.extensions().get::<Refusal>().unwrap().cause(), Cause::Misconfigured);
}

#[tokio::test]
async fn a_hold_without_the_layer_is_a_wiring_mistake() {
    let app = Router::new().route("/", routing::post(async |_: Hold| "ran"));
    let answer = send(&app, post("/")).await;
    assert_eq!(answer.brief(), MISCONFIGURED);
    assert!(answer.problem("detail").contains("add a `LockLayer`"));
    assert_eq!(crate::log::count("add a `LockLayer`"), 1);
}

#[tokio::test]
async fn settings_that_cannot_work_panic_at_construction() {
    let bad: [fn(); 8] = [
        || _ = LockLayer::new(&Locker::memory(), "a:b", key::fixed(1)),
        || _ = layer(key::fixed(1)).permits(0),
        || _ = layer(key::fixed(1)).lease(secs(0)),
        || _ = layer(key::fixed(1)).body_timeout(secs(0)),
        || _ = key::fixed("a".repeat(1025)),
        || _ = key::header::<u64>("order id"),
        || _ = key::json::<u64>("order..id"),
        || _ = key::json::<u64>("items[].id"),
    ];
    for (row, build) in bad.into_iter().enumerate() {
        assert!(std::panic::catch_unwind(build).is_err(), "row {row}");
    }
}

#[tokio::test]
async fn a_document_that_serde_json_would_unwrap_is_refused() {
    let wrapped = r#"{"$serde_json::private::RawValue": "{\"id\": 7}"}"#;
    assert_eq!(found(key::json::<u64>("id").optional(), json(wrapped)).await, INVALID);
    let nested = json(format!(r#"{{"order": {}}}"#, wrapped.replace('$', "\\u0024")));
    assert_eq!(found(key::json::<u64>("order.id").optional(), nested).await, INVALID);
}

#[tokio::test]
async fn a_blank_optional_id_is_absent() {
    let form = |body| post_body("application/x-www-form-urlencoded", body);
    for id in [key::form::<String>("id"), key::form::<u64>("id")] {
        let rows = [["id=", "unlocked"], ["id&a=1", "unlocked"], ["id=&id=7", REPEATED]];
        assert_finds(id.optional(), form, &rows).await;
    }
    for id in [key::json::<String>("id"), key::json::<u64>("id"), key::json::<Uuid>("id")] {
        let rows = [[r#"{"id": ""}"#, "unlocked"], [r#"{"id": "", "id": 7}"#, REPEATED]];
        assert_finds(id.optional(), json, &rows).await;
    }
    assert_eq!(found(key::query::<Uuid>("id").optional(), post("/x?id=")).await, "unlocked");
    let rows = [[r#"["", 7]"#, INVALID]];
    assert_finds(key::json_each::<u64>("[]").optional(), json, &rows).await;
}

#[tokio::test]
async fn an_extractor_that_cannot_work_on_grpc_is_a_wiring_mistake() {
    let in_body = key::from_body_fn(|_, _| Ok(Ids::one(7)));
    for id in [key::json::<u64>("id"), key::form::<u64>("id"), key::query::<u64>("id"), in_body] {
        let mut call = post_body("application/grpc", "message");
        *call.version_mut() = http::Version::HTTP_2;
        let answer = send(&app(layer(id.optional()), show_keys), call).await;
        assert_eq!(answer.headers["grpc-status"], "13");
    }
    assert_eq!(crate::log::count("`key::header`"), 4);
}

#[tokio::test]
async fn a_wiring_mistake_names_its_route() {
    let routes = Router::new()
        .route("/a/{order}", routing::post(show_keys).route_layer(layer(key::path::<u64>("id"))))
        .route("/b/{order}", routing::post(async |_: Hold| "ran"));
    let app = Router::new().nest("/shop", routes);
    for name in ["a", "b"] {
        let route = format!("POST /shop/{name}/{{order}}");
        let answer = send(&app, post(&format!("/shop/{name}/7"))).await;
        assert!(answer.problem("detail").contains(&route), "{}", answer.body);
        assert_eq!(crate::log::count(&route), 1);
    }
}

#[tokio::test]
async fn a_combined_id_is_the_key_that_its_parts_name() {
    let seat = key::query::<u64>("event").and(key::json_each::<String>("[]"));
    let app = app(layer(seat), async |hold: Hold| {
        let has = |seat: &str| hold.fence_of(("k", 7, seat)).is_some();
        format!("{:?}", ["B:12", "100%", "B%3A12"].map(has))
    });
    let mut request = json(r#"["B:12", "100%"]"#);
    *request.uri_mut() = "/x?event=7".parse().unwrap();
    assert_eq!(ask(&app, request).await, "[true, true, false]");
}
