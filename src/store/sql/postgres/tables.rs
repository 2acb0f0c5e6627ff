//! Which tables hold a database's locks.
//!
//! `search_path` differs from role to role, and two sets of tables mean two holders of one key. So
//! the store looks through the whole catalog, which every role can read.

use super::{LOCK_SCHEMA, Postgres, PostgresStore};
use crate::store::{
    StoreError,
    sql::{
        connections::Connections,
        dialect::{Dialect, Failure, Rows},
        line::to_hex,
    },
};

/// PostgreSQL would cut a longer name short.
const LONGEST_NAME: usize = 63;

/// The schema whose tables the store is to use, if they exist.
pub(super) async fn find(connections: &Connections<Postgres>) -> Result<Option<String>, Failure> {
    let sets = connections.query(&connections.statements.fill("sets", &[])).await?;
    Ok(choose(&sets, connections.dialect.schema.as_deref())?.map(quoted))
}

pub(super) async fn create(connections: &Connections<Postgres>) -> Result<(), Failure> {
    let sql = |name, values: &[&str]| connections.statements.fill(name, values);
    let named = connections.dialect.schema.as_deref();
    let (mut session, sets) = connections.start(&(sql("plan", &[]) + &sql("sets", &[]))).await?;
    let sets: Rows = sets.into_iter().filter(|row| row.len() > 1).collect();
    let found = choose(&sets, named)?;
    let wanted = match found.or(named) {
        Some(schema) => Postgres::bytes(&to_hex(schema)),
        None => "NULL".into(),
    };
    let home = session.query(&sql("home", &[&wanted])).await?.concat();
    let (schema, exists) = (quoted(&home[0]), home[1] == "t");

    let mut ending = if exists { String::new() } else { sql("create_schema", &[&schema]) };
    ending += &sql("create", &[&schema, PostgresStore::SCHEMA]);
    match (found, named, &*home[2]) {
        (Some(_), ..) | (None, None, "") => {}
        (None, Some(_), _) => ending += &sql("set_apart", &[]),
        (None, None, current) => ending += &sql("signpost", &[&quoted(current), &schema]),
    }
    session.finish(&(ending + &sql("commit", &[]))).await
}

/// Picks from the rows of the `sets` statement: schema, rank, and whether it may be read.
fn choose<'a>(sets: &'a Rows, named: Option<&str>) -> Result<Option<&'a str>, StoreError> {
    if named.is_some_and(|name| !(1..=LONGEST_NAME).contains(&name.len()) || name.contains('\0')) {
        let rule = format!("`{LOCK_SCHEMA}` must have 1 to {LONGEST_NAME} bytes, and no NUL");
        return Err(StoreError::permanent(rule));
    }
    let fits = |set: &&Vec<String>| named.map_or(set[1] == sets[0][1], |name| set[0] == name);
    match sets.iter().filter(fits).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [set] if set[2] == "t" => Ok(Some(&set[0])),
        [set] => Err(StoreError::permanent(format!(
            "this database's locks are in the schema {}, to which this role is denied access: grant \
             it USAGE there, and SELECT, INSERT, UPDATE and DELETE on tower_lock_keys and \
             tower_lock_counter. For locks that are meant to be apart, set `{LOCK_SCHEMA}`",
            quoted(&set[0])
        ))),
        ref several => Err(StoreError::permanent(format!(
            "this database has lock tables in the schemas {}, which do not exclude each other: \
             drop all but one set, or choose one with `{LOCK_SCHEMA}`",
            several.iter().map(|set| quoted(&set[0])).collect::<Vec<_>>().join(" and ")
        ))),
    }
}

fn quoted(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
