//! Requests, and the extractor that finds the key in each shape of them.

use std::{fmt::Write, future::ready, sync::LazyLock};

use axum::body::Body;
use http::{HeaderValue, Method, Request, header::CONTENT_TYPE, request::Parts};
use serde::{Deserialize, Serialize};
use tower_lock::{
    Key, Refusal,
    key::{self, Extractor, Ids},
};

use super::load::Order;

pub const ROUTE: &str = "/items/{id}";
/// The layer's default limit.
pub const LARGEST_BODY: usize = 2 << 20;

const PATH_START: &str = "/items/";

/// Where the layer finds the id. The path always has it too, for the handler and the peers.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Shape {
    Segment,
    /// A path segment as long as an id may be.
    LongSegment,
    /// A parameter of an axum route.
    Routed,
    Query,
    Header,
    /// The last field of a body of at most so many bytes.
    Json(usize),
    JsonArray,
    Form,
    Extension,
    Fixed,
    /// Reads every id of a set.
    Closure,
    AsyncClosure,
    Combined,
}

#[derive(Clone)]
struct User(u64);

impl Shape {
    pub fn extractor(self) -> Extractor {
        match self {
            Self::Segment => key::path_segment::<u64>(1),
            Self::LongSegment => key::path_segment::<String>(1),
            Self::Routed => key::path::<u64>("id"),
            Self::Query => key::query::<u64>("id"),
            Self::Header => key::header::<u64>("x-id"),
            Self::Json(_) => key::json::<u64>("id"),
            Self::JsonArray => key::json_each::<u64>("ids"),
            Self::Form => key::form::<u64>("id"),
            Self::Extension => key::extension(|user: &User| user.0),
            Self::Fixed => key::fixed("all"),
            Self::Closure => key::from_fn(all_ids),
            Self::AsyncClosure => key::from_async_fn(|head| ready(all_ids(&head))),
            Self::Combined => key::header::<u64>("x-id").and(key::path_segment::<u64>(1)),
        }
    }

    pub fn request(self, order: &Order) -> Request<Body> {
        let id = order.ids[0];
        let mut request = match self {
            Self::Json(size) => with_body("application/json", json_of_size(size, id)),
            Self::JsonArray => with_body("application/json", format!(r#"{{"ids":[{id}]}}"#)),
            Self::Form => with_body("application/x-www-form-urlencoded", format!("id={id}")),
            _ => Request::new(Body::empty()),
        };
        match self {
            Self::Header | Self::Combined => _ = request.headers_mut().insert("x-id", id.into()),
            Self::Extension => _ = request.extensions_mut().insert(User(id)),
            _ => {}
        }
        *request.method_mut() = if order.shared { Method::GET } else { Method::POST };
        *request.uri_mut() = self.uri(&order.ids).try_into().expect("a valid path");
        request
    }

    fn uri(self, ids: &[u64]) -> String {
        let mut digits = core::fmt::NumBuffer::new();
        let mut uri = String::with_capacity(32);
        uri.push_str(PATH_START);
        if self == Self::LongSegment {
            uri.push_str(&"0".repeat(Key::MAX_ID_LEN - ids[0].format_into(&mut digits).len()));
        }
        for &id in ids {
            uri.push_str(id.format_into(&mut digits));
            uri.push(',');
        }
        uri.pop();
        if self == Self::Query {
            write!(uri, "?id={}", ids[0]).expect("a string takes any text");
        }
        uri
    }
}

/// The ids in a path, with commas between them.
pub fn id_list(path: &str) -> &str {
    &path[PATH_START.len()..]
}

fn all_ids(head: &Parts) -> Result<Ids, Refusal> {
    Ids::all(id_list(head.uri.path()).split(','))
}

fn with_body(content_type: &'static str, body: String) -> Request<Body> {
    let mut request = Request::new(Body::from(body));
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    request
}

fn json_of_size(size: usize, id: u64) -> String {
    const LINE: &str = r#"{"sku":"A-1042","quantity":2},"#;
    static LINES: LazyLock<String> = LazyLock::new(|| LINE.repeat(LARGEST_BODY / LINE.len()));

    let (start, end) = (r#"{"lines":["#, format!(r#"{{}}],"id":{id}}}"#));
    let lines = (size - start.len() - end.len()) / LINE.len();
    [start, &LINES[..lines * LINE.len()], &end].concat()
}
