//! What `spec.restore` and `spec.standby` stand for.

use holdfast_api::backup::Phase;
use holdfast_api::backup::restore::{Address, Choice, Found, Goal, Query};
use holdfast_api::backup::snapshot::Note;
use holdfast_api::condition::{self, COMPLETED, Reason, Verdict};
use holdfast_api::protocol::Bootstrap;
use holdfast_plan::database::source::{self, Step, View};
use holdfast_plan::snapshot;
use serde::Serialize;

use crate::database::observe::{Observed, Work};
use crate::database::spec::Database;

/// A Repository, and what to ask it.
#[derive(PartialEq, Serialize)]
pub struct Question {
    /// A snapshot needs none to be restored to its own end.
    pub repository: Option<String>,
    pub query: Query,
    /// What is known of that snapshot.
    #[serde(skip)]
    pub found: Option<Box<Found>>,
}

impl Question {
    pub fn repository_name(&self) -> &str {
        self.repository.as_deref().unwrap_or_default()
    }
}

/// `bootstrap` is what a look into the standby's repository has found.
pub(super) fn follow(
    observed @ Observed { database, own, work, version, .. }: &Observed,
    bootstrap: Option<&Bootstrap>,
) -> Step {
    source::next(&View {
        database: &observed.view(None),
        spec: &database.spec,
        address: database.address(),
        major: database.kind.major(&version.series).unwrap_or_default(),
        first: own.volumes.first,
        bootstrap,
        repositories: &work.repositories,
    })
}

fn refused(why: impl Into<String>) -> Verdict {
    Verdict::no(Reason::RestoreRefused, why)
}

/// A database in a Repository, a stored backup, or a snapshot.
pub fn resolve(database: &Database, work: &Work, choice: &Choice) -> Result<Question, Verdict> {
    let (own, goal) = (
        database.address(),
        choice.goal(|text| database.engine.parse_position(text)).map_err(refused)?,
    );
    if choice.file.is_some() && !database.kind.restores_files() {
        return Err(refused("only etcd is restored from a file: remove that field"));
    }
    let Some(name) = &choice.backup else {
        let database = choice.source.as_ref().map(|source| own.resolve(source)).unwrap_or(own);
        let Choice { lineage, backup_id, file, repository, .. } = choice.clone();
        return Ok(Question {
            repository,
            query: Query { lineage, backup_id, file, ..Query::new(database, goal) },
            found: None,
        });
    };
    let about = |why: &str| format!("the Backup {name} {why}");
    let note = |id| snapshot::usable(work.snapshots.get(name), name, id);
    let Some(backup) = work.backups.get(name) else {
        let note = note(None)
            .map_err(|_| Verdict::no(Reason::WaitingForBackup, about("does not exist")))?;
        return of_snapshot(name, &note, &own, goal).map_err(refused);
    };
    let (target, status) = (&backup.spec.target, backup.status.clone().unwrap_or_default());
    let why = condition::find(&status.conditions, COMPLETED)
        .map_or("it has not started", |one| &one.message);
    match (status.phase, &status.stored) {
        _ if target.kind != own.kind.into() => {
            Err(refused(about(&format!("is of a {}: restore it into that kind", target.kind))))
        }
        (Phase::Completed, _) if status.snapshot.is_some() => note(status.backup_id.as_deref())
            .and_then(|note| of_snapshot(name, &note, &own, goal))
            .map_err(refused),
        (Phase::Completed, Some(stored)) => {
            let (lineage, backup_id) = (Some(stored.lineage.clone()), status.backup_id.clone());
            let query = Query { lineage, backup_id, ..Query::new(own.resolve(&target.name), goal) };
            Ok(Question { repository: status.repository.clone(), query, found: None })
        }
        (Phase::Failed, _) => Err(refused(about(&format!("failed, so name another ({why})")))),
        _ => {
            Err(Verdict::no(Reason::WaitingForBackup, about(&format!("has not completed: {why}"))))
        }
    }
}

fn of_snapshot(name: &str, note: &Note, own: &Address, goal: Goal) -> Result<Question, String> {
    let contents = note.database.clone().filter(|_| note.kind == own.kind.into());
    let contents = contents.ok_or_else(|| {
        format!("the VolumeSnapshot {name} is of a {}: restore it into that kind", note.kind)
    })?;
    let no_log = || {
        format!(
            "no log was archived when the snapshot {name} was taken, so only its own end can be restored: remove time, position and to"
        )
    };
    let repository =
        (goal != Goal::EndOfBackup).then(|| contents.repository.ok_or_else(no_log)).transpose()?;
    let (lineage, snapshot) = (Some(contents.extent.lineage), note.source(name));
    let query = Query { lineage, snapshot, ..Query::new(own.resolve(&note.name), goal) };
    let found = Found {
        query: query.clone(),
        version: contents.extent.version,
        image: contents.image,
        volume_bytes: note.volume_bytes,
        logical: false,
    };
    Ok(Question { repository, query, found: Some(Box::new(found)) })
}
