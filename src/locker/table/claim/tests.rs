use std::assert_matches;

use super::*;
use crate::store::InstanceId;

const LEASE: Duration = Duration::from_secs(10);
const GRANTED: Reply = Reply::Granted { grant: 7, valid_for: LEASE };
const WAITING: Reply = Reply::Waiting { valid_for: Duration::from_secs(1), will_wake: true };
const LEASED: WakeUp = WakeUp::Granted { grant: 7, valid_for: Some(LEASE) };

/// One claim, and a clock in milliseconds.
struct Bench {
    claim: OwnClaim,
    around: Surroundings,
    ids: u64,
}

fn at(millis: u64) -> Moment {
    Moment::START + Duration::from_millis(millis)
}

impl Bench {
    fn new() -> Self {
        let around = Surroundings {
            placement: Placement::Queue,
            front_gives_up: false,
            joins: 1,
            withdrawals_begun: 0,
            withdrawals_answered: 0,
        };
        Self { claim: OwnClaim::new(Mode::Exclusive, LEASE.into(), at(0)), around, ids: 0 }
    }

    /// Placed at 0, and answered at 10.
    fn answered(reply: Reply) -> Self {
        let mut bench = Self::new();
        bench.exchange(0, 10, Ok(reply));
        bench
    }

    /// Granted, with a writer inside.
    fn held() -> (Self, Arc<Validity>) {
        let mut bench = Self::answered(GRANTED);
        let (_, validity) = bench.claim.admit(Mode::Exclusive);
        bench.claim.finish_admitting(None, Duration::ZERO, at(10));
        bench.claim.start_hold(false, at(10));
        (bench, validity)
    }

    fn try_send(&mut self, now: u64) -> Option<Message> {
        self.ids += 1;
        self.claim.send(
            &self.around,
            || ClaimId { instance: InstanceId(1), serial: self.ids },
            at(now),
        )
    }

    fn send(&mut self, now: u64) -> Message {
        self.try_send(now).expect("the claim has something to say")
    }

    fn reply(&mut self, to: &Message, now: u64, reply: Result<Reply, StoreError>) -> Option<News> {
        self.claim.on_reply(to, reply, at(now), &mut Rng::with_seed(0))
    }

    fn exchange(&mut self, sent: u64, now: u64, reply: Result<Reply, StoreError>) -> Option<News> {
        let message = self.send(sent);
        self.reply(&message, now, reply)
    }

    fn must_confirm(&mut self, wake_up: WakeUp, now: u64) -> bool {
        self.claim.on_wake_up(wake_up, at(now));
        self.claim.role() == Role::Asking && self.claim.is_due()
    }
}

fn cut() -> Result<Reply, StoreError> {
    Err(StoreError::transient("cut"))
}

#[test]
fn a_grant_counts_from_when_it_was_asked_for_less_the_drift() {
    let (_, validity) = Bench::held();
    assert!(validity.holds_at(at(9897)) && !validity.holds_at(at(9898)));
}

#[test]
fn a_grant_with_under_half_its_lease_left_is_renewed_first() {
    let mut bench = Bench::new();
    bench.exchange(0, 5000, Ok(GRANTED));
    assert!(bench.claim.role() == Role::Asking && bench.claim.is_due());
    bench.exchange(5000, 5010, Ok(GRANTED));
    assert_eq!(bench.claim.role(), Role::Exclusive);
}

#[test]
fn a_wake_up_on_the_waiting_lease_has_to_be_confirmed() {
    assert!(
        Bench::answered(WAITING).must_confirm(WakeUp::Granted { grant: 7, valid_for: None }, 20)
    );
}

#[test]
fn a_waiting_lease_does_for_as_long_as_half_the_full_one_is_left_of_it() {
    let mut bench = Bench::new();
    bench.claim = OwnClaim::new(Mode::Exclusive, Duration::from_millis(1800).into(), at(0));
    bench.exchange(0, 10, Ok(WAITING));
    assert!(!bench.must_confirm(WakeUp::Granted { grant: 7, valid_for: None }, 20));
    assert!(bench.claim.is_assured(at(88)) && !bench.claim.is_assured(at(89)));
}

#[test]
fn a_wake_up_with_a_full_lease_counts_from_the_last_answered_message() {
    let mut bench = Bench::answered(WAITING);
    bench.exchange(300, 310, Ok(WAITING));
    let _unanswered = bench.send(600);
    assert!(!bench.must_confirm(LEASED, 700));
    let (_, validity) = bench.claim.admit(Mode::Exclusive);
    assert!(validity.holds_at(at(10_197)) && !validity.holds_at(at(10_198)));
}

#[test]
fn a_wake_up_that_is_half_a_lease_late_has_to_be_confirmed() {
    assert!(Bench::answered(WAITING).must_confirm(LEASED, 5000));
}

#[test]
fn a_wake_up_is_not_believed_once_the_claim_may_have_had_another_life() {
    let mut expired = Bench::answered(WAITING);
    expired.exchange(900, 1100, Ok(WAITING));
    assert!(expired.must_confirm(LEASED, 1110));

    let mut placed_twice = Bench::new();
    placed_twice.exchange(0, 10, cut());
    placed_twice.exchange(20, 30, Ok(WAITING));
    assert!(placed_twice.must_confirm(LEASED, 40));
}

