//! Stands in for the sale's books in a build without the SQL features, where its store never starts.

use tower::BoxError;

use super::{contender::Contender, tally::Figures};

pub enum Books {}

pub async fn start_sale(_: &str) {}

pub async fn audit(_: &str, _: &str, _: &Figures, _: f64) {}

impl Books {
    pub async fn open(_: &str, _: Contender, _: usize) -> Self {
        unreachable!("no store has books")
    }

    pub async fn sell(&self, _: Option<i64>, _: usize, _: impl Future) -> Result<(), BoxError> {
        match *self {}
    }
}
