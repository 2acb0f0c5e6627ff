//! The runs that every store has to pass.

use std::rc::Rc;

use tower_lock::conformance::Suite;

use crate::backend::Backend;

on_both! {
    the_conformance_suite_passes,
}

async fn the_conformance_suite_passes<B: Backend>() {
    let server = Rc::new(B::start().await);
    let suite = Suite::from_url(server.url());
    let entries = move || {
        let server = server.clone();
        async move { server.entries().await }
    };
    suite.leftovers(entries).run().await;
}
