//! The commands for people.

mod agents;
mod backup;
mod backups;
mod connect;
mod convert;
mod install;
pub mod load;
mod measures;
mod output;
mod recover;
mod repo;
mod report;
mod restart;
mod restore;
mod selection;
mod session;
mod status;
mod switchover;
mod timeline;
mod wait;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory, Subcommand};

use output::Format;
use session::Session;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The namespace [default: the context's; for install, holdfast-system; for repo and convert, any]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// How to print the result
    #[arg(short, long, global = true, value_enum, default_value_t)]
    output: Format,
}

#[derive(Subcommand)]
pub enum Command {
    /// Install or upgrade the operator
    Install(install::Install),
    /// Show a database, or list all of the namespace
    Status(status::Status),
    /// Open the database's own client on the primary
    Connect(connect::Connect),
    /// Load a dump of pg_dump, pg_dumpall or mysqldump, and say what had to be adapted
    Load(load::Load),
    /// Make another instance the primary, or etcd's leader
    Switchover(switchover::Switchover),
    /// Replace a database's pods one at a time, the primary's last
    Restart(restart::Restart),
    /// Make a new cluster from what is left of an etcd that has lost its quorum
    Recover(recover::Recover),
    /// Back a database up
    Backup(backup::TakeBackup),
    /// List backups, and draw the times that can be restored
    Backups(backups::ListBackups),
    /// Restore a database as of any moment, under a new name or in place
    Restore(restore::Restore),
    /// Read a repository without a cluster. An encrypted one needs its key, so keep that outside the cluster
    #[command(subcommand)]
    Repo(repo::Repo),
    /// Print Holdfast's manifests for those of an older operator, and list what changes. It contacts no cluster
    Convert(convert::Convert),
    /// Gather a namespace's resources, Events and logs into an archive that holds no secret
    Report(report::Report),
    /// Print the script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

pub async fn run(global: Global, command: Command) -> Result<()> {
    let session = Session::open(&global);
    match command {
        Command::Install(install) => install.run(&global).await,
        Command::Status(status) => status.run(&session.await?).await,
        Command::Connect(connect) => connect.run(&session.await?, &global).await,
        Command::Load(load) => load.run(&session.await?, &global).await,
        Command::Switchover(switchover) => switchover.run(&session.await?).await,
        Command::Restart(restart) => restart.run(&session.await?).await,
        Command::Report(report) => report.run(&session.await?).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut crate::Arguments::command(),
                "holdfast",
                &mut script,
            );
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Convert(convert) => convert.run(&global),
        Command::Recover(recover) => recover.run(&session.await?).await,
        Command::Backup(backup) => backup.run(&session.await?).await,
        Command::Backups(backups) => backups.run(&session.await?).await,
        Command::Repo(repo) => repo.run(&global).await,
        Command::Restore(restore) => restore.run(&session.await?).await,
    }
}

/// An error and its causes in one line, with the API server's refusals in its own words.
pub fn explain(error: &anyhow::Error) -> String {
    let mut text = Vec::<String>::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            text.push(status.message.clone());
            break;
        }
        let cause = cause.to_string();
        if !text.last().is_some_and(|last| last.contains(&cause)) {
            text.push(cause);
        }
    }
    text.join(": ")
}
