//! What an operator can ask of a locker.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Error, Key, Locker};
use crate::store::{Inspection, KeyReport, Page};

const PAGE_LEN: usize = 200;
const REPORTS_AT_ONCE: usize = 4;

impl Locker {
    /// One page of the keys in use under this locker's prefix, on any instance. Pass `None` for the
    /// first page, and then each page's [`next`](Page::next).
    ///
    /// A key that is in use throughout is listed at least once.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_lock::Error> {
    /// let locker = tower_lock::Settings::new().owner("web-1").connect("memory://").await?;
    /// let _guard = locker.lock(("order", 7)).await?;
    ///
    /// let key = &locker.list(None).await?.items[0];
    /// assert_eq!(key.name, "lock:order:7");
    /// assert_eq!(key.holders[0].owner.as_deref(), Some("web-1"));
    /// assert_eq!(locker.force_release(&key.name).await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`], also from a store that cannot list its keys.
    pub async fn list(&self, cursor: Option<&str>) -> Result<Page<KeyReport>, Error> {
        let cursor = cursor.map(str::to_owned);
        let names = self.call_store(async move |engine| {
            engine.store.list(&engine.settings.prefix, cursor.as_deref(), PAGE_LEN).await
        });
        let Page { items: names, next } = names.await?;
        let reports = stream::iter(names).map(|name| self.report(name)).buffered(REPORTS_AT_ONCE);
        let mut reports: Vec<_> = reports.try_collect().await?;
        reports.retain(|report| !report.is_idle());
        Ok(Page::new(reports, next))
    }

    /// Who holds a key and since when, and how many claims wait for it in the store.
    ///
    /// Text may also be a key's full name, as logs and [`list`](Self::list) show it.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidKey`] or [`Error::Unavailable`].
    pub async fn describe(&self, key: impl Into<Key>) -> Result<KeyReport, Error> {
        let key = key.into();
        let Some(full_name) = key.as_full_name() else {
            key.validate()?;
            return self.report(self.name_of(&key).into()).await;
        };
        let prefixed = match key.validate() {
            Ok(()) => Some(self.report(self.name_of(&key).into()).await?),
            // A full name may be longer than an id.
            Err(_) => None,
        };
        let has_prefix = full_name.starts_with(&self.engine().settings.prefix);
        match prefixed {
            Some(report) if !report.is_idle() => Ok(report),
            // Outside the prefix the store may have data that only looks like a lock.
            Some(idle) if !has_prefix => {
                let is_ours =
                    |it: &KeyReport| it.holders.iter().any(|it| it.holder.instance.is_some());
                Ok(self.report(full_name.to_owned()).await.ok().filter(is_ours).unwrap_or(idle))
            }
            _ => self.report(full_name.to_owned()).await,
        }
    }

    /// As [`describe`](Self::describe), without owners and times.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidKey`] or [`Error::Unavailable`].
    pub async fn inspect(&self, key: impl Into<Key>) -> Result<Inspection, Error> {
        self.describe(key).await.map(Inspection::from)
    }

    /// Takes a key away from its holders, who see a loss, and returns how many claims that ended.
    /// It finds the key as [`describe`](Self::describe) does.
    ///
    /// The next holder may enter before the old ones have heard, so only the fence keeps their
    /// writes apart.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidKey`] or [`Error::Unavailable`].
    pub async fn force_release(&self, key: impl Into<Key>) -> Result<usize, Error> {
        let name = self.describe(key).await?.name;
        self.call_store(async move |engine| engine.store.force_release(&name).await).await
    }

    /// What the store guarantees as it is set up now, and what it does not, a sentence for each.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`].
    pub async fn guarantees(&self) -> Result<Vec<String>, Error> {
        let mut facts = self.call_store(async |engine| engine.store.guarantees().await).await?;
        let store = &self.engine().capabilities;
        let offer = |is_offered, what: &str| match is_offered {
            true => format!("It offers {what}."),
            false => format!("It does not offer {what}."),
        };
        facts.push(offer(store.queues, "strict order"));
        facts.push(offer(store.lasting_claims, "reservations and `Lease::keep_after`"));
        Ok(facts)
    }

    async fn report(&self, name: String) -> Result<KeyReport, Error> {
        let mut report =
            self.call_store(async move |engine| engine.store.describe(&name).await).await?;
        // The store may not have been told yet.
        for own in
            report.holders.iter_mut().filter(|it| it.holder.instance == Some(self.instance()))
        {
            own.owner = Some(self.engine().settings.owner.clone());
        }
        Ok(report)
    }
}
