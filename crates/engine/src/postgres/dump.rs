//! A logical backup: what `pg_dumpall` makes of the roles and of every database.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use holdfast_api::database::Kind;
use holdfast_api::protocol::record::Epoch;
use holdfast_repo::{BackupWriter, Description, Recovery};

use super::config::Duty;
use super::control::Control;
use super::instance::Instance;
use super::{SUPERUSER, needs, primary, sql};
use crate::dump::{self, Script};
use crate::{Server, files, process};

pub async fn take(instance: &Instance, writer: &mut BackupWriter) -> Result<Description> {
    let Duty::Primary { epoch, .. } = instance.duty() else {
        bail!("this instance is no longer the primary")
    };
    let (session, position) = (instance.connect_for_long().await?, "pg_current_wal_flush_lsn()");
    let size = "SELECT sum(pg_database_size(oid))::int8 FROM pg_database";
    let loaded_bytes = sql::value::<i64>(&session, size).await?.unsigned_abs();
    let log_start = sql::offset(&session, position).await?;
    let mut needs = needs::of(&instance.local_connection()).await?;
    // Its indexes are built anew, in whatever order the next image sorts.
    needs.collations.iter_mut().for_each(|collation| collation.version = None);
    writer.meter.expect(loaded_bytes);

    let (mut script, mut dump) = (Script::new(writer), instance.client("pg_dumpall"));
    dump.args(["--no-tablespaces", "--quote-all-identifiers", "--no-password"]);
    script.add_output(&mut dump, |line| edit_role(line, instance.major)).await?;
    script.finish().await?;

    let log_end = sql::offset(&session, position).await?;
    primary::acknowledged(instance, log_end).await?;
    Ok(Description {
        kind: Kind::Postgres.to_string(),
        version: instance.home.version.clone(),
        epoch,
        log_start,
        log_end,
        loaded_bytes: Some(loaded_bytes),
        needs: Some(needs),
        ..Description::default()
    })
}

/// A restore stops at the first error. `None` once the roles are done, and the databases begin.
fn edit_role(line: &[u8], major: u32) -> Option<Vec<u8>> {
    let text = str::from_utf8(line).unwrap_or_default().trim_end();
    Some(match text.rsplit_once(" GRANTED BY \"") {
        _ if line.starts_with(b"\\connect") => return None,
        // Every server has this role.
        _ if text == format!("CREATE ROLE \"{SUPERUSER}\";") => Vec::new(),
        // A later version asks a right of the grantor that 15 did not.
        Some((grant, _)) if major < 16 && grant.starts_with("GRANT ") => {
            format!("{grant};\n").into()
        }
        _ => line.into(),
    })
}

pub async fn load(instance: &Instance, recovery: &Recovery) -> Result<Epoch> {
    if let Some(needs) = &recovery.manifest.description.needs {
        needs::check(instance, needs).await?;
    }
    instance.initdb(&["--data-checksums".into()]).await?;
    // A scheduled job of the copy could reach a live database.
    let hasty =
        ["--max_worker_processes=0", "--fsync=off", "--full_page_writes=off", "--autovacuum=off"];
    instance.start_closed(&hasty).await?;
    let mut psql = instance.client("psql");
    psql.args(["-Xwq", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=terse", sql::HOME]);
    dump::play(&mut psql, recovery).await?;
    process::run(instance.client("vacuumdb").args(["--all", "--analyze-only"]), "").await?;
    instance.stop(Duration::MAX).await;
    ensure!(Control::read(instance).await?.shut_down, "the server did not stop cleanly");
    files::sync_volume(&instance.data).await.map(|()| 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roles_lose_only_what_a_restore_would_stop_at() {
        let edit = |line: &str, major| {
            edit_role(line.as_bytes(), major).map(|new| String::from_utf8(new).unwrap())
        };
        let grant = "GRANT \"a\" TO \"b\" GRANTED BY \"c\";\n";
        assert_eq!(
            [edit(grant, 15).unwrap(), edit(grant, 16).unwrap()],
            ["GRANT \"a\" TO \"b\";\n", grant]
        );
        assert_eq!(edit("CREATE ROLE \"postgres\";\n", 17).unwrap(), "");
        assert_eq!(edit("\\connect template1\n", 17), None);
    }
}
