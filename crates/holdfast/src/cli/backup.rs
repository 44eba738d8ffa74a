//! `holdfast backup`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use holdfast_api::backup::{BackupSpec, Manner, Method, Phase, Target};
use holdfast_api::condition::{self, COMPLETED, VERIFIED};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::{Backup, Repository};
use kube::ResourceExt;
use kube::api::{ListParams, PostParams};

use super::session::{self, Session};
use super::status::one_line;
use super::wait::{self, Check};

#[derive(clap::Args)]
pub struct TakeBackup {
    /// The database
    #[arg(value_name = "NAME")]
    database: String,
    /// The Repository to store it in [default: the database's, or the namespace's only one]
    #[arg(long)]
    repository: Option<String>,
    /// The name of the Backup [default: the database's and the time]
    #[arg(long, value_name = "BACKUP")]
    name: Option<String>,
    /// Store only the blocks that differ from the last backup, if it can build on that
    #[arg(long)]
    incremental: bool,
    /// Store the data as SQL, which a later major version can restore too
    #[arg(long, conflicts_with_all = ["incremental", "snapshot"])]
    logical: bool,
    /// Take a VolumeSnapshot, of this VolumeSnapshotClass [default: the driver's default, or its only one]
    #[arg(long, value_name = "CLASS", require_equals = true, conflicts_with_all = ["incremental", "repository"])]
    snapshot: Option<Option<String>>,
    /// Prove it by a restore drill, and fail if that does
    #[arg(long)]
    verify: bool,
    /// Return once the Backup is created
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for it
    #[arg(long, default_value = "24h", value_parser = wait::parse_timeout)]
    timeout: Duration,
}

impl TakeBackup {
    pub async fn run(self, session: &Session) -> Result<()> {
        let database = session.database(&self.database).await?;
        let wanted = self.repository.as_deref().or(database.archive());
        let method = match self.snapshot {
            Some(_) => Method::Snapshot,
            None if self.incremental => Method::Incremental,
            None if self.logical => Method::Logical,
            None => Method::Full,
        };
        let repository = match method {
            Method::Snapshot => None,
            _ => Some(choose_repository(session, wanted).await?),
        };
        let spec = BackupSpec {
            target: Target::new(database.kind, &self.database),
            repository,
            manner: Manner {
                method,
                max_incrementals: None,
                snapshot_class_name: self.snapshot.flatten(),
            },
            verify: self.verify,
            deletion_policy: DeletionPolicy::Retain,
        };
        let mut backup = Backup::new("", spec);
        backup.metadata = session::named_or_dated(self.name, &self.database);

        let backups = session.api::<Backup>();
        let backup = backups.create(&PostParams::default(), &backup).await?;
        let name = backup.name_any();
        if self.no_wait {
            return session.format.print(&backup, &format!("Backup {name} created."));
        }
        let backup = wait::until(self.timeout, async || {
            let backup = backups.get(&name).await?;
            match backup.status.as_ref().map(|status| status.phase) {
                Some(Phase::Completed) if backup.awaits_drill() => {
                    Ok(Check::Waiting(drill_message(&backup)))
                }
                Some(Phase::Completed) => Ok(Check::Done(backup)),
                Some(Phase::Failed) => bail!("the Backup {name} failed: {}", message(&backup)),
                _ => Ok(Check::unfinished(
                    &message(&backup),
                    backup.status.and_then(|status| status.progress),
                )),
            }
        });
        let backup = backup.await?;
        let mut text = format!("Backup {name} completed: {}.", message(&backup));
        if backup.spec.verify {
            let passed = backup
                .status
                .as_ref()
                .is_some_and(|status| condition::is_true(&status.conditions, VERIFIED));
            ensure!(
                passed,
                "the Backup {name} was stored, but failed its drill: {}",
                drill_message(&backup)
            );
            text += &format!("\nIts drill passed: {}.", drill_message(&backup));
        }
        session.format.print(&backup, &text)
    }
}

pub async fn choose_repository(session: &Session, wanted: Option<&str>) -> Result<String> {
    let repositories = session::list(&session.api::<Repository>(), &ListParams::default()).await?;
    let names: Vec<_> = repositories.iter().map(ResourceExt::name_any).collect();
    ensure!(
        !names.is_empty(),
        "the namespace {} has no Repository: create one first",
        session.namespace
    );
    match (wanted, &names[..]) {
        (Some(name), _) if names.iter().any(|known| known == name) => Ok(name.into()),
        (None, [only]) => Ok(only.clone()),
        _ => bail!("name one of these with --repository: {}", names.join(", ")),
    }
}

pub fn message(backup: &Backup) -> String {
    message_of(backup, COMPLETED)
}

pub fn drill_message(backup: &Backup) -> String {
    message_of(backup, VERIFIED)
}

fn message_of(backup: &Backup, name: &str) -> String {
    let found = backup.status.as_ref().and_then(|status| condition::find(&status.conditions, name));
    found.map_or("waiting for the operator".into(), |condition| one_line(&condition.message))
}
