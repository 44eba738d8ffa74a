//! Testing a restored copy that is thrown away afterwards.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use holdfast_repo::Damaged;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error};

use super::control::Control;
use super::instance::Instance;
use super::{SUPERUSER, sql};
use crate::Server;

/// The time that the check of one table or index gets.
const LEAST_SECONDS: i64 = 30;
const SLOWEST_BYTES_PER_SECOND: i64 = 1 << 20;
const NO_CHECKSUMS: &str = "its pages have no checksums to test";

/// The tables and then the B-tree indexes, each with the bytes that its check reads.
const RELATIONS: &str = "
    SELECT class.oid, class.oid::regclass::text, relkind = 'i',
           coalesce(pg_table_size(class.oid), 0) + coalesce(pg_table_size(indrelid), 0)
    FROM pg_class class JOIN pg_am ON pg_am.oid = relam LEFT JOIN pg_index ON indexrelid = class.oid
    WHERE relpersistence <> 't' AND (amname = 'heap' AND relkind IN ('r', 'm', 't')
                                     OR amname = 'btree' AND relkind = 'i' AND indisvalid AND indisready)
    ORDER BY 3, 1";

pub async fn prepare(instance: &Instance, mut parameters: BTreeMap<String, String>) -> Result<()> {
    parameters.retain(|name, _| name.eq_ignore_ascii_case("shared_preload_libraries"));
    instance.change(|config| config.settings.parameters = parameters).await.map(drop)
}

/// Returns what could not be tested.
pub async fn check_content(instance: &Instance) -> Result<Option<String>> {
    let has_checksums = Control::read(instance).await?.has_checksums;
    // A scheduled job or a trigger of the copy could reach a live database.
    instance.start_closed(&["--max_worker_processes=0", "--autovacuum=off", "--fsync=off"]).await?;
    let checked = check_databases(instance).await;
    instance.kill().await;
    let unchecked = checked?;
    let first = unchecked.first().map(|first| match unchecked.len() - 1 {
        0 => format!("it could not check {first:.400}"),
        more => format!("it could not check {first:.400}, nor {more} more"),
    });
    let caveats = first.into_iter().chain((!has_checksums).then(|| NO_CHECKSUMS.into()));
    Ok(caveats.reduce(|first, second| format!("{first}, and {second}")))
}

/// Returns what could not be checked, each with the cause.
async fn check_databases(instance: &Instance) -> Result<Vec<String>> {
    let query = "SELECT datname::text FROM pg_database WHERE datallowconn AND datconnlimit <> -2";
    // They would keep their locks for good.
    let prepared = "SELECT format('ROLLBACK PREPARED %L', gid) FROM pg_prepared_xacts WHERE database = current_database()";
    let mut unchecked = Vec::new();
    for row in instance.connect().await?.query_typed(query, &[]).await? {
        let database: String = row.try_get(0)?;
        let (session, schema) = match open(instance, &database).await {
            Ok(opened) => opened,
            Err(error) => {
                unchecked.push(harmless(error, &format!("the database {database}"))?);
                continue;
            }
        };
        for row in session.query_typed(prepared, &[]).await? {
            session.batch_execute(row.try_get(0)?).await?;
        }
        for row in session.query_typed(RELATIONS, &[]).await? {
            let (oid, name, is_index) =
                (row.try_get(0)?, row.try_get::<_, &str>(1)?, row.try_get(2)?);
            let name = format!("{name} in the database {database}");
            let seconds = LEAST_SECONDS + row.try_get::<_, i64>(3)? / SLOWEST_BYTES_PER_SECOND;
            session.batch_execute(&format!("SET statement_timeout = '{seconds}s'")).await?;
            let check = Check { session: &session, schema: &schema, oid, name: &name };
            unchecked.extend(if is_index { check.index().await? } else { check.table().await? });
        }
    }
    Ok(unchecked)
}

/// Also returns the schema of amcheck's functions, as SQL.
async fn open(instance: &Instance, database: &str) -> Result<(Client, String), Error> {
    let (session, _) =
        sql::connect_quietly(&instance.home.run, instance.major, SUPERUSER, database).await?;
    let install = "SET session_replication_role = replica; SET client_min_messages = error;
                   CREATE EXTENSION IF NOT EXISTS amcheck SCHEMA pg_catalog; ALTER EXTENSION amcheck UPDATE";
    session.batch_execute(install).await?;
    let schema =
        "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'amcheck'";
    let schema = session.query_typed_one(schema, &[]).await?.try_get(0)?;
    Ok((session, schema))
}

struct Check<'a> {
    session: &'a Client,
    schema: &'a str,
    oid: u32,
    name: &'a str,
}

/// Each returns why it could not tell, if so.
impl Check<'_> {
    async fn table(&self) -> Result<Option<String>> {
        let Check { session, schema, oid, name } = self;
        let query = format!(
            "SELECT format('page %s: %s', blkno, msg) FROM {schema}.verify_heapam({oid}::oid, true, true)"
        );
        match session.query_typed(&query, &[]).await.map(|rows| rows.into_iter().next()) {
            Ok(Some(row)) => bail!(Damaged(format!("{name}, {}", row.try_get::<_, &str>(0)?))),
            Ok(None) => Ok(None),
            Err(error) => harmless(error, name).map(Some),
        }
    }

    /// Comparing it with its table runs the user's functions, which may fail in any way.
    async fn index(&self) -> Result<Option<String>> {
        let Check { session, schema, oid, name } = self;
        let query =
            |with_table| format!("SELECT {schema}.bt_index_check({oid}::oid, {with_table})");
        let Err(error) = session.batch_execute(&query(true)).await else { return Ok(None) };
        let why = match error.as_db_error() {
            Some(said) if *said.code() == SqlState::INTERNAL_ERROR => {
                format!("{name} ({})", said.message())
            }
            _ => harmless(error, name)?,
        };
        match session.batch_execute(&query(false)).await {
            Ok(()) => Ok(Some(why)),
            Err(error) => harmless(error, name).map(Some),
        }
    }
}

/// Says why `what` could not be checked. It fails where the error is about the data, or the server.
fn harmless(error: Error, what: &str) -> Result<String> {
    let Some(said) = error.as_db_error() else {
        return Err(anyhow::Error::from(error).context(format!("the server stopped at {what}")));
    };
    // A library that is missing has the same code as a table's file.
    let lacks_data = *said.code() == SqlState::UNDEFINED_FILE
        && ["base/", "global/", "pg_tblspc/"].iter().any(|folder| said.message().contains(folder));
    let is_damage = said.code().code().starts_with("XX") || lacks_data;
    ensure!(!is_damage, Damaged(format!("{what}: {}", said.message())));
    Ok(format!("{what} ({})", said.message()))
}
