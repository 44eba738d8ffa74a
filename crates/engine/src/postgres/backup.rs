//! An online physical backup of a PostgreSQL primary, with the log that makes it consistent.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures::FutureExt;
use holdfast_api::database::Kind;
use holdfast_api::protocol::record::Position;
use holdfast_repo::{BackupWriter, Description};
use walkdir::WalkDir;

use super::checksums::Checker;
use super::config::Duty;
use super::instance::Instance;
use super::relations::Relations;
use super::{incremental, needs, primary, sql, tablespaces};
use crate::{files, pages};

/// The server rebuilds what is in these, or it belongs to this instance alone.
const EMPTIED: [&str; 8] = [
    "pg_wal",
    "pg_replslot",
    "pg_dynshmem",
    "pg_notify",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
];
const AUTO_CONF: &str = "postgresql.auto.conf";
const SKIPPED_PREFIXES: [&str; 8] = [
    AUTO_CONF,
    "pgsql_tmp",
    "pg_internal.init",
    "postmaster.",
    "backup_label",
    "backup_manifest",
    "tablespace_map",
    "standby.signal",
];

pub async fn take(instance: &Instance, writer: &mut BackupWriter) -> Result<Description> {
    // A standby of this backup would check them, and nothing else does.
    let connection = instance.local_connection();
    let needs = needs::of(&connection).map(|needs| Ok(needs.ok()));
    let (description, needs) = tokio::try_join!(copy(instance, writer), needs)?;
    Ok(Description { needs, ..description })
}

async fn copy(instance: &Instance, writer: &mut BackupWriter) -> Result<Description> {
    let Duty::Primary { epoch, .. } = instance.duty() else {
        bail!("this instance is no longer the primary")
    };
    // The backup and its slot end with this session, so nothing is left behind if the agent dies.
    let session = instance.connect_for_long().await?;
    session.batch_execute("SELECT pg_create_physical_replication_slot('holdfast_backup_' || pg_backend_pid(), true, true)").await?;
    let log_start = sql::offset(&session, "pg_backup_start('holdfast', true)").await?;

    let data = instance.data.clone();
    let (entries, locations) = files::blocking(move || {
        let locations = tablespaces::list(&data)?;
        Ok((list(&data, &locations)?, locations))
    })
    .await?;
    let data_bytes = entries.iter().filter_map(|(_, size)| *size).sum();
    writer.meter.expect(data_bytes);
    let relations = Relations::pages_per_file(&session).await?;
    let relations =
        relations.map(|pages| Relations::new(pages, entries.iter().map(|(path, _)| &**path)));
    let has_checksums =
        sql::value(&session, "SELECT current_setting('data_checksums') = 'on'").await?;
    let start = Position { epoch, offset: log_start };
    let changes = incremental::changes(instance, writer, start, has_checksums, data_bytes).await;
    let checker = Checker::default();
    for (path, size) in entries {
        ensure!(!session.is_closed(), "the server stopped during the backup");
        if size.is_none() {
            writer.add_folder(&path).await?;
        } else if let Some(file) = open(&instance.data.join(&path)).await? {
            let segment = relations.as_ref().and_then(|relations| relations.segment(&path));
            let first = segment.map_or(0, |segment| segment.first_page);
            let inspector =
                (has_checksums && segment.is_some()).then(|| checker.inspector(&path, first));
            let changed = changes.as_ref().zip(segment).map(|(all, file)| all.of(file.relation));
            let may_have_changed = |page| changed.as_ref().is_none_or(|has| has(first + page));
            writer.add_pages(&path, file, inspector, may_have_changed).await?;
        }
    }
    // With that setting, a server starts on the files as they are unpacked.
    let settings = if locations.is_empty() { "" } else { tablespaces::IN_PLACE };
    writer.add_bytes(AUTO_CONF, settings.into()).await?;
    if !locations.is_empty() {
        writer.add_bytes(tablespaces::NOTE, serde_json::to_vec(&locations)?).await?;
    }
    writer.flush().await?;
    // No page can name a later position before it is read again, though the server goes on.
    let horizon = sql::offset(&session, "pg_current_wal_insert_lsn()").await;
    let log = log_start..horizon.context("the server stopped during the backup")? + (1 << 30);
    let data = instance.data.clone();
    let damaged = move || relations.map_or(Ok(Vec::new()), |all| checker.damaged(&data, &all, log));
    let damage = pages::describe(&files::blocking(damaged).await?);

    let stop = session
        .query_typed_one("SELECT (lsn - '0/0')::int8, labelfile FROM pg_backup_stop(false)", &[])
        .await;
    let stop = stop.context("the server stopped during the backup")?;
    let log_end = stop.try_get::<_, i64>(0)?.try_into()?;
    writer.add_bytes("backup_label", stop.try_get::<_, String>(1)?.into()).await?;

    let wal = instance.wal().await?;
    let histories = files::blocking({
        let wal = wal.clone();
        move || wal.timelines()
    });
    let histories = histories.await?.into_iter().map(|timeline| format!("{timeline:08X}.history"));
    const LOG_GONE: &str = "the server wrote more log during the backup than it may keep: \
                            raise max_slot_wal_keep_size, or the volume's size";
    for name in histories.chain(wal.segments(epoch, log_start, log_end)) {
        let file = open(&wal.folder.join(&name)).await?.context(LOG_GONE)?;
        writer.add_file(&format!("pg_wal/{name}"), file).await?;
    }
    writer.flush().await?;

    // A deposed primary may have log that the database discarded, and must not complete a backup.
    let end_of_last_segment = sql::offset(&session, "pg_current_wal_flush_lsn()").await?;
    primary::acknowledged(instance, end_of_last_segment).await?;
    // Had the slot been given up, a segment could have been recycled while it was read.
    let held = "SELECT EXISTS (SELECT FROM pg_replication_slots
                WHERE slot_name = 'holdfast_backup_' || pg_backend_pid() AND restart_lsn IS NOT NULL AND wal_status <> 'lost')";
    ensure!(
        sql::value::<bool>(&session, held).await.context("the server stopped during the backup")?,
        LOG_GONE
    );

    let (kind, version) = (Kind::Postgres.to_string(), instance.home.version.clone());
    Ok(Description {
        kind,
        version,
        epoch,
        log_start,
        log_end,
        damage,
        checksums: Some(has_checksums),
        ..Description::default()
    })
}

