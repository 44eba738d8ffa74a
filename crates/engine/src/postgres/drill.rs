//! Testing a restored copy that is thrown away afterwards.

use std::collections::BTreeMap;

use anyhow::Result;
use tokio::process::Command;

use super::control::Control;
use super::instance::Instance;
use super::{SUPERUSER, sql};
use crate::{Server, process};

/// Replay needs as much room for locks and prepared transactions as the source had.
pub async fn prepare(instance: &Instance, mut parameters: BTreeMap<String, String>) -> Result<()> {
    parameters.retain(|name, _| name.eq_ignore_ascii_case("shared_preload_libraries"));
    let floors = Control::read(&instance.data).await?.capacities;
    instance
        .change(|config| (config.floors, config.settings.parameters) = (floors, parameters))
        .await
        .map(drop)
}

pub async fn check_content(instance: &Instance) -> Result<()> {
    // A subscription, a scheduled job or a trigger of the copy could reach a live database.
    let alone = [
        "--listen_addresses=",
        "--max_logical_replication_workers=0",
        "--max_worker_processes=0",
        "--autovacuum=off",
        "--fsync=off",
    ];
    instance.start(&alone).await?;
    instance.ready().await?;
    let mut check = Command::new("pg_amcheck");
    check.args([
        "--all",
        "--install-missing",
        "--heapallindexed",
        "--on-error-stop",
        "--username",
        SUPERUSER,
    ]);
    let triggers = if instance.major >= 17 {
        "event_triggers=off"
    } else {
        "session_replication_role=replica"
    };
    let options = format!("{} -c {triggers}", sql::options(instance.major));
    check.env("PGHOST", &instance.home.run).env("PGOPTIONS", options);
    let checked = process::run(&mut check, "").await;
    instance.kill().await;
    checked.map(drop)
}
