//! Finding what the users have set or made that the failover's guarantee does not cover.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use holdfast_api::protocol::hazard::{Hazard, HazardKind};
use tokio::time::timeout;

use super::config::Duty;
use super::instance::Instance;
use super::preload::Preload;
use super::{SUPERUSER, sql, tablespaces};
use crate::files;

const NAMES_TOLD: usize = 3;
/// Each call looks at so many databases, in turn.
const DATABASES_AT_ONCE: usize = 16;
/// A table may have been renamed since, which no file shows.
const NAMES_KEPT_FOR: Duration = Duration::from_secs(60);
/// `DROP DATABASE` and `CREATE DATABASE` wait five seconds for other sessions to go.
const VISIT_PATIENCE: Duration = Duration::from_secs(2);
/// The values of `synchronous_commit` with which a commit waits until a replica has synced it.
const WAITING: &str = "('on', 'true', 'yes', '1', 'remote_apply')";

pub async fn list(instance: &Instance) -> Result<Vec<Hazard>> {
    let mut hazards =
        Vec::from_iter(instance.config.lock().preload.as_ref().and_then(Preload::hazard));
    // These catalogs are small, and all databases share them.
    let query = format!(
        "SELECT array(SELECT spcname::text FROM pg_tablespace ORDER BY 1),
                array(SELECT pg_tablespace_location(oid) FROM pg_tablespace ORDER BY spcname),
                array(SELECT coalesce(nullif(concat_ws(' in ', 'the role ' || rolname, 'the database ' || datname), ''), 'all roles')
                      FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole LEFT JOIN pg_database d ON d.oid = setdatabase,
                           unnest(setconfig) setting
                      WHERE lower(split_part(setting, '=', 1)) = 'synchronous_commit'
                            AND lower(split_part(setting, '=', 2)) NOT IN {WAITING} ORDER BY 1),
                array(SELECT subname::text FROM pg_subscription WHERE subenabled AND lower(subsynccommit) NOT IN {WAITING} ORDER BY 1),
                array(SELECT name FROM unnest('{{ignore_checksum_failure,ignore_invalid_pages,zero_damaged_pages}}'::text[]) name
                      WHERE current_setting(name)::bool),
                array(SELECT oid FROM pg_database WHERE datallowconn ORDER BY 1),
                array(SELECT datname::text FROM pg_database WHERE datallowconn ORDER BY oid)"
    );
    let row = instance.session().await?.query_typed_one(&query, &[]).await?;
    let names = |at: usize| row.try_get::<_, Vec<String>>(at);

    let (volume, located) = (instance.home.volume.clone(), names(0)?.into_iter().zip(names(1)?));
    let outside = files::blocking(move || {
        let is_outside =
            |at: &str| at.starts_with('/') && !tablespaces::is_on(&volume, Path::new(at));
        let outside = located.filter(|(_, location)| is_outside(location));
        Ok(Vec::from_iter(outside.map(|(name, location)| format!("{name} in {location}"))))
    });
    let mut add = |kind, names: Vec<String>, sentence: &str| {
        let message = some_of(&names).map(|names| sentence.replacen("{}", &names, 1));
        hazards.extend(message.map(|message| Hazard { kind, message }));
    };
    add(
        HazardKind::UncopiedData,
        outside.await?,
        "Tablespaces outside the volume are lost with their pod: {}. Move their content to one under /data, and drop them",
    );
    if !matches!(instance.duty(), Duty::Primary { .. }) {
        return Ok(hazards);
    }

    add(
        HazardKind::UnguardedCommits,
        names(2)?,
        "Commits do not wait for a replica's disk, because synchronous_commit is set for {}: RESET it with ALTER ROLE or ALTER DATABASE",
    );
    add(
        HazardKind::Notice,
        names(3)?,
        "A failover can lose the last changes that subscriptions have applied: {}. ALTER SUBSCRIPTION can SET (synchronous_commit = on)",
    );
    add(
        HazardKind::Notice,
        names(4)?,
        "Damaged data is passed over with a warning, because of {}: remove that from spec.parameters once the repair is done",
    );
    let databases = row.try_get::<_, Vec<u32>>(5)?.into_iter().zip(names(6)?).collect();
    add(
        HazardKind::Notice,
        instance.unlogged.lock().await.look(instance, databases).await?,
        "Unlogged tables are empty after a failover, a crash or a restore: {}. ALTER TABLE can SET LOGGED those that must last",
    );
    Ok(hazards)
}

fn some_of(names: &[String]) -> Option<String> {
    let told = names.iter().take(NAMES_TOLD).map(|name| format!("{name:.200}"));
    let more = if names.len() > NAMES_TOLD { " and more" } else { "" };
    told.reduce(|all, one| all + ", " + &one).map(|all| all + more)
}

