//! An SQLite connection on a thread of its own, so that no query blocks the runtime.

use std::{path::PathBuf, sync::mpsc, thread, time::Duration};

use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

pub struct Sqlite(mpsc::Sender<Job>);

impl Sqlite {
    /// Opens or creates the file and runs `schema`. Blocks while it does.
    pub fn open(file: PathBuf, schema: &str) -> rusqlite::Result<Self> {
        let mut connection = Connection::open(file)?;
        connection.busy_handler(Some(wait_for_other_process))?;
        connection.set_transaction_behavior(TransactionBehavior::Immediate);

        // SQLite skips the busy handler when two processes switch a new file to WAL together.
        let mut tries = 0;
        while let Err(error) = connection.execute_batch(schema) {
            tries += 1;
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || tries == 10 {
                return Err(error);
            }
            thread::sleep(Duration::from_millis(20));
        }

        let (jobs, queue) = mpsc::channel::<Job>();
        thread::spawn(move || queue.iter().for_each(|job| job(&mut connection)));
        Ok(Self(jobs))
    }

    /// Runs `job` after those sent before it. As with any database, dropping the future does not
    /// recall it.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Connection) -> T + Send + 'static,
    ) -> T {
        let (reply, result) = oneshot::channel();
        let job: Job = Box::new(|connection| drop(reply.send(job(connection))));
        self.0.send(job).expect("the database thread outlives its handle");
        result.await.expect("the database thread answers every job")
    }
}

/// Waits for ten seconds or so. SQLite's own handler sleeps far longer than a write takes.
fn wait_for_other_process(tries: i32) -> bool {
    thread::sleep(Duration::from_micros(if tries < 100 { 50 } else { 1000 }));
    tries < 10_000
}
