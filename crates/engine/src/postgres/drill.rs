//! Testing a restored copy that is thrown away afterwards.

use std::collections::BTreeMap;

use anyhow::Result;

use super::control::Control;
use super::instance::Instance;
use super::sql;
use crate::{Server, process};

/// Replay needs as much room for locks and prepared transactions as the source had.
pub async fn prepare(instance: &Instance, mut parameters: BTreeMap<String, String>) -> Result<()> {
    parameters.retain(|name, _| name.eq_ignore_ascii_case("shared_preload_libraries"));
    // A logical backup has no files.
    let floors = match instance.data.exists() {
        true => Control::read(instance).await?.capacities,
        false => BTreeMap::new(),
    };
    instance
        .change(|config| (config.floors, config.settings.parameters) = (floors, parameters))
        .await
        .map(drop)
}

/// Returns what could not be tested.
pub async fn check_content(instance: &Instance) -> Result<Option<String>> {
    let has_checksums = Control::read(instance).await?.has_checksums;
    // A scheduled job or a trigger of the copy could reach a live database.
    instance.start_closed(&["--max_worker_processes=0", "--autovacuum=off", "--fsync=off"]).await?;
    let mut check = instance.client("pg_amcheck");
    check.args(["--all", "--install-missing", "--heapallindexed", "--on-error-stop"]);
    let triggers = if instance.major >= 17 {
        "event_triggers=off"
    } else {
        "session_replication_role=replica"
    };
    let options = format!("{} -c {triggers}", sql::options(instance.major));
    check.env("PGOPTIONS", options);
    let checked = process::run(&mut check, "").await;
    instance.kill().await;
    checked.map(|_| (!has_checksums).then(|| "its pages have no checksums to test".into()))
}
