//! What an operator is told: the keys in use, who holds them, and what the server guarantees.

use std::{sync::Arc, time::Duration};

use redis::{Cmd, Value, from_redis_value};

use super::{Node, Request, Slot, error, facts::Eviction, standing::Demand};
use crate::store::{ClaimId, Holder, HolderReport, InstanceId, KeyReport, Page, StoreError};

/// An instance with claims writes its owner's name this often, and it lasts for a few turns.
pub(super) const OWNER_INTERVAL: Duration = Duration::from_secs(5);
const OWNER_LASTS: Duration = Duration::from_secs(20);

/// Among many other keys, a page takes several scans, each of more keys than the last.
const SCANS_PER_PAGE: usize = 16;
const LARGEST_SCAN: usize = 4096;

/// The number of waiting claims, the holders' mode, the age of their grant in milliseconds or -1,
/// and each holder's id with the milliseconds that it has left.
type Reported = (usize, String, i64, Vec<(String, i64)>);

impl Node {
    /// Reports on a key, with no owners. [`Request::Release`] then removes its holders.
    pub async fn report(
        self: &Arc<Self>,
        request: Request,
        name: &str,
    ) -> Result<KeyReport, StoreError> {
        let answer = self.run_one(|view| request.on_key(view, name)).await?;
        let (waiting, mode, age, holders): Reported = answer.read()?;
        let mode = mode.parse().map_err(|_| error::malformed())?;
        let duration = |millis: i64| millis.try_into().ok().map(Duration::from_millis);
        let holder = |(id, left): (String, i64)| {
            let instance = id.parse().ok().map(|id: ClaimId| id.instance);
            let holder = Holder { instance, mode, lease_left: duration(left) };
            HolderReport { holder, owner: None, held_for: duration(age) }
        };
        Ok(KeyReport {
            name: name.into(),
            holders: holders.into_iter().map(holder).collect(),
            waiting,
        })
    }

    /// Fills in the owners that this server knows.
    pub async fn add_owners(self: &Arc<Self>, report: &mut KeyReport) -> Result<(), StoreError> {
        let (session, slot) = (self.session().await?, self.witness().await?);
        let unknown = report.holders.iter_mut().filter(|it| it.owner.is_none());
        let unknown =
            Vec::from_iter(unknown.filter_map(|it| Some((it.holder.instance?, &mut it.owner))));
        if !unknown.is_empty() {
            let gets = unknown.iter().map(|(instance, _)| Cmd::get(owner_key(slot, *instance)));
            let owners = session.channel.send_all(gets).await.map_err(error::explain)?;
            for ((_, owner), value) in unknown.into_iter().zip(owners) {
                *owner = from_redis_value(value).unwrap_or_default();
            }
        }
        Ok(())
    }

    /// Says who this store's lockers are. A full server may refuse, at no harm to any lock.
    pub(super) async fn write_owners(self: &Arc<Self>) -> Result<(), StoreError> {
        let (session, slot) = (self.session().await?, self.witness().await?);
        let sets = self.context.lockers.owners().into_iter().map(|(instance, owner)| {
            let mut set = Cmd::set(owner_key(slot, instance), owner);
            set.arg("PX").arg(OWNER_LASTS.as_millis() as u64).take()
        });
        let sets = Vec::from_iter(sets);
        if !sets.is_empty() {
            session.channel.send_all(sets).await.map_err(error::explain)?;
        }
        Ok(())
    }

