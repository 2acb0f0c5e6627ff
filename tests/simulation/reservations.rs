//! Reservations, whose tokens any instance may use, late, twice at once, or on the wrong key.

use std::{
    assert_matches,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::future::join;
use tokio::time::{Instant, sleep, timeout};
use tower_lock::{Error, Hold, Key, Reservations};

use crate::{Client, Phase, millis, referee::Closure, work::patience};

/// Every reservation that has been made.
pub type Bookings = Arc<Mutex<Vec<Arc<Booking>>>>;

pub struct Booking {
    id: u8,
    token: String,
    closure: Closure,
    /// In a storm, a late copy of the message that made it can bring it back.
    made_in: Phase,
    /// Set once it has been sold or released.
    is_used: AtomicBool,
}

impl Client {
    pub async fn reserve(&self, phase: Phase) {
        // One more key than the others use, so that it is often free.
        let (id, time, asked_at) = (fastrand::u8(..=self.keys), millis(10..400), Instant::now());
        let own = match self.seats().reserve(id, time).await {
            Ok(reservation) => {
                let (key, token) = (Key::new("key", id), reservation.token);
                let closure = self.referee.reserve(&key, reservation.fence, asked_at + time);
                let is_used = AtomicBool::new(false);
                Some(Arc::new(Booking { id, token, closure, made_in: phase, is_used }))
            }
            Err(Error::Busy) => None,
            Err(error) => return phase.excuse(&error),
        };
        self.bookings.lock().unwrap().extend(own.clone());
        sleep(millis(0..10)).await;

        let recent = fastrand::choice(self.bookings.lock().unwrap().iter().rev().take(3)).cloned();
        if let Some(recent) = recent {
            join(
                self.use_token(own.as_ref().unwrap_or(&recent), phase),
                self.use_token(&recent, phase),
            )
            .await;
        }
        // In the calm, nothing is left to expire.
        if let Some(own) = own.filter(|_| phase == Phase::Calm) {
            assert_matches!(self.cancel(&own).await, Ok(()) | Err(Error::StaleToken));
            let late = self.seats().extend(id, &own.token, time).await;
            assert_matches!(late, Err(Error::StaleToken), "a stale token was not told so");
        }
    }

    async fn use_token(&self, booking: &Arc<Booking>, phase: Phase) {
        let Booking { id, token, closure, .. } = &**booking;
        let outcome = match fastrand::u8(..6) {
            0 => {
                let outcome = self.seats().release(id ^ 1, token).await;
                assert!(outcome.is_err(), "a token released another key");
                outcome
            }
            1 => {
                let (time, asked_at) = (millis(10..400), Instant::now());
                let outcome = self.seats().extend(id, token, time).await;
                outcome.inspect(|()| closure.extend(asked_at + time))
            }
            2 => self.cancel(booking).await,
            _ => match timeout(patience(), self.confirm(booking.clone(), phase)).await {
                Ok(outcome) => outcome,
                Err(_hung_up) => return,
            },
        };
        match outcome {
            Ok(()) | Err(Error::StaleToken) => {}
            Err(error) => phase.excuse(&error),
        }
    }

    async fn cancel(&self, booking: &Booking) -> Result<(), Error> {
        booking.closure.end();
        self.seats().release(booking.id, &booking.token).await.inspect(|()| booking.mark_used())
    }

    async fn confirm(&self, booking: Arc<Booking>, phase: Phase) -> Result<(), Error> {
        let (referee, id, token) = (self.referee.clone(), booking.id, booking.token.clone());
        let sell = move |hold: Hold| async move {
            // It was brought back, or cut off for a lease, and a late withdrawal may still end it.
            if booking.made_in == Phase::Storm && booking.closure.has_ended() {
                return Err("cancelled");
            }
            referee.confirm(&hold, &booking.closure);
            // Not a `Job`: losing the lock on the token also ends this, while `hold` is good.
            let _running = referee.start_job();
            sleep(phase.hold_time()).await;
            assert!(hold.is_held(), "a confirmation was polled without its key");
            if fastrand::u8(..3) == 0 {
                return Err("declined");
            }
            booking.closure.end();
            booking.mark_used();
            Ok(())
        };
        self.seats().confirm(id, &token, sell).await.map(drop)
    }

    fn seats(&self) -> Reservations {
        self.locker.reservations("key").unwrap()
    }
}

impl Booking {
    fn mark_used(&self) {
        let was_used = self.is_used.swap(true, Relaxed);
        assert!(!was_used || self.made_in == Phase::Storm, "a token was used twice");
    }
}
