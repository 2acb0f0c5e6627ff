//! Extractors that need only the request's head.

use std::{any::type_name, fmt::Display, sync::Arc};

use http::{HeaderName, request::Parts};
use percent_encoding::percent_decode;
use serde::de::DeserializeOwned;

use super::{Extractor, Ids, text::Place};
use crate::{Key, Refusal, http::protocol::Protocol};

/// The path parameter called `name` in axum's route, as in `/orders/{id}`.
///
/// Parameters exist only inside the router, so mount the layer with `route_layer`. A route with no
/// such parameter, or with two of that name through nesting, is a wiring mistake and a 500.
#[cfg(feature = "axum")]
pub fn path<T: DeserializeOwned + Display>(name: &'static str) -> Extractor {
    use axum::extract::{FromRequestParts, RawPathParams, rejection::RawPathParamsRejection};
    use futures_util::FutureExt;

    let place = Place::new("path parameter", name);
    let unrouted = move || {
        Refusal::misconfigured(format!(
            "the lock's id is the path parameter `{name}`, which this route does not have: mount \
             the layer with `route_layer` on routes that have `{{{name}}}` in their path"
        ))
    };
    Extractor::of_head(move |head| {
        let params = match RawPathParams::from_request_parts(head, &()).now_or_never() {
            Some(Ok(params)) => params,
            Some(Err(RawPathParamsRejection::InvalidUtf8InPathParam(error))) => {
                return Err(place.invalid(error));
            }
            _ => return Err(unrouted()),
        };
        let mut named = params.iter().filter(|&(param, _)| param == name);
        match (named.next(), named.next()) {
            (Some((_, text)), None) => place.parse::<T>(text),
            (None, _) => Err(unrouted()),
            _ => Err(Refusal::misconfigured(format!(
                "this route has two path parameters called `{name}`: rename one of them"
            ))),
        }
    })
}

/// The path's segment at `index`, percent-decoded, for a server with no router. In `/orders/7/pay`,
/// `7` is at 1.
pub fn path_segment<T: DeserializeOwned + Display>(index: usize) -> Extractor {
    let place = Place::new("path segment", index);
    Extractor::of_head(move |head| {
        let segment = head.uri.path().as_bytes().split(|&byte| byte == b'/').skip(1).nth(index);
        let segment = segment.filter(|text| !text.is_empty()).ok_or_else(|| place.missing())?;
        let text = percent_decode(segment).decode_utf8();
        place.parse::<T>(&text.map_err(|error| place.invalid(error))?)
    })
}

/// The query parameter called `name`.
pub fn query<T: DeserializeOwned + Display>(name: &'static str) -> Extractor {
    let place = Place::new("query parameter", name);
    Extractor::of_head(move |head| match head.uri.query() {
        None if Protocol::of(&head.headers).is_grpc() => Err(Refusal::never_on_grpc("query")),
        query => place.parse_field::<T>(query.unwrap_or_default().as_bytes(), name),
    })
}

/// The header, or gRPC metadata entry, called `name` in any letter case.
///
/// # Panics
///
/// If `name` is not a header name.
#[track_caller]
pub fn header<T: DeserializeOwned + Display>(name: &'static str) -> Extractor {
    let Ok(name) = HeaderName::try_from(name) else { panic!("`{name}` is not a header name") };
    let place = Place::new("header", &name);
    Extractor::of_head(move |head| {
        let value = place.only(head.headers.get_all(&name).iter())?;
        let text = str::from_utf8(value.as_bytes().trim_ascii());
        place.parse::<T>(text.map_err(|error| place.invalid(error))?)
    })
}

/// An id taken from the request extension of type `T`, such as the authenticated user.
///
/// The layer that inserts the extension goes outside this one. Without the extension the answer is
/// a 500, since no client can mend that.
///
/// ```
/// #[derive(Clone)]
/// struct User {
///     id: u64,
/// }
///
/// let buyer = tower_lock::key::extension(|user: &User| user.id);
/// ```
pub fn extension<T, Id>(id: impl Fn(&T) -> Id + Send + Sync + 'static) -> Extractor
where
    T: Send + Sync + 'static,
    Id: Display,
{
    Extractor::of_head(move |head| match head.extensions.get() {
        Some(extension) => Ok(Ids::one(id(extension))),
        None => Err(Refusal::misconfigured(format!(
            "the lock's id is in the extension `{}`, which the request does not have: put the \
             layer that inserts it outside the `LockLayer`",
            type_name::<T>()
        ))),
    })
}

/// The same id for every request: one lock for the whole route.
///
/// # Panics
///
/// If no key can have that id.
#[track_caller]
pub fn fixed(id: impl Display) -> Extractor {
    if let Err(error) = Key::new("fixed", &id).validate() {
        panic!("key::fixed: {error}");
    }
    let ids = Ids::one(id);
    Extractor::of_head(move |_| Ok(ids.clone()))
}

/// Whatever `find` makes of the request's head: ids to lock, a skip, or a refusal.
///
/// ```
/// use tower_lock::{Cause, Refusal, key::{self, Ids}};
///
/// let site = key::from_fn(|request| match request.uri.host() {
///     Some("localhost") => Ok(Ids::skip()),
///     Some(host) => Ok(Ids::one(host.to_lowercase())),
///     None => Err(Refusal::new(Cause::KeyMissing, "the request names no host")),
/// });
/// ```
pub fn from_fn<F>(find: F) -> Extractor
where
    F: Fn(&Parts) -> Result<Ids, Refusal> + Send + Sync + 'static,
{
    Extractor::of_head(move |head| find(head))
}

/// Like [`from_fn`], for an id that has to be looked up. `find` gets a copy of the request's head,
/// and runs before the lock is taken.
///
/// ```
/// use http::StatusCode;
/// use tower_lock::{Cause, Refusal, key::{self, Ids}};
/// # async fn account_of(_: &str) -> Option<u64> { Some(7) }
///
/// let account = key::from_async_fn(|request| async move {
///     let unknown = || Refusal::new(Cause::Rejected, "no such card");
///     let account = account_of(request.uri.path()).await;
///     account.map(Ids::one).ok_or_else(|| unknown().with_status(StatusCode::NOT_FOUND))
/// });
/// ```
pub fn from_async_fn<F, Fut>(find: F) -> Extractor
where
    F: Fn(Parts) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Ids, Refusal>> + Send + 'static,
{
    Extractor::of_look_up(Arc::new(move |head| Box::pin(find(head))))
}
