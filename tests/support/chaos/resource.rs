//! Counters that stamp the fence at a read, check it at a write, and keep their history.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, task::JoinSet, time::timeout};

use super::{
    super::{process::PATIENCE, wire::Wire},
    CLIENTS, KEYS, Report,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    Read { client: usize, key: usize, fence: i64 },
    Write { client: usize, key: usize, fence: i64, value: u64 },
    Overlapped { believed: bool },
}

/// The answer to a read or a write.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    /// The counter's value, or `None` if the request was refused.
    pub value: Option<u64>,
    /// Whether a hold with a higher fence has begun by now.
    pub overtaken: bool,
}

pub struct Resource {
    state: Arc<Mutex<State>>,
    port: u16,
    _server: JoinSet<()>,
}

#[derive(Default)]
struct State {
    counters: [Counter; KEYS],
    /// Each request, and whether it was accepted.
    history: Vec<(Request, bool)>,
    trap: Option<oneshot::Sender<Caught>>,
}

/// A holder that has read its counter, and gets the answer only when this is dropped.
pub struct Caught {
    pub client: usize,
    pub key: usize,
    pub fence: i64,
    _answer: oneshot::Sender<()>,
}

#[derive(Default)]
struct Counter {
    value: u64,
    stamp: i64,
}

impl Resource {
    pub async fn serve() -> Self {
        let (listener, port) = Wire::listen().await;
        let state = Arc::<Mutex<State>>::default();
        let served = state.clone();
        let mut server = JoinSet::new();
        server.spawn(async move {
            loop {
                tokio::spawn(answer(Wire::accept(&listener).await, served.clone()));
            }
        });
        Self { state, port, _server: server }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn history_len(&self) -> usize {
        self.state.lock().history.len()
    }

    /// Stops the next holder between its read and its write.
    pub async fn catch_holder(&self) -> Caught {
        let (trap, caught) = oneshot::channel();
        self.state.lock().trap = Some(trap);
        timeout(PATIENCE, caught).await.expect("no client gets a lock").expect("the trap stays set")
    }

    pub fn stamp(&self, key: usize) -> i64 {
        self.state.lock().counters[key].stamp
    }

    pub fn has_refused_write(&self, key: usize, fence: i64) -> bool {
        self.state.lock().history.iter().rev().any(|event| {
            matches!(*event, (Request::Write { key: k, fence: f, .. }, false) if (k, f) == (key, fence))
        })
    }

    pub fn all_have_updated_since(&self, start: usize) -> bool {
        let state = self.state.lock();
        let writers = state.history[start..].iter().filter_map(|event| match *event {
            (Request::Write { client, key, .. }, true) => Some((client, key)),
            _ => None,
        });
        writers.collect::<HashSet<_>>().len() == CLIENTS * KEYS
    }

    /// Panics unless the history is that of counters with one writer at a time.
    pub fn check(&self) -> Report {
        let mut report = Report::default();
        let mut fences = HashSet::new();
        let mut last_writes = [(0, 0); KEYS];
        for &(request, accepted) in &self.state.lock().history {
            match request {
                Request::Read { key, fence, .. } => {
                    report.holds += 1;
                    assert!(fences.insert((key, fence)), "two holds had one fence: {request:?}");
                }
                Request::Write { key, fence, value, .. } if accepted => {
                    report.updates += 1;
                    let (last_fence, last_value) = last_writes[key];
                    assert_eq!(value, last_value + 1, "{request:?} lost an acknowledged update");
                    assert!(fence > last_fence, "{request:?} follows fence {last_fence}");
                    last_writes[key] = (fence, value);
                }
                Request::Write { .. } => {}
                Request::Overlapped { believed: true } => report.overlaps_believed += 1,
                Request::Overlapped { believed: false } => report.overlaps_told += 1,
            }
        }
        report
    }
}

impl State {
    fn apply(&mut self, request: Request) -> Option<u64> {
        let answer = match request {
            Request::Read { key, fence, .. } if fence >= self.counters[key].stamp => {
                self.counters[key].stamp = fence;
                Some(self.counters[key].value)
            }
            Request::Write { key, fence, value, .. } if fence == self.counters[key].stamp => {
                self.counters[key].value = value;
                Some(value)
            }
            _ => None,
        };
        self.history.push((request, answer.is_some()));
        answer
    }
}

async fn answer(mut wire: Wire, state: Arc<Mutex<State>>) {
    while let Some(request) = wire.receive().await {
        let answer = state.lock().apply(request);
        let is_holder = matches!(request, Request::Read { .. }) && answer.is_some();
        let trap = state.lock().trap.take_if(|_| is_holder);
        if let (Request::Read { client, key, fence }, Some(trap)) = (request, trap) {
            let (_answer, dropped) = oneshot::channel();
            drop(trap.send(Caught { client, key, fence, _answer }));
            let _ = dropped.await;
        }
        if let Request::Read { key, fence, .. } | Request::Write { key, fence, .. } = request {
            let overtaken = state.lock().counters[key].stamp > fence;
            wire.send(&Answer { value: answer, overtaken }).await;
        }
    }
}
