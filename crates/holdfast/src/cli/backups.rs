//! `holdfast backups`.

use std::fmt::Write;

use anyhow::Result;
use holdfast_api::backup::Phase;
use holdfast_api::condition::{self, RECOVERABLE};
use holdfast_api::{Backup, quantity};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;

use super::session::{self, Database, Session};
use super::status::{one_line, or_dash};
use super::{backup, timeline};

#[derive(clap::Args)]
pub struct ListBackups {
    /// Only this database's
    #[arg(value_name = "NAME")]
    database: Option<String>,
}

impl ListBackups {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (mut selection, mut databases) = (ListParams::default(), session.databases().await?);
        if let Some(name) = &self.database {
            session::check_name(name)?;
            selection = selection.fields(&format!("spec.target.name={name}"));
            databases.retain(|database| database.object.name_any() == *name);
        }
        let mut backups = session::list(&session.api::<Backup>(), &selection).await?;
        backups.sort_by_key(ResourceExt::creation_timestamp);

        let mut text: String = databases.iter().map(recovery).collect();
        if text.contains('●') {
            writeln!(text, "{}\n", timeline::LEGEND)?;
        }
        match rows(&databases, &backups) {
            rows if rows.is_empty() => write!(
                text,
                "The namespace {} knows of no backup. To look into a repository itself: holdfast repo list URL",
                session.namespace
            )?,
            rows => write!(
                text,
                "NAME\tDATABASE\tREPOSITORY\tID\tPHASE\tFINISHED\tSIZE\tMETHOD\tDRILL\tMESSAGE\n{}",
                rows.join("\n")
            )?,
        }
        session.format.print(&backups, &text)
    }
}

fn recovery(Database { object, status, .. }: &Database) -> String {
    let verdict = condition::find(&status.conditions, RECOVERABLE);
    let verdict = verdict
        .map_or("the operator has not looked at it yet".into(), |one| one_line(&one.message));
    let drawn = status.recovery.as_ref().map(|recovery| {
        let backups: Vec<_> = recovery.backups.iter().map(|backup| backup.finished_at.0).collect();
        timeline::draw(&recovery.windows, &backups, Timestamp::now())
    });
    format!("{}: {verdict}\n{}\n", object.name_any(), drawn.unwrap_or_default())
}

/// The stored backups that no Backup stands for, and then the Backups.
fn rows(databases: &[Database], backups: &[Backup]) -> Vec<String> {
    let has_object = |id: &String| {
        backups.iter().any(|one| {
            one.status.as_ref().is_some_and(|status| status.backup_id.as_ref() == Some(id))
        })
    };
    let mut rows = Vec::new();
    for Database { object, status, .. } in databases {
        let Some(recovery) = &status.recovery else { continue };
        rows.extend(recovery.backups.iter().filter(|listed| !has_object(&listed.backup_id)).map(
            |listed| {
                let (id, finished, size) = (
                    one_line(&listed.backup_id),
                    listed.finished_at.0,
                    quantity::display(listed.stored_bytes),
                );
                format!(
                    "-\t{}\t{}\t{id}\tCompleted\t{finished}\t{size}\t{}\t-\t-",
                    object.name_any(),
                    recovery.repository,
                    method(listed.incremental)
                )
            },
        ));
    }
    rows.extend(backups.iter().map(|backup| {
        let status = backup.status.clone().unwrap_or_default();
        let [repository, id] = [&status.repository, &status.backup_id].map(or_dash);
        let finished = or_dash(&status.finished_at.map(|time| time.0));
        let (is_snapshot, stored) = (backup.spec.manner.is_snapshot(), status.stored.as_ref());
        let size = or_dash(&stored.filter(|_| !is_snapshot).map(|stored| quantity::display(stored.stored_bytes)));
        let named = is_snapshot.then_some("Snapshot").or(backup.spec.manner.is_logical().then_some("Logical"));
        let method = or_dash(&named.or(stored.map(|stored| method(!stored.parents.is_empty()))));
        let (drill, note) = match status.drill.map(|drill| drill.phase) {
            _ if status.phase != Phase::Completed => ("-", backup::message(backup)),
            None => ("-", "-".into()),
            Some(Phase::Completed) => ("Passed", backup::drill_message(backup)),
            Some(Phase::Failed) => ("Failed", backup::drill_message(backup)),
            Some(_) => ("Awaited", backup::drill_message(backup)),
        };
        let (name, database, phase) = (backup.name_any(), &backup.spec.target.name, status.phase);
        format!("{name}\t{database}\t{repository}\t{id}\t{phase:?}\t{finished}\t{size}\t{method}\t{drill}\t{note}")
    }));
    rows
}

fn method(incremental: bool) -> &'static str {
    if incremental { "Incremental" } else { "Full" }
}
