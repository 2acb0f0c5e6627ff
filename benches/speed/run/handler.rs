//! The service inside every lock. It does the run's work, and counts the holds that overlap.

use std::{
    convert::Infallible,
    fs::File,
    future::ready,
    hint::spin_loop,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Instant,
};

use axum::{body::Body, response::IntoResponse};
use futures_util::future::{BoxFuture, Either};
use http::{Method, Request, Response, StatusCode};
use smallvec::SmallVec;
use tower::Service;
use tower_lock::Hold;

use super::{
    books::Books,
    load::{Kind, Load, Order, Work},
    request::id_list,
    sleeper::Sleeper,
};

/// What an exclusive holder adds to its key's count. Any other adds one.
const EXCLUSIVE: u64 = 1 << 32;

type Answer = Result<Response<Body>, Infallible>;
type Counts<'a> = SmallVec<&'a AtomicU64, 4>;

/// Empty where keys are fresh and there is no work, so that a clone touches no shared count.
#[derive(Clone)]
pub struct Handler(Option<Arc<Room>>);

struct Room {
    load: Load,
    first_id: u64,
    holders: Vec<AtomicU64>,
    /// Shows an overlap with another process, which locks the same file.
    witness: Option<File>,
    books: Option<Books>,
    overlaps: AtomicU64,
    sleeper: Sleeper,
}

impl Handler {
    pub fn new(load: &Load, first_id: u64, witness: Option<File>, books: Option<Books>) -> Self {
        let trivial = load.keys.contended() == 0 && matches!(load.work, Work::Nothing);
        Self((!trivial).then(|| {
            let holders = (0..load.keys.contended()).map(|_| AtomicU64::new(0)).collect();
            let (overlaps, sleeper) = (AtomicU64::new(0), Sleeper::start());
            Arc::new(Room { load: *load, first_id, holders, witness, books, overlaps, sleeper })
        }))
    }

    /// Does the work once for all the requests of a batch.
    pub async fn serve_batch(&self, hold: &Hold, first: &Order, size: usize) -> StatusCode {
        let Some(room) = &self.0 else { return StatusCode::OK };
        room.work(first, Some(hold.fence()), size).await
    }

    pub fn overlaps(&self) -> u64 {
        self.0.as_ref().map_or(0, |room| room.overlaps.load(SeqCst))
    }
}

impl Service<Request<Body>> for Handler {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Either<std::future::Ready<Answer>, BoxFuture<'static, Answer>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Some(room) = self.0.clone() else {
            return Either::Left(ready(Ok(Response::default())));
        };
        Either::Right(Box::pin(async move {
            let ids = id_list(request.uri().path()).split(',').filter_map(|id| id.parse().ok());
            let order = Order { ids: ids.collect(), shared: request.method() == Method::GET };
            let hold = room.books.as_ref().and_then(|_| request.extensions().get::<Hold>());
            let fence = hold.map(Hold::fence);
            Ok(room.work(&order, fence, 1).await.into_response())
        }))
    }
}

impl Room {
    async fn work(&self, order: &Order, fence: Option<i64>, buyers: usize) -> StatusCode {
        let _visit = self.enter(order);
        let Some(books) = &self.books else {
            self.pass_time().await;
            return StatusCode::OK;
        };
        let sold = books.sell(fence, buyers, self.pass_time()).await;
        sold.map_or(StatusCode::BAD_GATEWAY, |()| StatusCode::OK)
    }

    async fn pass_time(&self) {
        match self.load.work {
            Work::Nothing => {}
            Work::Sleep(length) => self.sleeper.sleep(length).await,
            Work::Spin(length) => {
                let end = Instant::now() + length;
                while Instant::now() < end {
                    spin_loop();
                }
            }
        }
    }

    fn enter(&self, order: &Order) -> Visit<'_> {
        let (weight, most_before) = match self.load.kind {
            Kind::Permits(permits) => (1, u64::from(permits) - 1),
            _ if order.shared => (1, EXCLUSIVE - 1),
            _ => (EXCLUSIVE, 0),
        };
        let offsets = order.ids.iter().filter_map(|id| id.checked_sub(self.first_id));
        let keys: Counts = offsets.filter_map(|it| self.holders.get(it as usize)).collect();
        let mut overlaps = self.witness.as_ref().is_some_and(|file| file.try_lock().is_err());
        for key in &keys {
            overlaps |= key.fetch_add(weight, SeqCst) > most_before;
        }
        if overlaps {
            self.overlaps.fetch_add(1, SeqCst);
        }
        Visit { keys, weight, witness: self.witness.as_ref() }
    }
}

struct Visit<'a> {
    keys: Counts<'a>,
    weight: u64,
    witness: Option<&'a File>,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        for key in &self.keys {
            key.fetch_sub(self.weight, SeqCst);
        }
        if let Some(file) = self.witness {
            file.unlock().expect("the witness unlocks");
        }
    }
}
