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

    /// The primary according to the latest failover that any sentinel knows of, and how many agree.
    async fn poll(&self) -> Result<(Address, usize), StoreError> {
        let opinions = canvass(self.sentinels.iter().map(|sentinel| self.ask(sentinel))).await?;
        let agreeing = |primary| opinions.iter().filter(|it| it.primary == primary).count();
        let rank = |it: &&Opinion| (it.epoch, it.primary.is_none(), agreeing(it.primary.clone()));
        let primary = opinions.iter().max_by_key(rank).and_then(|latest| latest.primary.clone());
        let count = agreeing(primary.clone());
        Ok((primary.ok_or_else(|| StoreError::transient("a failover is under way"))?, count))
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
        Ok(Opinion { epoch, primary })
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
        match self.poll().await {
            Ok((primary, _)) if session.endpoint.address() != Some(&primary) => Verdict::Replaced,
            Ok((_, agreeing)) if agreeing > self.sentinels.len() / 2 => Verdict::Named,
            _ => Verdict::Unknown,
        }
    }

    fn oversight(&self) -> Oversight {
        Oversight::Sentinels
    }
}
