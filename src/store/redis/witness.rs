//! Shows a cluster's loss of data to claims in slots that this instance has never used.
//!
//! A slot's own counter shows a loss only to those who have seen it. So new claims are followed by
//! a witness: a call on their shard's sample slot, which all instances watch.

use redis::Value;

use super::{
    RedisStore,
    admin::Request,
    call::{Call, Slot},
    error,
    node::Answer,
};
use crate::store::StoreError;

/// A call's answer, and the reason why its new claims do not count, if there is one.
type Witnessed = (Result<Answer, StoreError>, Option<StoreError>);

/// A sample slot, and for how many milliseconds its shard stays closed, or 0.
type Verdict = (Slot, Result<i64, StoreError>);

impl RedisStore {
    /// Answers each call. `has_new_claims` says, by index, which need a witness.
    pub(super) async fn run_witnessed(
        &self,
        calls: &[&Call],
        has_new_claims: impl Fn(usize) -> bool,
    ) -> Result<Vec<Witnessed>, StoreError> {
        let samples = self.topology.samples_beside(calls.iter().map(|call| call.slot)).await?;
        let claiming = || (0..calls.len()).filter(|&index| has_new_claims(index));
        let (answers, mut verdicts) =
            self.run_and_witness(calls, claiming().map(|index| samples[index]).collect()).await?;

        // A redirected call has left its witness behind.
        let detour = |answer: &Result<Answer, _>| answer.as_ref().ok()?.detour;
        let detours = Vec::from_iter(claiming().filter_map(|index| detour(&answers[index])));
        if !detours.is_empty() {
            verdicts.extend(self.run_and_witness(&[], detours).await?.1);
        }

        let judge = |((call, sample), answer): ((&&Call, Slot), _)| {
            let shards = [Some(sample), detour(&answer)];
            let mut own = verdicts.iter().filter(|(slot, _)| shards.contains(&Some(*slot)));
            (answer, own.find_map(|(_, verdict)| self.refusal(call, verdict)))
        };
        Ok(calls.iter().zip(samples).zip(answers).map(judge).collect())
    }

    /// Runs the calls, and after them in the same pipelines one witness for each sample slot.
    async fn run_and_witness(
        &self,
        calls: &[&Call],
        mut samples: Vec<Slot>,
    ) -> Result<(Vec<Result<Answer, StoreError>>, Vec<Verdict>), StoreError> {
        samples.sort_unstable_by_key(|slot| slot.number);
        samples.dedup();
        let witness = |sample| self.admin_call(Request::Watch, sample, None);
        let witnesses = Vec::from_iter(samples.into_iter().map(witness));
        let all = Vec::from_iter(calls.iter().copied().chain(&witnesses));
        let mut answers = self.topology.run(&all).await?;
        let verdicts = witnesses.iter().zip(answers.split_off(calls.len()));
        let verdicts = verdicts
            .map(|(call, answer)| (call.slot, answer.and_then(|it| self.closed_for(call, &it))));
        Ok((answers, verdicts.collect()))
    }

    fn closed_for(&self, witness: &Call, answer: &Answer) -> Result<i64, StoreError> {
        match self.read(witness, answer)? {
            &[Value::Int(millis)] => Ok(millis),
            _ => Err(error::malformed()),
        }
    }

    fn refusal(&self, call: &Call, closed_for: &Result<i64, StoreError>) -> Option<StoreError> {
        match closed_for {
            Ok(0) => None,
            Ok(millis) => {
                self.history.note_closure(call.slot);
                Some(error::closed(*millis))
            }
            Err(error) => Some(error.clone()),
        }
    }
}