/// The unlogged tables of each database. Only one whose files show that it has some is entered.
#[derive(Default)]
pub struct Unlogged {
    seen: BTreeMap<u32, Seen>,
    /// The OID of the last database that had its turn.
    last: u32,
}

#[derive(Clone, Default)]
struct Seen {
    /// When its folders last gained or lost a file.
    changed: Option<SystemTime>,
    has_init_fork: bool,
    names: Vec<String>,
    /// When the server gave those, if no file has come or gone since.
    asked: Option<Instant>,
}

impl Unlogged {
    async fn look(
        &mut self,
        instance: &Instance,
        databases: BTreeMap<u32, String>,
    ) -> Result<Vec<String>> {
        self.seen.retain(|oid, _| databases.contains_key(oid));
        for oid in next_turns(&databases, self.last) {
            let (data, before) = (instance.data.clone(), self.seen.get(&oid).cloned());
            let mut seen =
                files::blocking(move || inspect(&data, oid, before.unwrap_or_default())).await?;
            if seen.has_init_fork && seen.asked.is_none_or(|at| at.elapsed() > NAMES_KEPT_FOR) {
                // It may be on its way out, and has another turn if it is not.
                if let Ok(Ok(names)) =
                    timeout(VISIT_PATIENCE, visit(instance, &databases[&oid])).await
                {
                    // The file is there before its transaction commits.
                    (seen.asked, seen.names) = ((!names.is_empty()).then(Instant::now), names);
                }
            }
            self.seen.insert(oid, seen);
            self.last = oid;
        }
        Ok(self.seen.values().flat_map(|seen| seen.names.clone()).take(NAMES_TOLD + 1).collect())
    }
}

fn next_turns(databases: &BTreeMap<u32, String>, last: u32) -> Vec<u32> {
    let (earlier, later): (Vec<_>, Vec<_>) = databases.keys().partition(|oid| **oid <= last);
    later.into_iter().chain(earlier).take(DATABASES_AT_ONCE).collect()
}

/// Each unlogged relation has a file whose name ends in `_init`.
fn inspect(data: &Path, database: u32, before: Seen) -> Result<Seen> {
    let versions = tablespaces::folders(data)?.into_iter();
    let folders: Vec<PathBuf> =
        versions.chain([data.join("base")]).map(|at| at.join(database.to_string())).collect();
    let changed = folders.iter().filter_map(|folder| folder.metadata().ok()?.modified().ok()).max();
    // A clock ticks, so a second change may leave a very recent time as it is.
    let changed = changed.filter(|at| at.elapsed().map_or(true, |age| age.as_secs() > 0));
    if changed.is_some() && changed == before.changed {
        return Ok(before);
    }
    let mut entries = folders.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let has_init_fork =
        entries.any(|entry| entry.file_name().as_encoded_bytes().ends_with(b"_init"));
    let names = if has_init_fork { before.names } else { Vec::new() };
    Ok(Seen { changed, has_init_fork, names, asked: None })
}

async fn visit(instance: &Instance, database: &str) -> Result<Vec<String>> {
    let (session, _) =
        sql::connect_quietly(&instance.home.run, instance.major, SUPERUSER, database).await?;
    let query = format!(
        "SELECT array(SELECT format('%I.%s', current_database(), oid::regclass) FROM pg_class
                      WHERE relpersistence = 'u' AND relkind = 'r' ORDER BY oid LIMIT {})",
        NAMES_TOLD + 1
    );
    session
        .batch_execute(&format!("SET statement_timeout = {}", VISIT_PATIENCE.as_millis()))
        .await?;
    sql::value(&session, &query).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_names_stand_for_all() {
        let names = ["a", "b", "c", "d"].map(String::from);
        let told = [0, 3, 4].map(|count| some_of(&names[..count]));
        assert_eq!(told, [None, Some("a, b, c".into()), Some("a, b, c and more".into())]);
    }

    #[test]
    fn databases_take_turns() {
        let databases = |count| (1..=count).map(|oid| (oid, String::new())).collect();
        assert_eq!(next_turns(&databases(3), 1), [2, 3, 1]);
        assert_eq!(next_turns(&databases(100), 90), Vec::from_iter((91..=100).chain(1..=6)));
    }

    #[test]
    fn a_folder_is_read_again_only_when_it_has_changed() {
        let data = tempfile::tempdir().unwrap();
        let folder = data.path().join("base/5");
        std::fs::create_dir_all(&folder).unwrap();
        let date = |seconds| {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            std::fs::File::open(&folder).unwrap().set_modified(time).unwrap();
        };
        date(1);
        let seen = inspect(data.path(), 5, Seen::default()).unwrap();
        std::fs::write(folder.join("16384_init"), "").unwrap();
        let found = [1, 2].map(|seconds| {
            date(seconds);
            inspect(data.path(), 5, seen.clone()).unwrap().has_init_fork
        });
        assert_eq!(found, [false, true]);
    }
}
