//! One subscription for each locker, on a channel of its own.
//!
//! Channels are shared by all of a server's databases. That does no harm, since a channel is named
//! by a random instance id, and a message by a claim id that is never reused.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::StreamExt;
use redis::{
    Client, Value,
    aio::{PubSub, PubSubSink},
};
use tokio::time::{sleep, timeout};

use super::{Context, Endpoint, Session, View, error};
use crate::store::{
    Listener, Signal, StoreError,
    plumbing::{Ended, connect_patiently, keep_subscribed},
};

/// Where a new instance asks the older ones to look for a loss of data.
pub(super) const ROLL_CALL_CHANNEL: &str = "tower-lock:wake:all";

const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIME_LIMIT: Duration = Duration::from_secs(2);

/// Keeps a locker subscribed, through `subscriber` or else at the server of `session`.
pub async fn pass_on_wakeups<F>(
    context: &Context,
    listener: &Listener,
    subscriber: Option<&Client>,
    session: impl Fn() -> F,
) where
    F: Future<Output = Result<Arc<Session>, StoreError>>,
{
    let subscription = || async {
        let session = match session().await {
            Ok(session) => session,
            Err(error) => return Ended::Failed(error),
        };
        if subscriber.is_none() && matches!(session.endpoint, Endpoint::Pool(_)) {
            return std::future::pending().await;
        }
        let subscribed = async {
            match connect_patiently(|| subscribe(&session, subscriber, listener)).await {
                Ok(subscription) => relay(subscription, context, &session, listener).await,
                Err(error) if error.is_transient() => return Ended::Failed(error),
                Err(error) => return Ended::Refused(error),
            }
            // The server may have restarted without its data.
            context.alarm.notify_one();
            Ended::Cut
        };
        // The subscription ends with the session, and so follows it to a new primary.
        session.channel.ended.run_until_cancelled(subscribed).await.unwrap_or(Ended::Cut)
    };
    match keep_subscribed(subscription).await {}
}

async fn subscribe(
    session: &Session,
    subscriber: Option<&Client>,
    listener: &Listener,
) -> Result<PubSub, StoreError> {
    let mut subscription = match subscriber {
        Some(client) => client.get_async_pubsub().await.map_err(error::explain)?,
        None => session.endpoint.connect_to_subscribe().await?,
    };
    let own = format!("tower-lock:wake:{}", listener.instance());
    let refused = |cause| error::because("cannot subscribe to `tower-lock:wake:*` on Redis", cause);
    subscription.subscribe(&[&own, ROLL_CALL_CHANNEL]).await.map_err(refused)?;
    Ok(subscription)
}

/// Returns when the subscription is cut or falls silent.
async fn relay(subscription: PubSub, context: &Context, session: &Session, listener: &Listener) {
    let _subscribed = context.subscribed.subscribe(listener);
    // A roll call may have been missed.
    context.alarm.notify_one();
    let (sink, mut messages) = subscription.split();
    let relay = async {
        while let Some(message) = messages.next().await {
            match message.get_payload_bytes() {
                // Only asks whether anyone listens.
                b"" => {}
                b"?" => context.alarm.notify_one(),
                news => {
                    signal(news, &session.view(None)).into_iter().for_each(|it| listener.send(it))
                }
            }
        }
    };
    tokio::select! {
        () = relay => {}
        () = fall_silent(sink, context) => {}
    }
}

/// Reads `<claim>/<grant>/<lease>`, `<claim>/<grant>`, `<claim>`, or `=<name>` for a freed key.
fn signal(message: &[u8], view: &View<'_>) -> Option<Signal> {
    let message = str::from_utf8(message).ok()?;
    if let Some(name) = message.strip_prefix('=') {
        return Some(Signal::Freed(name.to_owned()));
    }
    let mut parts = message.split('/');
    let claim = parts.next()?.parse().ok()?;
    let mut number = || parts.next()?.parse().ok().filter(|_| view.trusts_wakeups);
    Some(match (number(), number()) {
        (Some(grant), Some(lease)) => {
            Signal::Leased { claim, grant, valid_for: Duration::from_millis(lease) }
        }
        // The scripts of format 1 send this too, and put no grant on record.
        (Some(grant), None) if !view.records => Signal::Granted { claim, grant },
        _ => Signal::Check(claim),
    })
}

/// A dead peer closes nothing, so only a missing answer shows it. A refusal is an answer too.
async fn fall_silent(mut sink: PubSubSink, context: &Context) {
    loop {
        sleep(PING_INTERVAL).await;
        if !context.is_active.load(Relaxed) {
            continue;
        }
        match timeout(PING_TIME_LIMIT, sink.ping::<Value>()).await {
            Ok(Err(error)) if error.is_io_error() => return,
            Ok(_) => {}
            Err(_) => return,
        }
    }
}
