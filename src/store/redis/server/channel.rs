//! One connection, on which commands are pipelined in order.

use std::{io, mem};

use parking_lot::Mutex;
use redis::{
    Cmd, FromRedisValue, Pipeline, RedisResult, Value, aio::MultiplexedConnection, from_redis_value,
};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::error;
use crate::store::StoreError;

/// How long replicas have to acknowledge, in milliseconds.
pub const REPLICA_TIME_LIMIT: u64 = 500;

/// The replies to some commands, and the reply to the `WAIT` that followed them.
type Waited = RedisResult<(Vec<Value>, Value)>;

pub struct Channel {
    connection: MultiplexedConnection,
    /// Cancelled when the connection fails or is given up, which closes it.
    pub ended: CancellationToken,
    /// Held while a `WAIT` blocks the connection.
    waiting: tokio::sync::Mutex<()>,
    /// What has come meanwhile, to share the next `WAIT`.
    next: Mutex<Vec<(Vec<Cmd>, oneshot::Sender<Waited>)>>,
}

impl Channel {
    pub fn new(connection: MultiplexedConnection, ended: CancellationToken) -> Self {
        Self { connection, ended, waiting: Default::default(), next: Mutex::default() }
    }

    pub async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        self.or_end(self.connection.clone().send_packed_command(command)).await
    }

    /// Sends a command that must succeed.
    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let reply = self.send(command).await.and_then(Value::extract_error);
        from_redis_value(reply.map_err(error::explain)?).map_err(|_| error::malformed())
    }

    pub async fn send_all(
        &self,
        commands: impl IntoIterator<Item = Cmd>,
    ) -> RedisResult<Vec<Value>> {
        let mut pipe = Pipeline::new();
        commands.into_iter().for_each(|command| _ = pipe.add_command(command));
        self.or_end(self.connection.clone().send_packed_commands(&pipe, 0, pipe.len())).await
    }

    /// Sends the commands and a `WAIT` for this many replicas. One `WAIT` serves all the callers
    /// that came during the last, so a stalled replica costs each two time limits at most.
    pub async fn send_and_wait(&self, commands: Vec<Cmd>, replicas: usize) -> Waited {
        let (sender, mut receiver) = oneshot::channel();
        self.next.lock().push((commands, sender));
        let abandoned = |_| Err(io::Error::other("it was given up").into());
        let _turn = tokio::select! {
            biased;
            outcome = &mut receiver => return outcome.unwrap_or_else(abandoned),
            turn = self.waiting.lock() => turn,
        };

        let (mut all, mut callers) = (Vec::new(), Vec::new());
        for (commands, caller) in mem::take(&mut *self.next.lock()) {
            if !caller.is_closed() {
                callers.push((commands.len(), caller));
                all.extend(commands);
            }
        }
        all.push(redis::cmd("WAIT").arg(replicas).arg(REPLICA_TIME_LIMIT).take());
        let mut outcome = self.send_all(all).await.map(|mut replies| {
            let wait = replies.pop().unwrap_or(Value::Nil);
            (replies.into_iter(), wait)
        });
        for (count, caller) in callers {
            let _ = caller.send(match &mut outcome {
                Ok((replies, wait)) => Ok((replies.take(count).collect(), wait.clone())),
                Err(error) => Err(error.clone()),
            });
        }
        receiver.await.unwrap_or_else(abandoned)
    }

    /// Ends the connection if the exchange fails, or is dropped because the server stays silent.
    async fn or_end<T>(&self, exchange: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
        let guard = self.ended.drop_guard_ref();
        let reply = exchange.await?;
        guard.disarm();
        Ok(reply)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}
