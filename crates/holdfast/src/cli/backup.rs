//! `holdfast backup` and `holdfast backups`.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use holdfast_api::backup::{BackupSpec, Method, Phase, Target};
use holdfast_api::condition::{self, COMPLETED};
use holdfast_api::{Backup, Repository, quantity};
use kube::ResourceExt;
use kube::api::{ListParams, PostParams};

use super::session::{self, Progress, Session};
use super::status::{one_line, or_dash};

#[derive(clap::Args)]
pub struct TakeBackup {
    /// The database
    database: String,
    /// The Repository to store it in [default: the namespace's only one]
    #[arg(long)]
    repository: Option<String>,
    /// The name of the Backup [default: the database's and the time]
    #[arg(long)]
    name: Option<String>,
    /// Return once the Backup is created
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for it
    #[arg(long, default_value = "24h", value_parser = session::parse_timeout)]
    timeout: Duration,
}

impl TakeBackup {
    pub async fn run(self, session: &Session) -> Result<()> {
        let target = Target {
            kind: session.database(&self.database).await?.kind,
            name: self.database.clone(),
        };
        let spec = BackupSpec {
            target,
            repository: self.choose_repository(session).await?,
            method: Method::Full,
        };
        let mut backup = Backup::new("", spec);
        let stem =
            format!("{}-{}-", self.database, jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
        (backup.metadata.generate_name, backup.metadata.name) =
            (self.name.is_none().then_some(stem), self.name);

        let backups = session.api::<Backup>();
        let backup = backups.create(&PostParams::default(), &backup).await?;
        let name = backup.name_any();
        if self.no_wait {
            return session.format.print(&backup, &format!("Backup {name} created."));
        }
        let backup = session::wait(self.timeout, async || {
            let backup = backups.get(&name).await?;
            match backup.status.as_ref().map(|status| status.phase) {
                Some(Phase::Completed) => Ok(Progress::Done(backup)),
                Some(Phase::Failed) => bail!("the Backup {name} failed: {}", message(&backup)),
                _ => Ok(Progress::Waiting(message(&backup))),
            }
        });
        let backup = backup.await?;
        session.format.print(&backup, &format!("Backup {name} completed: {}.", message(&backup)))
    }

    async fn choose_repository(&self, session: &Session) -> Result<String> {
        let repositories =
            session::list(&session.api::<Repository>(), &ListParams::default()).await?;
        let names: Vec<_> = repositories.iter().map(ResourceExt::name_any).collect();
        ensure!(
            !names.is_empty(),
            "the namespace {} has no Repository: create one first",
            session.namespace
        );
        match (&self.repository, &names[..]) {
            (Some(name), _) if names.contains(name) => Ok(name.clone()),
            (None, [only]) => Ok(only.clone()),
            _ => bail!("name one of these with --repository: {}", names.join(", ")),
        }
    }
}

pub fn message(backup: &Backup) -> String {
    let completed =
        backup.status.as_ref().and_then(|status| condition::find(&status.conditions, COMPLETED));
    completed.map_or("waiting for the operator".into(), |condition| one_line(&condition.message))
}

#[derive(clap::Args)]
pub struct ListBackups {
    /// Only this database's
    database: Option<String>,
}

impl ListBackups {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut selection = ListParams::default();
        if let Some(database) = &self.database {
            session::check_name(database)?;
            selection = selection.fields(&format!("spec.target.name={database}"));
        }
        let mut backups = session::list(&session.api::<Backup>(), &selection).await?;
        backups.sort_by_key(ResourceExt::creation_timestamp);

        let mut text = "NAME\tDATABASE\tREPOSITORY\tPHASE\tFINISHED\tSIZE\tMESSAGE\n".to_owned();
        for backup in &backups {
            let status = backup.status.clone().unwrap_or_default();
            let finished = or_dash(&status.finished_at.map(|time| time.0));
            let size = or_dash(&status.stored.map(|stored| quantity::display(stored.stored_bytes)));
            let note = if status.phase == Phase::Completed { "-".into() } else { message(backup) };
            let (name, spec) = (backup.name_any(), &backup.spec);
            writeln!(
                text,
                "{name}\t{}\t{}\t{:?}\t{finished}\t{size}\t{note}",
                spec.target.name, spec.repository, status.phase
            )?;
        }
        if backups.is_empty() {
            text = format!("No backups found in the namespace {}.", session.namespace);
        }
        session.format.print(&backups, &text)
    }
}
