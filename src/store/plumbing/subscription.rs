use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use crate::store::StoreError;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Rights can be given later, but each refusal may go into the server's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_mins(1);

/// How one subscription to a store's wake-ups ended.
pub(in crate::store) enum Ended {
    /// It was up, and was cut or fell silent.
    Cut,
    /// It did not come up, for a reason that may pass.
    Failed(StoreError),
    /// The server, as it is set up, gives none.
    Refused(StoreError),
}

/// Runs one `subscription` after another, with a pause that suits how the last one ended.
pub(in crate::store) async fn keep_subscribed<F>(mut subscription: impl FnMut() -> F) -> Infallible
where
    F: Future<Output = Ended>,
{
    let (mut pause, mut warned) = (FIRST_PAUSE, false);
    loop {
        pause = match subscription().await {
            Ended::Cut => FIRST_PAUSE,
            Ended::Failed(error) => {
                tracing::debug!(%error, "cannot subscribe to the store's wake-ups");
                LONGEST_PAUSE.min(2 * pause)
            }
            Ended::Refused(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "waiters retry instead of being woken");
                }
                PAUSE_AFTER_REFUSAL
            }
        };
        sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
    }
}
