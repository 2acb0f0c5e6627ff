use std::{error::Error, fmt, iter, sync::Arc};

use tower::BoxError;

/// A store could not do what was asked.
///
/// The message names the cause and never a password. It includes the text of the underlying error,
/// so [`Error::source`] gives only what lies deeper and is not in it. A report that walks the chain
/// then prints each cause once.
#[derive(Clone, Debug)]
pub struct StoreError(Arc<Failure>);

#[derive(Debug)]
struct Failure {
    message: String,
    transient: bool,
    source: Option<BoxError>,
}

impl StoreError {
    /// A failure that may pass, such as a cut connection. Waiting requests try again.
    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(message.into(), true, None)
    }

    /// A failure that lasts until someone acts, such as a wrong password. Waiting requests are
    /// refused at once. Later ones try again, and so do renewals and releases.
    pub fn permanent(message: impl Into<String>) -> Self {
        Self::new(message.into(), false, None)
    }

    /// Keeps the underlying error, and adds its text to the message.
    #[must_use]
    pub fn with_source(self, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        Self::new(format!("{self}: {source}"), self.is_transient(), Some(source))
    }

    /// The underlying error, for downcasting.
    pub fn get_ref(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.0.source.as_deref()
    }

    /// Whether trying again soon may succeed.
    pub fn is_transient(&self) -> bool {
        self.0.transient
    }

    fn new(message: String, transient: bool, source: Option<BoxError>) -> Self {
        Self(Arc::new(Failure { message, transient, source }))
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let mut causes = iter::successors(self.get_ref()?.source(), |&cause| cause.source());
        causes.find(|cause| !self.0.message.contains(&cause.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    enum Driver {
        #[error("cannot connect: {0}")]
        Repeats(#[source] io::Error),
        #[error("cannot connect")]
        Omits(#[source] io::Error),
    }

    #[test]
    fn a_chain_prints_each_cause_once() {
        for driver in [Driver::Repeats, Driver::Omits] {
            let error =
                StoreError::transient("store").with_source(driver(io::Error::other("reset")));
            let chain = iter::successors(Some(&error as &dyn Error), |&error| error.source());
            let report: Vec<_> = chain.map(ToString::to_string).collect();
            assert_eq!(report.join(": "), "store: cannot connect: reset");
            assert!(error.get_ref().unwrap().is::<Driver>());
        }
    }
}
