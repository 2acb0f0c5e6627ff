//! What an operator sees.

use etcd_client::{GetOptions, PutOptions};
use tokio::time::Instant;

use super::{Etcd, keys};
use crate::store::{InstanceId, Page, StoreError, plumbing::NOTE_LIFETIME};

/// Keys sort by their names' lengths, so a page is what matches among this many.
const KEYS_PER_PAGE: i64 = 1000;

impl Etcd {
    pub(super) async fn list_names(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        let root = format!("{}/", self.cluster.root);
        // Lines start with a digit, and `:` follows the digits.
        let options = GetOptions::new().with_range(format!("{root}:")).with_keys_only();
        let start = format!("{root}{}", cursor.unwrap_or_default().max("0"));
        let read =
            self.connection().await?.get(start, Some(options.with_limit(KEYS_PER_PAGE))).await?;

        let (mut names, mut next) = (Vec::<String>::new(), None);
        for key in read.kvs().iter().filter_map(|kv| kv.key_str().ok()?.strip_prefix(&root)) {
            let name = keys::name(key);
            let past_its_line = |name| keys::end_of(&keys::prefix("", name))[1..].to_owned();
            next = Some(name.map_or_else(|| format!("{key}\0"), past_its_line));
            names.extend(name.filter(|name| name.starts_with(prefix)).map(String::from));
            names.dedup();
            if names.len() >= limit {
                return Ok(Page::new(names, next));
            }
        }
        Ok(Page::new(names, next.filter(|_| read.more())))
    }

    pub(super) async fn put_note(
        &self,
        instance: InstanceId,
        note: String,
    ) -> Result<(), StoreError> {
        let connection = self.connection().await?;
        let lease = self.leases.obtain(&connection, NOTE_LIFETIME, Instant::now()).await?;
        let (key, options) =
            (keys::note(&self.cluster.root, instance), PutOptions::new().with_lease(lease));
        connection.call(connection.kv().put(key, note, Some(options))).await.map(drop)
    }
}
