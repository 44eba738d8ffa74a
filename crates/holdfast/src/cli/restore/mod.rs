//! `holdfast restore`.

mod copy;
pub mod in_place;

use std::time::Duration;

use anyhow::{Result, anyhow};
use holdfast_api::backup::archive;
use holdfast_api::backup::restore::Choice;

use super::selection::Selection;
use super::session::{self, Database, Session};
use super::wait;

#[derive(clap::Args)]
pub struct Restore {
    /// The database to create, or with --in-place the one to restore
    #[arg(value_name = "NAME")]
    database: String,
    /// Restore to new volumes, check them, and switch the database to them. The old ones are kept
    #[arg(long)]
    in_place: bool,
    /// Switch back to the volumes from before an in-place restore [default: the last]
    #[arg(long, value_name = "RESTORE", conflicts_with_all = ["backup", "repository", "Selection"])]
    undo: Option<Option<String>>,
    /// The Backup to restore
    #[arg(long, conflicts_with_all = ["repository", "source", "lineage", "backup_id"])]
    backup: Option<String>,
    /// The Repository to restore from [default: the source's, or the namespace's only one]
    #[arg(long)]
    repository: Option<String>,
    /// Print the manifest, and create nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the manifest is applied
    #[arg(long)]
    no_wait: bool,
    /// How long to wait
    #[arg(long, default_value = "24h", value_parser = wait::parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    shape: copy::Shape,
}

impl Restore {
    pub async fn run(self, session: &Session) -> Result<()> {
        session::check_name(&self.database)?;
        if self.in_place || self.undo.is_some() {
            self.in_place(session).await
        } else {
            self.copy(session).await
        }
    }

    /// `source` is the database whose data is wanted, if it is running here.
    fn choice(&self, source: Option<&Database>) -> Result<Choice> {
        let choice = self.selection.choice().map_err(|why| {
            match source.and_then(|source| source.status.recovery.as_ref()) {
                Some(known) => anyhow!("{why}. It {}", archive::can_restore(&known.windows)),
                None => anyhow!("{why}. `holdfast repo list` shows the times that can be restored"),
            }
        })?;
        Ok(Choice { backup: self.backup.clone(), repository: self.repository.clone(), ..choice })
    }
}
