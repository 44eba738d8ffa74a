//! The options that choose stored data, and a moment in it.

use holdfast_api::backup::restore::{Choice, End};
use holdfast_api::scalar::{LogPosition, Moment, Scalar};

#[derive(clap::Args)]
#[command(next_help_heading = "What to restore")]
pub struct Selection {
    /// The database in the repository: NAME or NAMESPACE/NAME
    #[arg(long)]
    pub source: Option<String>,
    /// One of its histories [default: the latest, if that is clear]
    #[arg(long)]
    lineage: Option<String>,
    /// The stored backup to start from [default: the newest that reaches the target]
    #[arg(long, value_name = "ID")]
    backup_id: Option<String>,
    /// Restore the commits up to this time, such as 2026-03-01T09:30:00Z
    #[arg(long, group = "stop")]
    time: Option<String>,
    /// Restore the log up to this position, such as 0/3000060, a GTID of MySQL's or a revision of etcd's
    #[arg(long, visible_aliases = ["gtid", "revision"], group = "stop")]
    position: Option<String>,
    /// Where else to stop [default: end-of-log; for a Backup, end-of-backup]
    #[arg(long, group = "stop")]
    to: Option<To>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum To {
    EndOfLog,
    EndOfBackup,
}

impl Selection {
    /// Fails if the time cannot be read.
    pub fn choice(&self) -> Result<Choice, String> {
        let time = self.time.clone().map(|time| Moment(time).timestamp()).transpose()?;
        Ok(Choice {
            source: self.source.clone(),
            lineage: self.lineage.clone(),
            backup_id: self.backup_id.clone(),
            time: time.map(|time| Moment(time.to_string())),
            position: self.position.clone().map(|text| LogPosition(Scalar::Text(text))),
            to: self.to.map(|to| match to {
                To::EndOfLog => End::EndOfLog,
                To::EndOfBackup => End::EndOfBackup,
            }),
            ..Choice::default()
        })
    }
}
