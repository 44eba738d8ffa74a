//! Checking an upgrade while the database runs, by upgrading a copy of its schema.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::protocol::upgrade::UpgradeCheck;
use holdfast_net::INTERNAL_NAME;

use super::PgUpgrade;
use crate::postgres::instance::Instance;
use crate::postgres::{SUPERUSER, config, needs, sql};
use crate::process::Helper;
use crate::{Home, MajorUpgrade, Server, Settings};

/// The pod has neither the memory nor the huge pages of an instance.
const MODEST: [(&str, &str); 2] = [("shared_buffers", "32MB"), ("huge_pages", "off")];

/// `home` has an empty volume, and the database's certificates.
pub async fn check_upgrade(home: Home, mut task: UpgradeCheck) -> Result<()> {
    let new = Instance::new(home)?;
    new.check_image().await?;
    for parameters in [&mut task.parameters, &mut task.old_parameters] {
        parameters.retain(|name, _| !MODEST.iter().any(|(own, _)| name.eq_ignore_ascii_case(own)));
        parameters.extend(MODEST.map(|(name, value)| (name.into(), value.into())));
    }
    let settings = Settings {
        parameters: task.parameters,
        initdb: task.initdb,
        allow_collation_change: task.allow_collation_change,
        ..Settings::default()
    };
    new.configure(&settings).await.context("the new server refuses spec.parameters")?;

    let primary = config::certified(&task.host, INTERNAL_NAME, &new.home.run, config::KEY_FILE);
    let slots = "SELECT coalesce(to_json(string_agg(slot_name, ', ')), 'null') FROM pg_replication_slots WHERE slot_type = 'logical'";
    if let Some(slots) = needs::ask::<Option<String>>(&primary, sql::HOME, slots).await? {
        bail!(
            "the logical replication slots {slots} would not survive: drop them once their consumers have caught up"
        );
    }
    let first = "SELECT to_json(rolname) FROM pg_roles WHERE oid = 10";
    let first: String = needs::ask(&primary, sql::HOME, first).await?;
    ensure!(
        first == SUPERUSER,
        "the server was created by the role {first}, and pg_upgrade needs that to be {SUPERUSER}: \
         swap the two roles' names, or move by a logical backup"
    );
    needs::check(&new, &needs::of(&primary).await?).await?;

    check_index_functions(&primary).await?;

    let upgrade = PgUpgrade(&new);
    copy_schema(&primary, &upgrade.old_server(task.from, task.old_parameters.clone()).await?)
        .await?;
    upgrade.convert(task.old_parameters, 2).await?;
    upgrade.finish().await?;
    new.start_closed(&["--fsync=off"]).await.context("the new server does not start")?;
    let admitted = new.sessions.are_admitted().await;
    new.kill().await;
    admitted.context("the new server lets nobody in")
}

/// The upgrade defines each index and analyzes its table with no `search_path`, where a function that
/// relies on one fails. ANALYZE shows that, and runs the function with no more rights than its table's owner has.
async fn check_index_functions(primary: &str) -> Result<()> {
    let databases = "SELECT json_agg(datname) FROM pg_database WHERE datallowconn";
    let tables = "SELECT coalesce(json_agg(DISTINCT indrelid::regclass::text), '[]')
                  FROM pg_index JOIN pg_depend ON (classid, objid) = ('pg_class'::regclass, indexrelid)
                  JOIN pg_class ON pg_class.oid = indrelid
                  WHERE refclassid = 'pg_proc'::regclass AND relpersistence <> 't'";
    for database in needs::ask::<Vec<String>>(primary, sql::HOME, databases).await? {
        // Copying the schema says why a database cannot be reached.
        for table in needs::ask::<Vec<String>>(primary, &database, tables).await.unwrap_or_default()
        {
            let trial = format!(
                "BEGIN READ WRITE; SET statement_timeout = 0; SET synchronous_commit = local; ANALYZE (SKIP_LOCKED) {table}; COMMIT; SELECT 'null'"
            );
            needs::ask::<()>(primary, &database, &trial).await.with_context(|| {
                format!(
                    "{table} in the database {database} cannot be analyzed as the upgrade would. If the function of an index \
                     relies on a search_path, qualify the names in its body, or give it one with ALTER FUNCTION"
                )
            })?;
        }
    }
    Ok(())
}

/// What the old server cannot create is left out, since the real upgrade does not need it to.
async fn copy_schema(primary: &str, old: &Instance) -> Result<()> {
    old.initdb(&[]).await?;
    old.start_closed(&["--fsync=off", "--max_worker_processes=0"]).await?;
    let mut dump = old.program("pg_dumpall");
    dump.args(["--schema-only", "--no-role-passwords", "--no-tablespaces", "--dbname", primary]);
    let mut dump = Helper::start(&mut dump, Stdio::null(), Stdio::piped())?;
    let script = dump.child.stdout.take().context("the helper has no output")?.try_into()?;
    let psql = Helper::start(old.client("psql").args(["-Xwq", sql::HOME]), script, Stdio::null())?;
    tokio::try_join!(dump.finish(), psql.finish())?;
    old.stop(Duration::MAX).await;
    Ok(())
}