/// What to copy: folders, and files with their sizes. The log restores whatever appears later.
fn list(data: &Path, locations: &tablespaces::Locations) -> Result<Vec<(String, Option<u64>)>> {
    let mut entries = Vec::new();
    add_entries(data, data, &mut entries)?;
    for oid in locations.keys() {
        let link = format!("{}/{oid}", tablespaces::LINKS);
        let folders = tablespaces::contents(&data.join(&link))?;
        entries.push((link, None));
        for folder in folders {
            entries.push((folder.strip_prefix(data)?.to_string_lossy().into_owned(), None));
            add_entries(data, &folder, &mut entries)?;
        }
    }
    entries.push(("pg_wal/archive_status".into(), None));
    Ok(entries)
}

fn add_entries(data: &Path, folder: &Path, entries: &mut Vec<(String, Option<u64>)>) -> Result<()> {
    let mut walk = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next() {
        let entry = match entry {
            Err(error)
                if error.io_error().is_some_and(|error| error.kind() == ErrorKind::NotFound) =>
            {
                continue;
            }
            other => other?,
        };
        let path = entry.path().strip_prefix(data)?;
        let path = path
            .to_str()
            .with_context(|| format!("the name of {} is not UTF-8: rename it", path.display()))?;
        ensure!(
            !entry.path_is_symlink(),
            "{path} is a link, and only those of tablespaces are followed: put its content in its place"
        );
        let kind = entry.file_type();
        // A tablespace inside the data folder is listed once, by its link.
        let skipped = tablespaces::version_of(entry.path()).is_some()
            || SKIPPED_PREFIXES
                .iter()
                .any(|prefix| entry.file_name().to_string_lossy().starts_with(prefix));
        if !skipped && (kind.is_dir() || kind.is_file()) {
            let size = || entry.metadata().map_or(0, |found| found.len());
            entries.push((path.to_owned(), kind.is_file().then(size)));
        }
        if kind.is_dir() && (skipped || EMPTIED.contains(&path) || path == tablespaces::LINKS) {
            walk.skip_current_dir();
        }
    }
    Ok(())
}

/// `None` if the server has removed the file since it was listed.
async fn open(path: &Path) -> Result<Option<File>> {
    match tokio::fs::File::open(path).await {
        Ok(file) => Ok(Some(file.into_std().await)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
    }
}
