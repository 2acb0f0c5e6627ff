//! What each test's thread has logged.

use std::{cell::RefCell, io, sync::Once};

thread_local! {
    static LOG: RefCell<Vec<u8>> = RefCell::default();
}

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(line))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One subscriber serves every test, since tracing caches across threads whether anyone listens.
pub fn capture() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing_subscriber::fmt().with_writer(|| ThreadLog).init());
}

/// How many times `text` was logged on this thread.
pub fn count(text: &str) -> usize {
    LOG.with_borrow(|log| String::from_utf8_lossy(log).matches(text).count())
}
