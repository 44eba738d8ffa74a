//! Volume snapshots of MySQL. One is what a power cut would leave, and a server must recover it.

use anyhow::Result;
use holdfast_api::protocol::record::Epoch;
use holdfast_repo::Recovery;

use super::backup::{self, CARRIED, Label};
use super::instance::{self, Duty, Instance};
use super::note::Note;
use super::options::Purpose;
use super::{binlog, log_files, primary, recovery, replica};
use crate::files;

pub async fn prepare(instance: &Instance) -> Result<u64> {
    backup::check_engines(
        instance,
        "could be torn in the snapshot, since only InnoDB survives a crash",
    )
    .await?;
    let executed = instance.executed().await?;
    Label::of(instance, &executed).write(&instance.data).await?;
    Ok(executed.count())
}

/// The binary log may hold commits that still wait, and a recovery keeps those.
pub async fn log_bound(instance: &Instance) -> Result<u64> {
    if matches!(instance.duty(), Duty::Primary(_)) {
        primary::mark(instance).await?;
        return Ok(instance.executed().await?.count());
    }
    Ok(replica::standing(instance, "").await?.all.count())
}

/// Leaves the data as a backup that carries no log.
pub async fn open(instance: &Instance) -> Result<u64> {
    let (data, mut label) = (instance.data.clone(), Label::read(&instance.data)?);
    if instance.home.site.is_none() {
        instance.state.lock().settings.parameters = label.options.clone();
    }
    instance.start(Purpose::Recovering).await?;
    // A new file of the log has the server note the GTIDs of the last in its own table.
    instance.sql.run("RESET REPLICA ALL; FLUSH NO_WRITE_TO_BINLOG BINARY LOGS").await?;
    let executed = instance.executed().await?;
    recovery::stop(instance).await?;
    label.executed = executed.to_string();
    label.write(&data).await?;
    files::blocking(move || {
        let is_log = |name: &&String| {
            [log_files::STEM, "relay"].iter().any(|stem| name.starts_with(&format!("{stem}.")))
        };
        let names = files::list(&data)?;
        let logs = names.iter().filter(is_log).filter(|name| data.join(name).is_file());
        logs.into_iter().try_for_each(|name| files::remove(&data.join(name)))?;
        files::replace(&data.join(CARRIED), binlog::MAGIC)
    })
    .await?;
    Ok(executed.count())
}

pub async fn join(instance: &Instance, recovery: &Recovery, epoch: Epoch) -> Result<u64> {
    let end = recovery::replay(instance, recovery).await?;
    Note::new(instance::series().await?, epoch).write(&instance.data).await?;
    Ok(end.offset)
}
