//! Handing over what the superuser has made in a load, since no application signs in as that.

use std::collections::BTreeSet;

use anyhow::Result;
use tokio_postgres::Client;

use crate::load::Adaptations;

/// Each as `ALTER` names it. What belongs to an extension or to another object goes with that, and
/// an event trigger's function would run as whoever fires it.
const SUPERUSERS: &str = "
    SELECT replace(type, 'statistics object', 'statistics') || ' ' || identity
    FROM (SELECT tableoid, oid, nspowner FROM pg_namespace
          UNION ALL SELECT tableoid, oid, relowner FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f') OR relkind = 'S'
              AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (pg_class.tableoid, pg_class.oid, 'a'))
          UNION ALL SELECT tableoid, oid, proowner FROM pg_proc WHERE prorettype <> 'event_trigger'::regtype
          UNION ALL SELECT tableoid, oid, typowner FROM pg_type
          UNION ALL SELECT tableoid, oid, collowner FROM pg_collation
          UNION ALL SELECT tableoid, oid, conowner FROM pg_conversion
          UNION ALL SELECT tableoid, oid, oprowner FROM pg_operator
          UNION ALL SELECT tableoid, oid, stxowner FROM pg_statistic_ext
          UNION ALL SELECT tableoid, oid, cfgowner FROM pg_ts_config
          UNION ALL SELECT tableoid, oid, dictowner FROM pg_ts_dict
          UNION ALL SELECT 'pg_largeobject'::regclass, oid, lomowner FROM pg_largeobject_metadata
         ) object (class, id, owner), pg_identify_object(class, id, 0)
    WHERE owner = current_user::text::regrole AND (id >= 16384 OR class = 'pg_largeobject'::regclass)
      AND coalesce(schema, name, '') NOT LIKE 'pg\\_%'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, objsubid) = (class, id, 0) AND deptype IN ('e', 'i'))";

pub async fn superusers_objects(session: &Client) -> Result<BTreeSet<String>> {
    let rows = session.query_typed(SUPERUSERS, &[]).await?;
    Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
}

/// Gives the session's database to `app` if it `is_new` and has no other owner, and gives its owner
/// what the superuser did not have `before`.
pub async fn hand_over(
    session: &Client,
    is_new: bool,
    before: &BTreeSet<String>,
    notes: &mut Adaptations,
) -> Result<()> {
    let query =
        "SELECT quote_ident(datname), datdba::regrole::text, datdba = current_user::text::regrole
                 FROM pg_database WHERE datname = current_database()";
    let row = session.query_typed_one(query, &[]).await?;
    let (database, owner, is_ownerless): (String, String, bool) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    if is_ownerless && !is_new {
        return Ok(());
    }
    let mut objects =
        Vec::from_iter(superusers_objects(session).await?.difference(before).cloned());
    objects.extend(is_ownerless.then(|| format!("database {database}")));
    let owner = if is_ownerless { "app" } else { &owner };
    // No policy binds a table's owner unless it is forced, and the new one may be whom it was written for.
    let guarded = "SELECT (pg_identify_object(tableoid, oid, 0)).identity FROM pg_class WHERE relrowsecurity AND NOT relforcerowsecurity";
    for row in session.query_typed(guarded, &[]).await? {
        let table: String = row.try_get(0)?;
        if objects.contains(&format!("table {table}")) {
            session.batch_execute(&format!("ALTER TABLE {table} FORCE ROW LEVEL SECURITY")).await?;
            notes.note(
                "Forced row-level security, so that the policies also bind the new owner of",
                [table],
            );
        }
    }
    // A transaction holds a lock for each.
    for batch in objects.chunks(32) {
        let statements = batch.iter().map(|object| format!("ALTER {object} OWNER TO {owner};"));
        session.batch_execute(&statements.collect::<String>()).await?;
    }
    if !objects.is_empty() {
        notes
            .note("Gave the database's owner what would have been the superuser's, in", [database]);
    }
    Ok(())
}
