//! Every instance campaigns throughout. The referee sees that one leads at a time.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{task::JoinHandle, time::sleep};
use tower_lock::Hold;

use crate::{Client, LONGEST_LEASE, link::LONGEST_DELAY};

const HAND_OVER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Election {
    /// By the instance's number.
    campaigns: BTreeMap<usize, JoinHandle<()>>,
    latest_term: Arc<Mutex<Option<(usize, Hold)>>>,
}

impl Election {
    pub fn among(clients: &[Client]) -> Self {
        let mut election = Self::default();
        for (instance, client) in clients.iter().enumerate() {
            let (referee, latest_term) = (client.referee.clone(), election.latest_term.clone());
            let campaign = client.locker.lock("leader").lead(move |hold: Hold| async move {
                referee.enter(&hold);
                *latest_term.lock().unwrap() = Some((instance, hold));
                pending::<()>().await;
            });
            let campaign = async { panic!("a campaign ended with {:?}", campaign.await) };
            election.campaigns.insert(instance, tokio::spawn(campaign));
        }
        election
    }

    pub fn withdraw(&mut self, instance: usize) {
        self.campaigns.remove(&instance).inspect(|campaign| campaign.abort());
    }

    /// With a healthy store each leader resigns, and is succeeded, until all have had a turn.
    pub async fn wind_up(mut self) {
        if !self.campaigns.is_empty() {
            sleep(LONGEST_DELAY + LONGEST_LEASE).await;
        }
        while !self.campaigns.is_empty() {
            sleep(HAND_OVER).await;
            let term = self.latest_term.lock().unwrap().take();
            let (leader, _) = term.filter(|(_, hold)| hold.is_held()).expect("nobody leads");
            self.withdraw(leader);
        }
    }
}
