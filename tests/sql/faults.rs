//! Crashes, frozen clients, deadlocks and rows that others have meddled with.

use std::assert_matches;

use tokio::time::timeout;
use tower_lock::store::{Action, MAX_NAME_LEN, Reply};

use crate::{
    client::{Client, grant_of, with},
    support::{
        process::{PATIENCE, eventually},
        proxy::{Direction, Fault, Proxy},
        sql::{Database, Kind},
    },
};

on_both_databases!(
    a_grant_survives_a_crash_of_the_database,
    a_client_that_goes_silent_inside_a_transaction_does_not_block_the_key,
    a_batch_whose_commit_went_unanswered_can_be_sent_again,
    a_deadlock_victim_tries_again,
    a_damaged_or_locked_row_or_an_overlong_name_fails_alone,
    a_release_of_most_rows_does_not_wait_for_the_others,
    a_locked_table_leaves_no_session_waiting,
);

async fn a_grant_survives_a_crash_of_the_database(database: Database) {
    Client::new(&database.url()).store.check().await.unwrap();
    if database.kind == Kind::Postgres {
        // Left to these settings, the server would keep a commit in memory for ten seconds.
        database.run("ALTER SYSTEM SET synchronous_commit = off").await;
        database.run("ALTER SYSTEM SET wal_writer_delay = '10s'").await;
        database.restart().await;
    }
    let [holder, other] = [(); 2].map(|()| Client::new(&database.url()));
    other.store.check().await.unwrap();
    let (claim, grant) = holder.hold("key").await;

    database.restart().await;
    assert_eq!(other.send(Action::Try, &other.claim("key")).await, Reply::Absent);
    assert_eq!(grant_of(holder.send(Action::Renew, &claim).await), grant);
}

async fn a_client_that_goes_silent_inside_a_transaction_does_not_block_the_key(database: Database) {
    let proxy = Proxy::start(database.server.port());
    let silent = Client::new(&database.url_at(proxy.port()));
    silent.store.check().await.unwrap();
    let commit = proxy.inject_once("COMMIT;", Fault::Hold(Direction::Requests));
    // Two operations on one key need a transaction of two round trips.
    let claim = [silent.claim("key"), silent.claim("key")];

    let other = Client::new(&database.url());
    let (late, ()) = tokio::join!(silent.store.apply(&claim), async {
        commit.fired().await;
        let claim = [with(Action::Try, &other.claim("key"))];
        eventually("the other client gets the key", async || {
            let replies = other.store.apply(&claim).await;
            matches!(replies.as_deref(), Ok([Ok(Reply::Granted { .. })]))
        })
        .await;
        proxy.heal();
    });
    assert!(late.unwrap_err().is_transient());
    assert_matches!(silent.send(Action::Queue, &claim[0]).await, Reply::Waiting { .. });
}

async fn a_batch_whose_commit_went_unanswered_can_be_sent_again(database: Database) {
    let proxy = Proxy::start(database.server.port());
    let client = Client::new(&database.url_at(proxy.port()));
    client.store.check().await.unwrap();
    let once = client.claim("once");
    let cut = proxy.inject_once("COMMIT;", Fault::CutAtReply);
    grant_of(client.send(Action::Try, &once).await);
    assert!(cut.has_fired());

    let claim = client.claim("key");
    let claim = [claim.clone(), claim];
    proxy.inject_once("COMMIT;", Fault::CutAtReply);
    assert!(client.store.apply(&claim).await.unwrap_err().is_transient());
    let commit = proxy.inject_once("COMMIT;", Fault::Drop(Direction::Replies));
    tokio::select! {
        replies = client.store.apply(&claim) => panic!("answered with {replies:?}"),
        () = commit.fired() => {}
    }
    // The abandoned connection is silent for good, so this needs a new one.
    let reply = timeout(PATIENCE, client.send(Action::Queue, &claim[0])).await;
    grant_of(reply.unwrap());
    let inspection = client.store.inspect("key").await.unwrap();
    assert_eq!((inspection.holders.len(), inspection.waiting), (1, 0));
}

