//! Three members, some of which fail.

use std::ptr;

use tower_lock::store::Action;

use crate::{
    backend::{Backend, leader},
    instance::{Instance, grant_in, with},
};

on_both! {
    a_member_without_a_quorum_confirms_nothing,
    a_holder_and_the_rise_of_grants_survive_the_loss_of_the_leader,
}

async fn a_member_without_a_quorum_confirms_nothing<B: Backend>() {
    let members = B::three().await;
    for as_leader in [true, false] {
        let leader = leader(&members).await;
        let alone = members.iter().find(|member| ptr::eq(*member, leader) == as_leader).unwrap();
        let others = || members.iter().filter(|member| !ptr::eq(*member, alone));
        let holder = Instance::start::<B>(&alone.url()).await;
        let newcomer = Instance::start::<B>(&alone.url()).await;
        let (claim, grant) = holder.take(&format!("held {as_leader}")).await;

        others().for_each(|member| member.freeze());
        let (renewal, new) = ([with(Action::Renew, &claim)], [newcomer.queue("free")]);
        let replies = tokio::join!(holder.send_once(&renewal), newcomer.send_once(&new));
        assert_eq!(replies, (None, None), "confirmed alone, as leader: {as_leader}");

        others().for_each(|member| member.thaw());
        assert_eq!(grant_in(holder.renew(&claim).await), Some(grant));
    }
}

async fn a_holder_and_the_rise_of_grants_survive_the_loss_of_the_leader<B: Backend>() {
    let members = B::three().await;
    let url = B::url_of(members.iter().map(|member| member.address()));
    let (a, b) = (Instance::start::<B>(&url).await, Instance::start::<B>(&url).await);
    assert!(a.store.guarantees().await.unwrap().concat().contains("1 of the 3 members"));
    let (claim, before) = a.take("key").await;

    leader(&members).await.kill();
    assert_eq!(grant_in(a.renew(&claim).await), Some(before));
    a.withdraw(&claim).await;
    let (_, after) = b.take("key").await;
    assert!(before < after && after < 1 << 53, "{after} follows {before}");
}
