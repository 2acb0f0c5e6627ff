//! Extractors that look in the request's body.

use std::fmt::Display;

use http::{Method, header, request::Parts};
use mime::Mime;
use serde::de::DeserializeOwned;

use super::{Extractor, Ids, json::Path, text::Place};
use crate::{
    Cause, Refusal,
    http::{protocol::Protocol, read_ahead::Content},
};

/// The field at `path` in a JSON body: `"order"`, or `"order.id"` for a nested one.
///
/// The content type must be JSON, as for axum's `Json`. A `null` or `""` counts as missing.
///
/// # Panics
///
/// If `path` has an empty name in it, or goes through an array.
#[track_caller]
pub fn json<T: DeserializeOwned + Display>(path: &'static str) -> Extractor {
    let steps = Path::parse(path);
    assert!(!steps.has_array(), "`{path}` goes through an array: use `key::json_each`");
    json_at::<T>(steps, path)
}

/// Every id in a JSON array, locked together or not at all.
///
/// | `path` | Body |
/// |---|---|
/// | `"products"` | `{"products": [1, 2]}` |
/// | `"cart.items[].product"` | `{"cart": {"items": [{"product": 1}, {"product": 2}]}}` |
/// | `"[]"` | `[1, 2]` |
///
/// An empty array counts as missing, and one with more than [`Key::MAX_SET_LEN`] ids is refused.
///
/// # Panics
///
/// If `path` has an empty name in it.
///
/// [`Key::MAX_SET_LEN`]: crate::Key::MAX_SET_LEN
#[track_caller]
pub fn json_each<T: DeserializeOwned + Display>(path: &'static str) -> Extractor {
    json_at::<T>(Path::parse(path).ending_in_array_if_none(), path)
}

fn json_at<T: DeserializeOwned + Display>(path: Path, name: &str) -> Extractor {
    let place = Place::new("JSON field", name);
    Extractor::of_body(move |head, content| {
        let is_json = |mime: &Mime| {
            mime.type_() == mime::APPLICATION
                && (mime.subtype() == mime::JSON || mime.suffix() == Some(mime::JSON))
        };
        path.find::<T>(body_of_type(head, content, &place, "application/json", is_json)?, &place)
    })
}

/// The field called `name` in a URL-encoded form. As for axum's `Form`, a GET has it in the query.
pub fn form<T: DeserializeOwned + Display>(name: &'static str) -> Extractor {
    const FORM: &str = "application/x-www-form-urlencoded";
    let place = Place::new("form field", name);
    Extractor::of_body(move |head, content| {
        let encoded = match head.method {
            Method::GET => head.uri.query().unwrap_or_default().as_bytes(),
            _ => body_of_type(head, content, &place, FORM, |mime| mime.essence_str() == FORM)?,
        };
        place.parse_field::<T>(encoded, name)
    })
}

/// Like [`from_fn`](super::from_fn), with the whole body beside the head.
///
/// ```
/// use tower_lock::key::{self, Ids};
///
/// let lines = key::from_body_fn(|_head, body| Ids::all(String::from_utf8_lossy(body).lines()));
/// ```
pub fn from_body_fn<F>(find: F) -> Extractor
where
    F: Fn(&Parts, &[u8]) -> Result<Ids, Refusal> + Send + Sync + 'static,
{
    Extractor::of_body(move |head, content| find(head, content.bytes(&head.headers)?))
}

/// A body of another type is refused rather than called keyless: the handler might still read it.
fn body_of_type<'a>(
    head: &Parts,
    content: Content<'a>,
    place: &Place,
    usual: &str,
    accepts: impl Fn(&Mime) -> bool,
) -> Result<&'a [u8], Refusal> {
    if Protocol::of(&head.headers).is_grpc() {
        return Err(Refusal::never_on_grpc("body"));
    }
    let body = content.bytes(&head.headers)?;
    if body.is_empty() {
        return Err(place.missing());
    }
    let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|text| text.to_str().ok());
    if content_type.is_some_and(|text| text == usual || text.parse().is_ok_and(|m| accepts(&m))) {
        return Ok(body);
    }
    Err(Refusal::new(Cause::BodyUnsupported, format!("the content-type must be `{usual}`")))
}