async fn a_deadlock_victim_tries_again(database: Database) {
    // PostgreSQL sacrifices the first to look for a deadlock, and InnoDB the one that wrote less.
    let (url, stay_alive, waiters, deadlocks) = match database.kind {
        Kind::Postgres => (
            format!("{}&options[deadlock_timeout]=500ms", database.url()),
            "SET deadlock_timeout = '1h'; BEGIN",
            "SELECT count(*) FROM pg_locks WHERE NOT granted",
            "SELECT sum(deadlocks) FROM pg_stat_database",
        ),
        Kind::MySql => (
            database.url(),
            "CREATE TABLE weight (n INT); BEGIN; INSERT INTO weight VALUES (1), (2), (3), (4), (5)",
            "SELECT count(*) FROM information_schema.processlist
             WHERE info LIKE 'INSERT INTO tower%' AND state = 'update'",
            "SELECT count FROM information_schema.innodb_metrics WHERE name = 'lock_deadlocks'",
        ),
    };
    let client = Client::new(&url);
    let held = [client.hold("a").await, client.hold("b").await];
    let renewals = held.each_ref().map(|(claim, _)| with(Action::Queue, claim));
    let (mut rival, mut observer) = (database.session().await, database.session().await);
    rival.run(stay_alive).await;
    rival.run("SELECT expires FROM tower_lock_keys WHERE name = 'b' FOR UPDATE").await;

    let (replies, ()) = tokio::join!(client.store.apply(&renewals), async {
        eventually("the batch has `a` and waits for `b`", async || {
            observer.run(waiters).await != ["0"]
        })
        .await;
        rival.run("SELECT expires FROM tower_lock_keys WHERE name = 'a' FOR UPDATE; COMMIT").await;
    });
    for (reply, (_, grant)) in replies.unwrap().into_iter().zip(held) {
        assert_eq!(grant_of(reply.unwrap()), grant);
    }
    // A session reports its statistics when it ends, at the latest.
    drop(client);
    eventually("a deadlock is on record", async || database.number(deadlocks).await > 0).await;
}

async fn a_damaged_or_locked_row_or_an_overlong_name_fails_alone(database: Database) {
    let client = Client::new(&database.url());
    let (damaged, _) = client.hold("damaged").await;
    let (locked, _) = client.hold("locked").await;
    let overlong = client.claim(&"n".repeat(MAX_NAME_LEN + 1));
    database.run("UPDATE tower_lock_keys SET claims = 'nonsense' WHERE name = 'damaged'").await;
    let mut operator = database.session().await;
    operator.run("BEGIN; SELECT 1 FROM tower_lock_keys WHERE name = 'locked' FOR UPDATE").await;

    let replies = client.store.apply(&[client.claim("free"), locked.clone()]).await.unwrap();
    assert_matches!(replies[..], [Ok(Reply::Granted { .. }), Err(_)]);

    let batch = [client.claim("a"), damaged, locked.clone(), overlong, client.claim("z")];
    let replies = client.store.apply(&batch).await.unwrap();
    let [Ok(first), Err(damaged), Err(blocked), Err(overlong), Ok(last)] = &replies[..] else {
        panic!("{replies:?}");
    };
    assert_matches!((first, last), (Reply::Granted { .. }, Reply::Granted { .. }));
    assert!(damaged.to_string().contains("tower_lock_keys"), "{damaged}");
    assert!(blocked.to_string().contains("timeout") && blocked.is_transient(), "{blocked}");
    assert!(overlong.to_string().contains("1400 bytes"), "{overlong}");

    operator.run("ROLLBACK").await;
    grant_of(client.send(Action::Renew, &locked).await);
}

async fn a_release_of_most_rows_does_not_wait_for_the_others(database: Database) {
    let client = Client::new(&database.url());
    client.hold("locked").await;
    let mut operator = database.session().await;
    operator.run("BEGIN; SELECT 1 FROM tower_lock_keys WHERE name = 'locked' FOR UPDATE").await;

    for keys in [1, 2, 10, 100, 256, 256, 256, 256] {
        let claim = |_| client.claim(&format!("order:{}", fastrand::u64(..)));
        let claims: Vec<_> = (0..keys).map(claim).collect();
        client.store.apply(&claims).await.unwrap();
        let releases: Vec<_> = claims.iter().map(|claim| with(Action::Withdraw, claim)).collect();
        let replies = client.store.apply(&releases).await.unwrap();
        assert!(replies.iter().all(Result::is_ok));
    }
}

async fn a_locked_table_leaves_no_session_waiting(database: Database) {
    let (pooler, lock, unlock) = match database.kind {
        Kind::Postgres => {
            (Some(database.pgbouncer().await), "BEGIN; LOCK TABLE tower_lock_keys", "ROLLBACK")
        }
        Kind::MySql => (None, "LOCK TABLES tower_lock_keys WRITE", "UNLOCK TABLES"),
    };
    let client = Client::new(&database.url_at(pooler.as_ref().unwrap_or(&database.server).port()));
    let (claim, grant) = client.hold("key").await;
    let mut operator = database.session().await;
    operator.run(lock).await;

    let (poll, write) = ([with(Action::Renew, &claim)], [client.claim("other")]);
    let calls = async { tokio::join!(client.store.apply(&poll), client.store.apply(&write)) };
    let (poll, write) = timeout(PATIENCE, calls).await.expect("the server gives up waiting");
    for error in [poll.unwrap_err(), write.unwrap_err()] {
        assert!(error.is_transient() && error.to_string().contains("timeout"), "{error}");
    }

    operator.run(unlock).await;
    assert_eq!(grant_of(client.send(Action::Renew, &claim).await), grant);
}