    /// The lock keys under `prefix`, and then the holds on record whose key was evicted. The
    /// cursor is that of `SCAN`, or `r` and that of `HSCAN`.
    pub async fn list(
        self: &Arc<Self>,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        let session = self.session().await?;
        let record = self.witness().await?.key("_holds");
        let pattern = String::from_iter(prefix.chars().flat_map(|it| ['\\', it])) + "*";
        let (mut next, mut names) = (Some(cursor.unwrap_or("0").to_owned()), Vec::new());
        for scan in 0..SCANS_PER_PAGE {
            let Some(cursor) = next.take_if(|_| names.len() < limit.max(1)) else { break };
            let count = LARGEST_SCAN.min(limit.clamp(1, LARGEST_SCAN) << scan);
            let options = ("MATCH", &pattern, "COUNT", count);
            if let Some(cursor) = cursor.strip_prefix('r') {
                let command = redis::cmd("HSCAN").arg(&record).arg(cursor).arg(options).take();
                let (cursor, entries): (String, Vec<Vec<u8>>) =
                    session.channel.ask(&command).await?;
                names.extend(self.absent(lock_names(entries.into_iter().step_by(2))).await?);
                next = (cursor != "0").then(|| format!("r{cursor}"));
            } else {
                let command =
                    redis::cmd("SCAN").arg(cursor).arg(options).arg(("TYPE", "string")).take();
                let (cursor, keys): (String, Vec<Vec<u8>>) = session.channel.ask(&command).await?;
                names.extend(lock_names(keys.into_iter()));
                let then_record = (session.eviction() != Eviction::Never).then(|| "r0".to_owned());
                next = Some(cursor).filter(|cursor| cursor != "0").or(then_record);
            }
        }
        Ok(Page::new(names, next))
    }

    /// Those of the names that are no key on this server.
    pub async fn absent(
        self: &Arc<Self>,
        mut names: Vec<String>,
    ) -> Result<Vec<String>, StoreError> {
        if !names.is_empty() {
            let found = self.session().await?.channel.send_all(names.iter().map(Cmd::exists)).await;
            let mut found = found.map_err(error::explain)?.into_iter();
            names.retain(|_| found.next() == Some(Value::Int(0)));
        }
        Ok(names)
    }

    /// What a failover, eviction and a restart do to the locks on this server.
    pub async fn guarantees(self: &Arc<Self>) -> Result<[String; 3], StoreError> {
        // Only a grant shows whether there is WAIT.
        let _ = self.run_one(|view| Request::Check.on_witness(view, "0")).await;
        let session = self.session().await?;
        let facts = session.facts();
        let failover = match session.demand() {
            Demand::Acknowledgements(count) if count < facts.replicas.attached => format!(
                "Grants wait for {count} of {all} replicas, and survive a failover only to one \
                 that has them. `replicas={all}` waits for all.",
                all = facts.replicas.attached,
            ),
            Demand::Acknowledgements(count) => {
                format!("Grants wait for {count} of the replicas, and survive a failover to them.")
            }
            _ if session.standing.lock().outruns_replicas() || facts.replicas.attached > 0 => {
                "Grants do not wait for replicas, so a failover may lose some. Check fences.".into()
            }
            _ => "No replica is attached, so locks stop while the server is down.".into(),
        };
        let eviction = match facts.eviction {
            Eviction::Never => "Nothing is evicted.",
            _ => {
                "A hold outlasts the eviction of its key, or is reported lost. Other clients of that key may then get in."
            }
        };
        let restart = match facts.keeps_a_log {
            true => "A restart keeps the locks that reached the append-only file.",
            false => {
                "A restart may lose the locks. Their holders are then told, and nothing is granted for a lease."
            }
        };
        Ok([failover, eviction.into(), restart.into()])
    }
}

/// Pages through several servers in turn. The cursor is a server's number, a dash, and its own.
pub fn read_cursor(cursor: Option<&str>) -> Result<(usize, Option<&str>), StoreError> {
    let (server, own) = cursor.unwrap_or("0-").split_once('-').unwrap_or_default();
    let server = server.parse().map_err(|_| StoreError::permanent("no page has this cursor"))?;
    Ok((server, Some(own).filter(|own| !own.is_empty())))
}

/// The cursor after a page of server number `server`, out of `count`.
pub fn next_cursor(server: usize, count: usize, own: Option<String>) -> Option<String> {
    match own {
        Some(own) => Some(format!("{server}-{own}")),
        None => (server + 1 < count).then(|| format!("{}-", server + 1)),
    }
}

fn owner_key(slot: Slot, instance: InstanceId) -> String {
    slot.key(&format!("_owner:{instance}"))
}

fn lock_names(keys: impl Iterator<Item = Vec<u8>>) -> Vec<String> {
    let is_own = |name: &str| name.starts_with("tower-lock:_") || name.starts_with("tower-lock:{");
    keys.filter_map(|key| String::from_utf8(key).ok()).filter(|name| !is_own(name)).collect()
}
