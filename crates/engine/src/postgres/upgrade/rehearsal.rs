//! Checking an upgrade while the database runs, by upgrading a copy of its schema.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::upgrade::Rehearsal;
use holdfast_net::INTERNAL_NAME;

use super::Upgrade;
use crate::postgres::instance::Instance;
use crate::postgres::{SUPERUSER, config, needs, sql};
use crate::process::Helper;
use crate::{Home, Server, Settings};

/// The pod has neither the memory nor the huge pages of an instance.
const MODEST: [(&str, &str); 2] = [("shared_buffers", "32MB"), ("huge_pages", "off")];

/// `home` has an empty volume, and the database's certificates.
pub async fn rehearse(home: Home, mut task: Rehearsal) -> Result<()> {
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

    let upgrade = Upgrade(&new);
    copy_schema(&primary, &upgrade.old_server(task.from, task.old_parameters.clone()).await?)
        .await?;
    upgrade.convert(task.old_parameters, 2).await?;
    upgrade.finish().await?;
    new.start_closed(&["--fsync=off"]).await.context("the new server does not start")?;
    let admitted = new.sessions.are_admitted().await;
    new.kill().await;
    admitted.context("the new server lets nobody in")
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