#[test]
fn a_wake_up_that_overtakes_the_placing_waits_for_its_reply() {
    let mut bench = Bench::new();
    let placing = bench.send(0);
    bench.claim.on_wake_up(LEASED, at(5));
    assert_eq!(bench.claim.role(), Role::Asking);
    bench.reply(&placing, 10, Ok(WAITING));
    assert_eq!(bench.claim.role(), Role::Exclusive);
}

#[test]
fn an_answer_that_a_wake_up_overtook_is_no_loss_but_a_later_one_is() {
    let mut bench = Bench::answered(WAITING);
    let overtaken = bench.send(300);
    bench.claim.on_wake_up(LEASED, at(305));
    bench.claim.admit(Mode::Exclusive);
    assert!(bench.reply(&overtaken, 310, Ok(WAITING)).is_none());
    assert_matches!(bench.exchange(320, 330, Ok(WAITING)), Some(News::Lost { .. }));
}

#[test]
fn a_renewal_under_another_grant_is_a_loss() {
    let (mut bench, validity) = Bench::held();
    bench.exchange(3000, 3010, Ok(Reply::Granted { grant: 8, valid_for: LEASE }));
    assert!(bench.claim.role() == Role::Lost && !validity.holds_at(at(3010)));
}

#[test]
fn a_renewal_that_comes_after_the_lapse_does_not_undo_it() {
    let (mut bench, validity) = Bench::held();
    assert_matches!(bench.exchange(9000, 9900, Ok(GRANTED)), Some(News::Lost { .. }));
    assert!(!validity.holds_at(at(9900)));
}

#[test]
fn a_lost_claim_stays_in_the_store_until_its_holder_has_stopped() {
    let (mut bench, _) = Bench::held();
    bench.claim.lose("on purpose", at(20));
    assert!(bench.try_send(30).is_none());
    bench.claim.end_hold(Duration::ZERO, at(40));
    assert_eq!(bench.send(40).action, Action::Withdraw);
}

#[test]
fn a_withdrawal_waits_for_the_placing_and_is_spared_if_that_was_refused() {
    for (reply, role) in
        [(Ok(GRANTED), Role::Releasing), (cut(), Role::Releasing), (Ok(Reply::Absent), Role::Gone)]
    {
        let mut bench = Bench::new();
        let placing = bench.send(0);
        bench.claim.withdraw(Duration::ZERO, at(5));
        assert!(bench.try_send(5).is_none());
        bench.reply(&placing, 10, reply);
        assert_eq!((bench.claim.role(), bench.claim.is_due()), (role, role == Role::Releasing));
    }
}

#[test]
fn a_claim_keeps_its_id_after_a_failure_and_gets_a_new_one_after_a_refusal() {
    let mut bench = Bench::new();
    let first = bench.send(0);
    bench.reply(&first, 10, cut());
    let repeated = bench.send(20);
    bench.reply(&repeated, 30, Ok(Reply::Absent));
    assert_eq!(repeated.id, first.id);
    assert_ne!(bench.send(40).id, first.id);
}

#[test]
fn a_last_try_lets_earlier_withdrawals_finish_but_not_later_ones() {
    let mut bench = Bench::new();
    (bench.around.placement, bench.around.withdrawals_begun) = (Placement::LastTry, 1);
    assert!(bench.try_send(0).is_none());
    (bench.around.withdrawals_begun, bench.around.withdrawals_answered) = (2, 1);
    bench.claim.on_surroundings(&bench.around);
    assert!(bench.claim.is_due());
    assert_eq!(bench.send(2).action, Action::Try);
}

#[test]
fn a_turn_gives_each_writer_a_higher_fence_and_ends_before_they_run_out() {
    let mut bench = Bench::answered(GRANTED);
    let mut fences = Vec::new();
    while bench.claim.admits(&Options::default(), at(10)) {
        fences.push(bench.claim.admit(Mode::Exclusive).0);
        assert!(!bench.claim.admits(&Options::default(), at(10)), "two writers at once");
        bench.claim.finish_admitting(None, Duration::ZERO, at(10));
        bench.claim.end_hold(Duration::ZERO, at(10));
    }
    assert_eq!(fences, Vec::from_iter(7 * 1024..8 * 1024));
}

#[test]
fn a_turn_resumes_only_while_its_withdrawal_is_unsent_and_nothing_was_heard() {
    let resumes = |meanwhile: fn(&mut Bench, &Message), now| {
        let mut bench = Bench::answered(WAITING);
        bench.claim.on_wake_up(LEASED, at(20));
        bench.claim.admit(Mode::Exclusive);
        let renewal = bench.send(20);
        bench.claim.end_hold(Duration::ZERO, at(21));
        bench.claim.finish_admitting(None, Duration::ZERO, at(21));
        assert_eq!(bench.claim.role(), Role::Releasing);
        meanwhile(&mut bench, &renewal);
        bench.claim.resume(&Options::default(), Duration::from_millis(5), at(now));
        bench.claim.role() == Role::Exclusive
    };
    assert!(resumes(|_, _| {}, 24));
    assert!(!resumes(|_, _| {}, 25), "the turn is too old");
    assert!(!resumes(|bench, _| _ = bench.send(21), 22));
    assert!(!resumes(|bench, _| bench.claim.on_wake_up(WakeUp::Check, at(21)), 22));
    assert!(!resumes(|bench, renewal| _ = bench.reply(renewal, 21, Ok(Reply::Absent)), 22));
}
