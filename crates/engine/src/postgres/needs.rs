//! The extensions, the collations and the time zone that data needs, and whether this image has them.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::upgrade::{Collation, Needs};
use postgres_protocol::escape::escape_literal;
use serde::de::DeserializeOwned;
use tokio::process::Command;
use tokio_postgres::Client;

use super::instance::Instance;
use super::sql::{self, HOME};
use crate::{Server, files, process};

const PROVIDER: &str =
    "'provider', CASE provider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END";

/// Has `psql` put a query whose one value is JSON. That takes every way of signing in that libpq has.
pub async fn ask<T: DeserializeOwned>(connection: &str, database: &str, query: &str) -> Result<T> {
    let mut psql = psql(connection);
    psql.env("PGDATABASE", database).env("PGOPTIONS", "-c search_path=pg_catalog");
    let answer = process::run(psql.args(["--command", query]), "").await?;
    serde_json::from_str(&answer).context("the server's answer cannot be read")
}

pub fn psql(connection: &str) -> Command {
    let mut psql = Command::new("psql");
    psql.args(["-XAtwq", "--dbname", connection]).env("PGCLIENTENCODING", "UTF8");
    psql
}

/// Of a database that does not let this user in, only its own collation is known.
pub async fn of(connection: &str) -> Result<Needs> {
    let defaults = format!(
        "SELECT json_agg(json_build_object({PROVIDER}, 'version', version, 'database', datname, 'locale', locale))
         FROM pg_database d, to_jsonb(d) j, LATERAL (VALUES
             (datlocprovider::text, coalesce(j->>'datlocale', j->>'daticulocale', datcollate),
              coalesce(datcollversion, pg_database_collation_actual_version(d.oid), '')),
             -- No session starts without these two, whichever library sorts.
             ('c', datcollate, NULL), ('c', datctype, NULL)) used (provider, locale, version)
         WHERE datallowconn"
    );
    let within = format!(
        "SELECT json_build_object(
             'extensions', (SELECT coalesce(json_object_agg(extname, current_database()), '{{}}') FROM pg_extension),
             'collations', (SELECT coalesce(json_agg(json_build_object({PROVIDER},
                                'version', coalesce(collversion, pg_collation_actual_version(c.oid), ''),
                                'database', current_database(), 'locale', coalesce(j->>'colllocale', j->>'colliculocale', collcollate))), '[]')
                            FROM pg_collation c, to_jsonb(c) j, CAST(collprovider AS text) provider
                            WHERE provider <> 'd' AND c.oid IN (SELECT attcollation FROM pg_attribute UNION
                                SELECT refobjid FROM pg_depend WHERE refclassid = 'pg_collation'::regclass)))"
    );
    let collations: Vec<Collation> = ask(connection, HOME, &defaults).await?;
    let mut needs = Needs { collations: collations.clone(), ..Needs::default() };
    for database in BTreeSet::from_iter(collations.into_iter().map(|one| one.database)) {
        if let Ok(Needs { extensions, collations, .. }) = ask(connection, &database, &within).await
        {
            needs.extensions.extend(extensions);
            needs.collations.extend(collations);
        }
    }
    let key = |one: &Collation| (one.provider.clone(), one.locale.clone(), one.version.clone());
    needs.collations.retain(|one| !["C", "POSIX"].contains(&&*one.locale));
    needs.collations.sort_by_key(key);
    needs.collations.dedup_by_key(|one| key(one));
    Ok(needs)
}

/// Names all that is lacking. Only a running server knows, so an empty one is made for that.
pub async fn check(instance: &Instance, needs: &Needs) -> Result<()> {
    const NAME: &str = "holdfast-empty";
    let data = std::env::temp_dir().join(NAME);
    let empty = Instance::at(instance.home.beside(NAME, instance.major)?, data.clone(), None)?;
    empty.kill().await;
    files::remove(&data)?;
    empty.initdb(&["--wal-segsize=1".into()]).await?;
    empty.start_closed(&["--fsync=off", "--shared_buffers=8MB"]).await?;
    let any_order = instance.config.lock().settings.allow_collation_change;
    let lacking = async { lacking(&*empty.session().await?, needs, any_order).await }.await;
    empty.stop(std::time::Duration::from_secs(5)).await;
    files::remove(&data)?;
    let mut lacking = lacking?;
    lacking.dedup();
    ensure!(lacking.is_empty(), "{}", lacking.join("; "));
    Ok(())
}

