use std::{fmt, sync::Arc};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use tower::BoxError;

use super::StoreError;

/// Credentials that rotate, such as IAM tokens. A store asks for them for each new connection, and
/// uses them in place of those in its URL.
///
/// ```
/// use tower_lock::store::{Credentials, Login};
///
/// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
/// let credentials = Credentials::new(|| async { Ok(Login::new("shop", fetch_token().await?)) });
/// ```
#[derive(Clone)]
pub struct Credentials(Arc<dyn Fn() -> BoxFuture<'static, Result<Login, BoxError>> + Send + Sync>);

impl Credentials {
    /// Credentials that come from `fetch`.
    ///
    /// It runs beside the locker's renewals, so it must not block its thread. If it fails, so does
    /// that connection, and the store tries again. Its error is shown, and should hold no secret.
    pub fn new<F>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Login, BoxError>> + Send + 'static,
    {
        Self(Arc::new(move || fetch().boxed()))
    }

    /// Asks for the login that is valid now.
    ///
    /// # Errors
    ///
    /// A transient one, if the callback fails.
    pub async fn login(&self) -> Result<Login, StoreError> {
        let failed = |error| StoreError::transient("cannot get credentials").with_source(error);
        (self.0)().map_err(failed).await
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// What [`Credentials`] give for one connection.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Login {
    /// The user, or `None` for the one in the store's URL.
    pub user: Option<String>,
    /// The password or token.
    pub password: String,
}

impl Login {
    /// A user with a password or token.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()), password: password.into() }
    }

    /// A password or token for the user in the store's URL.
    pub fn password(password: impl Into<String>) -> Self {
        Self { user: None, password: password.into() }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}
