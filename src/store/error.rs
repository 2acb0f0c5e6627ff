use std::{error::Error, fmt, sync::Arc};

use tower::BoxError;

/// A store could not do what was asked.
///
/// The message names the cause, that of the source included, and never a password.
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
        self.0.source.as_deref().map(|source| source as _)
    }
}
