//! One subscription for each locker, on a channel of its own.
//!
//! Channels are shared by all of a server's databases. That does no harm, since a channel is named
//! by a random instance id, and a message by a claim id that is never reused.

use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use redis::{
    Client, RedisResult, Value,
    aio::{PubSub, PubSubSink},
};
use tokio::time::{sleep, timeout};

use super::{RedisStore, connection::CONNECT_TIME_LIMIT};
use crate::store::{InstanceId, Listener, Signal};

const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIME_LIMIT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Rights can be given later, but each refusal goes into the server's ACL log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// The instances whose subscription is up.
#[derive(Default)]
pub(super) struct Subscribed(Mutex<Vec<InstanceId>>);

impl Subscribed {
    pub(super) fn contains(&self, instance: InstanceId) -> bool {
        self.0.lock().contains(&instance)
    }

    fn add(&self, instance: InstanceId) -> Entry<'_> {
        self.0.lock().push(instance);
        Entry(self, instance)
    }
}

struct Entry<'a>(&'a Subscribed, InstanceId);

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|instance| *instance != self.1);
    }
}

impl RedisStore {
    /// Has the locker ask about its claims after a reconnection or a loss of data.
    pub(super) async fn pass_on_doubts(&self, listener: &Listener) {
        let mut doubts = self.policy.doubts();
        while doubts.changed().await.is_ok() {
            listener.send(Signal::CheckAll);
        }
    }

    pub(super) async fn pass_on_wakeups(&self, listener: &Listener) {
        let (mut pause, mut told) = (FIRST_PAUSE, false);
        loop {
            if let Ok(session) = self.topology.any_session().await {
                let Some(client) = self.subscriber.as_ref().or(session.dialer.client()) else {
                    return;
                };
                // The subscription ends with the session, and so follows it to a new primary.
                let (client, ended) = (client.clone(), session.ended.clone());
                drop(session);
                match timeout(CONNECT_TIME_LIMIT, subscribe(&client, listener.instance())).await {
                    Ok(Ok(subscription)) => {
                        ended.run_until_cancelled(self.relay(subscription, listener)).await;
                        listener.send(Signal::CheckAll);
                        pause = FIRST_PAUSE;
                    }
                    Ok(Err(error)) if !super::error::explain(error.clone()).is_transient() => {
                        if !std::mem::replace(&mut told, true) {
                            tracing::warn!(
                                %error,
                                "cannot subscribe to `tower-lock:wake:*` on Redis, so waiters \
                                 retry instead of being woken"
                            );
                        }
                        ended.run_until_cancelled(sleep(PAUSE_AFTER_REFUSAL)).await;
                    }
                    Ok(Err(_)) | Err(_) => {}
                }
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Returns when the subscription is cut or falls silent.
    async fn relay(&self, subscription: PubSub, listener: &Listener) {
        let _entry = self.subscribed.add(listener.instance());
        listener.send(Signal::CheckAll);
        let (sink, mut messages) = subscription.split();
        let relay = async {
            while let Some(message) = messages.next().await {
                if let Some(signal) = self.signal(message.get_payload_bytes()) {
                    listener.send(signal);
                }
            }
        };
        tokio::select! {
            () = relay => {}
            () = fall_silent(sink) => {}
        }
    }

    /// Reads `<claim>/<grant>/<lease>`, `<claim>/<grant>`, `<claim>`, or Redlock's `=<name>`.
    fn signal(&self, message: &[u8]) -> Option<Signal> {
        if let Some(name) = message.strip_prefix(b"=") {
            return Some(Signal::Freed(str::from_utf8(name).ok()?.to_owned()));
        }
        let mut parts = str::from_utf8(message).ok()?.split('/');
        let claim = parts.next()?.parse().ok()?;
        Some(match parts.next() {
            // Only the claimant's own call can learn that replicas have the grant.
            Some(grant) if self.policy.replicas() == 0 => {
                let grant = grant.parse().ok()?;
                match parts.next() {
                    Some(lease) => {
                        let valid_for = Duration::from_millis(lease.parse().ok()?);
                        Signal::Leased { claim, grant, valid_for }
                    }
                    None => Signal::Granted { claim, grant },
                }
            }
            _ => Signal::Check(claim),
        })
    }
}

async fn subscribe(client: &Client, instance: InstanceId) -> RedisResult<PubSub> {
    let mut subscription = client.get_async_pubsub().await?;
    subscription.subscribe(format!("tower-lock:wake:{instance}")).await?;
    Ok(subscription)
}

/// A dead peer closes nothing, so only a missing answer shows it. A refusal is an answer too.
async fn fall_silent(mut sink: PubSubSink) {
    loop {
        sleep(PING_INTERVAL).await;
        match timeout(PING_TIME_LIMIT, sink.ping::<Value>()).await {
            Ok(Err(error)) if error.is_io_error() => return,
            Ok(_) => {}
            Err(_) => return,
        }
    }
}