async fn lacking(session: &Client, needs: &Needs, any_order: bool) -> Result<Vec<String>> {
    let query = "SELECT array(SELECT name::text FROM pg_available_extensions)";
    let available: Vec<String> = sql::value(session, query).await?;
    let missing = needs.extensions.iter().filter(|(name, _)| !available.contains(name));
    let explain = |(name, database)| {
        format!(
            "the database {database} has the extension {name}, which the image lacks: set spec.image to one that has it"
        )
    };
    let mut lacking: Vec<_> = missing.map(explain).collect();
    for collation @ Collation { provider, locale, version, database } in &needs.collations {
        let subject = format!("the database {database} sorts by the {provider} locale {locale}");
        match (version, version_here(session, collation).await?) {
            (_, Err(why)) => lacking.push(format!("{subject}, which the image lacks ({why})")),
            (Some(theirs), Ok(ours))
                if !any_order && ours.as_deref().unwrap_or_default() != theirs =>
            {
                let [theirs, ours] = [Some(&**theirs), ours.as_deref()]
                    .map(|version| version.filter(|text| !text.is_empty()).unwrap_or("none"));
                lacking.push(format!(
                    "{subject} in collation version {theirs}, and the image has {ours}, so its indexes could be wrong: \
                     choose an image of the same distribution, or set spec.allowCollationChange and rebuild them"
                ));
            }
            _ => {}
        }
    }
    if let Some(zone) = &needs.time_zone
        && let Err(error) =
            session.execute("SELECT set_config('TimeZone', $1, true)", &[zone]).await
    {
        ensure!(error.as_db_error().is_some(), error);
        lacking.push(format!(
            "it has the time zone {zone}, which the image lacks: give the source its present name, such as America/New_York for US/Eastern"
        ));
    }
    Ok(lacking)
}

/// The inner error is why the server does not know it.
async fn version_here(
    session: &Client,
    Collation { provider, locale, .. }: &Collation,
) -> Result<Result<Option<String>, String>> {
    let [provider, locale] = [provider, locale].map(|text| escape_literal(text));
    let create = format!(
        "DROP COLLATION IF EXISTS public.tried; CREATE COLLATION public.tried (provider = {provider}, locale = {locale})"
    );
    let which = match session.batch_execute(&create).await {
        Ok(()) => "collname = 'tried'",
        Err(error) => match error.as_db_error().map(|refusal| refusal.message()) {
            // It is for another encoding than this database's. The C library has one version for all.
            Some(message) if message.contains("does not match locale") => "collprovider = 'c'",
            Some(message) => return Ok(Err(message.into())),
            None => return Err(error.into()),
        },
    };
    sql::value(session, &format!("SELECT max(collversion) FROM pg_collation WHERE {which}"))
        .await
        .map(Ok)
}

/// The databases whose own collation has another version here. A server that cannot tell says nothing.
pub async fn sorted_otherwise(instance: &Instance) -> Option<String> {
    if instance.sorts_alike.load(Ordering::SeqCst) {
        return None;
    }
    let query = "SELECT left(string_agg(datname, ', ' ORDER BY datname), 300) FROM pg_database
                 WHERE datallowconn AND datcollversion <> pg_database_collation_actual_version(oid)";
    let names = match instance.session().await.ok()?.query_typed_one(query, &[]).await {
        Ok(row) => row.try_get::<_, Option<String>>(0).ok()?,
        // Asking again at each probe would only fill its log.
        Err(error) => error.as_db_error().map(|_| None)?,
    };
    instance.sorts_alike.store(names.is_none(), Ordering::SeqCst);
    names
}
