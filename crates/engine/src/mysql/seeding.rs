//! Making a data folder: an empty one, or a clone of the primary's.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use holdfast_api::protocol::record::Epoch;
use tokio::process::Command;

use super::gate::Gate;
use super::instance::{self, Daemon, Instance, complaint};
use super::note::{Note, Part};
use super::options::{self, Options, Purpose};
use super::{ADMIN_PORT, accounts, hazards, own, primary, sql, zones};
use crate::{LogLost, Upstream, files, process};

pub const FIRST_EPOCH: Epoch = 1;
/// A server whose tables of time zones are still empty would refuse the spec's.
const NO_ZONE: &str = "--default-time-zone=SYSTEM";

/// Creates the server's own tables and Holdfast's, with nothing in the binary log.
async fn create(
    instance: &Instance,
    daemon: &Daemon,
    tunable: &Options,
    more: Vec<String>,
) -> Result<()> {
    let first = ["DROP USER root@localhost".into(), own::create_epochs()];
    let statements = [
        own::agent_account(),
        first.into(),
        own::replica_role(),
        accounts::first_statements().into(),
        more,
    ];
    let statements = statements.into_iter().flatten();
    let file = instance.home.run.join("first.sql");
    files::replace(&file, statements.map(|statement| statement + ";\n").collect::<String>())?;
    let mut command = daemon.command(tunable);
    command.arg(NO_ZONE);
    command.args([
        "--initialize-insecure",
        "--innodb-flush-method=nosync",
        "--log-error-verbosity=1",
    ]);
    command.args(options::HASTY).arg(format!("--init-file={}", file.display()));
    process::run(&mut command, "")
        .await
        .map(drop)
        .map_err(|error| anyhow!(complaint(&error.to_string())))
}

pub async fn initialize(instance: &Instance) -> Result<Epoch> {
    let zones = files::blocking(|| Ok(zones::statements())).await?;
    create(instance, instance, &instance.tunable(), zones)
        .await
        .context("cannot create the database")?;
    files::sync_volume(&instance.data).await?;
    Note { part: Part::Primary, ..Note::new(instance::series().await?, FIRST_EPOCH) }
        .write(&instance.data)
        .await?;
    Ok(FIRST_EPOCH)
}

/// Only a running server can receive a clone, so an empty one is made for that.
pub async fn clone_primary(instance: &Instance, upstream: Upstream) -> Result<()> {
    instance.remove_leftovers().await?;
    let (helper, mut tunable) = (&instance.helper, instance.tunable());
    for (name, small) in [("innodb_buffer_pool_size", "32M"), ("innodb_redo_log_capacity", "8M")] {
        tunable.insert(name.into(), small.into());
    }
    let work = async {
        check_donor(upstream).await?;
        create(instance, helper, &tunable, Vec::new()).await?;
        let mut command = helper.command(&tunable);
        command.args(options::fixed(&instance.home, Purpose::Alone, 1));
        command.args([options::PLUGINS, "--performance-schema=ON", NO_ZONE]);
        command
            .args(options::certificates().map(|(name, file)| format!("--clone-ssl-{name}={file}")));
        helper.launch(&mut command).await?;

        // The list of donors takes no IPv6 address.
        let donor = SocketAddr::new(upstream.address, ADMIN_PORT);
        let gate = donor.is_ipv6().then(|| Gate::open(donor, None)).transpose()?;
        let donor = gate.as_ref().map_or(donor, |gate| gate.address);
        let (host, port, user) =
            (donor.ip(), donor.port(), sql::literal(&primary::learner(upstream.epoch)));
        helper.sql.run(&format!("SET GLOBAL clone_valid_donor_list = '{donor}', clone_donor_timeout_after_network_failure = 0")).await?;
        let folder = sql::literal(&instance.data.to_string_lossy());
        let statement = format!(
            "CLONE INSTANCE FROM {user}@'{host}':{port} IDENTIFIED BY '{}' DATA DIRECTORY = {folder} REQUIRE SSL",
            primary::OPEN_PASSWORD
        );
        in_turn(&instance.data, || helper.sql.run(&statement)).await
    };
    let cloned = work.await;
    instance.remove_leftovers().await?;
    cloned.context("cannot clone the primary")?;
    files::sync_volume(&instance.data).await?;
    let note = Note { unchecked: true, ..Note::new(instance::series().await?, upstream.epoch) };
    note.write(&instance.data).await
}

fn hollow(tables: &str) -> String {
    format!(
        "a clone leaves these tables empty, since it copies only InnoDB: {tables}. {} on the primary",
        hazards::CONVERT
    )
}

/// Saves copying all the data, only for [`check_clone`] to refuse it.
async fn check_donor(upstream: Upstream) -> Result<()> {
    let mut client = Command::new("mysql");
    client.args(["--no-defaults", "--batch", "--skip-column-names", "--connect-timeout=5"]);
    client.args([
        "--default-character-set=utf8mb4".into(),
        format!("--host={}", upstream.address),
        format!("--port={ADMIN_PORT}"),
        format!("--user={}", primary::learner(upstream.epoch)),
        format!("--password={}", primary::OPEN_PASSWORD),
    ]);
    client.args(options::certificates().map(|(name, file)| format!("--ssl-{name}={file}")));
    // The clone itself says better why it cannot reach the primary.
    let tables = process::run(&mut client, &hazards::left_empty()).await.unwrap_or_default();
    ensure!(tables.is_empty(), hollow(&Vec::from_iter(tables.lines()).join(", ")));
    Ok(())
}

/// On a clone that has applied nothing yet. One that lacks rows must neither serve nor vote.
pub async fn check_clone(instance: &Instance) -> Result<()> {
    if instance.note().await?.unchecked {
        if let Some(tables) = instance.sql.list(&hazards::left_empty()).await? {
            bail!(LogLost(hollow(&tables)));
        }
        instance.change_note(|note| note.unchecked = false).await?;
    }
    Ok(())
}

/// Clones into `folder` once the donor has finished its last clone, since it does one at a time.
pub async fn in_turn<F: Future<Output = Result<()>>>(
    folder: &std::path::Path,
    clone: impl Fn() -> F,
) -> Result<()> {
    loop {
        let folder = folder.to_owned();
        files::blocking(move || files::remove(&folder)).await?;
        match clone().await {
            Err(error) if error.to_string().contains("Too many concurrent clone") => {
                tokio::time::sleep(Duration::from_millis(500)).await
            }
            outcome => return outcome,
        }
    }
}
