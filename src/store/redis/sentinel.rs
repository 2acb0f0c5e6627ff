//! Asks the sentinels where the primary is.

use std::collections::HashMap;

use super::server::{
    Address, Authority, Dialer, Endpoint, Oversight, RedisUrl, Session, Verdict, canvass, error,
};
use crate::store::{StoreError, async_trait};

pub(super) struct Sentinels {
    sentinels: Vec<Endpoint>,
    service: String,
    /// For the data nodes.
    dialer: Dialer,
    failure: String,
}

/// One sentinel's view.
struct Opinion {
    /// Rises with each failover.
    epoch: u64,
    /// `None` while this sentinel is promoting a replica.
    primary: Option<Address>,
    mood: Mood,
    replicas: usize,
    /// How many sentinels there are, itself included.
    sentinels: usize,
}

/// What a sentinel makes of the primary that it names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mood {
    Content,
    /// It cannot reach it, and would vote to replace it.
    Worried,
    /// It has the quorum to replace it, and may do so even if the primary is back.
    Resolved,
}

impl Sentinels {
    pub(super) fn new(url: &RedisUrl) -> Self {
        let tls = url.dialer.tls.clone();
        let dialer = Dialer { settings: url.sentinel_login.clone(), credentials: None, tls };
        let names = Vec::from_iter(url.addresses.iter().map(Address::to_string)).join(", ");
        Self {
            sentinels: url.addresses.iter().map(|address| dialer.at(address.clone())).collect(),
            service: url.service.clone(),
            dialer: url.dialer.clone(),
            failure: format!(
                "cannot find the primary of `{}` through the sentinels at {names}",
                url.service
            ),
        }
    }

    /// The primary according to the latest failover that any sentinel knows of, and those that agree.
    async fn poll(&self) -> Result<(Address, Vec<Opinion>), StoreError> {
        let mut opinions =
            canvass(self.sentinels.iter().map(|sentinel| self.ask(sentinel))).await?;
        let agreeing = |primary| opinions.iter().filter(|it| it.primary == primary).count();
        let rank = |it: &&Opinion| (it.epoch, it.primary.is_none(), agreeing(it.primary.clone()));
        let primary = opinions.iter().max_by_key(rank).and_then(|latest| latest.primary.clone());
        opinions.retain(|opinion| opinion.primary == primary);
        Ok((primary.ok_or_else(|| StoreError::transient("a failover is under way"))?, opinions))
    }

    async fn ask(&self, sentinel: &Endpoint) -> Result<Opinion, StoreError> {
        let channel = sentinel.connect().await?;
        let services: Vec<HashMap<String, String>> =
            channel.ask(redis::cmd("SENTINEL").arg("MASTERS")).await?;
        let service = services.iter().find(|service| service.get("name") == Some(&self.service));
        let service = service.ok_or_else(|| StoreError::transient("it knows no such service"))?;
        let field = |name: &str| service.get(name).map_or("", String::as_str);
        let epoch = field("config-epoch").parse().map_err(|_| error::malformed())?;
        let primary = match field("failover-state") {
            // A sentinel that only asks for votes has changed nothing yet.
            "" | "wait_start" => {
                field("port").parse().ok().map(|port| Address::reported(field("ip"), port))
            }
            // The list shows the old primary until every replica follows the new one.
            "reconf_slaves" | "update_config" => {
                let mut ask = redis::cmd("SENTINEL");
                ask.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.service);
                let found = channel.ask::<(String, u16)>(&ask).await.ok();
                found.map(|(host, port)| Address::reported(&host, port))
            }
            _ => None,
        };
        let mood = match (field("failover-state"), field("flags")) {
            ("wait_start", _) => Mood::Resolved,
            ("", flags) if flags.contains("o_down") => Mood::Resolved,
            ("", flags) if flags.contains("s_down") => Mood::Worried,
            _ => Mood::Content,
        };
        let count = |name| field(name).parse::<usize>().map_err(|_| error::malformed());
        let (replicas, sentinels) = (count("num-slaves")?, count("num-other-sentinels")? + 1);
        Ok(Opinion { epoch, primary, mood, replicas, sentinels })
    }
}

#[async_trait]
impl Authority for Sentinels {
    async fn locate(&self) -> Result<Endpoint, StoreError> {
        match self.poll().await {
            Ok((primary, _)) => Ok(self.dialer.at(primary)),
            Err(cause) if cause.is_transient() => {
                Err(StoreError::transient(&self.failure).with_source(cause))
            }
            Err(cause) => Err(StoreError::permanent(&self.failure).with_source(cause)),
        }
    }

    async fn verdict(&self, session: &Session) -> Verdict {
        let Ok((primary, opinions)) = self.poll().await else { return Verdict::Unknown };
        if session.endpoint.address() != Some(&primary) {
            Verdict::Replaced
        } else if opinions.iter().all(|opinion| session.has_replicas(opinion.replicas)) {
            // None is promoted while all of them follow this server.
            Verdict::Assured
        } else {
            tally(&opinions, self.sentinels.len())
        }
    }

    fn oversight(&self) -> Oversight {
        Oversight::Sentinels
    }
}

/// What it means that these sentinels, of so many that were `asked`, name a server.
fn tally(opinions: &[Opinion], asked: usize) -> Verdict {
    let content = opinions.iter().filter(|it| it.mood == Mood::Content).count();
    if content <= asked / 2 || opinions.iter().any(|it| it.mood == Mood::Resolved) {
        Verdict::Unknown
    } else if opinions.iter().all(|it| opinions.len() >= it.sentinels) {
        Verdict::Assured
    } else {
        Verdict::Named
    }
}

#[cfg(test)]
mod tests {
    use super::{Mood::*, *};

    #[test]
    fn it_takes_a_content_majority_to_name_a_server_and_every_sentinel_to_be_sure() {
        let of_three = |moods: &[Mood], asked| {
            let opinion =
                |&mood| Opinion { epoch: 0, primary: None, mood, replicas: 2, sentinels: 3 };
            tally(&Vec::from_iter(moods.iter().map(opinion)), asked)
        };
        assert_eq!(of_three(&[Content, Content, Worried], 3), Verdict::Assured);
        assert_eq!(of_three(&[Content, Content], 3), Verdict::Named);
        assert_eq!(of_three(&[Content], 1), Verdict::Named);
        assert_eq!(of_three(&[Content, Worried, Worried], 3), Verdict::Unknown);
        assert_eq!(of_three(&[Content, Content, Resolved], 3), Verdict::Unknown);
        assert_eq!(of_three(&[], 3), Verdict::Unknown);
    }
}
