//! What `spec.restore` stands for: a database in a Repository, a stored backup, or a snapshot.

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::Phase;
use holdfast_api::backup::restore::{Address, Choice, Found, Goal, Query};
use holdfast_api::backup::snapshot::Note;
use holdfast_api::condition::{self, COMPLETED, Verdict};
use serde::Serialize;

use super::first_data::REFUSED;
use super::spec::Database;
use crate::kube_api::Namespace;
use crate::snapshots;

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

pub async fn resolve(
    namespace: Namespace<'_>,
    database: &Database,
    own: Address,
    choice: &Choice,
) -> Result<Result<Question, Verdict>> {
    let goal = match choice.goal(|text| database.engine.parse_position(text)) {
        Ok(goal) => goal,
        Err(why) => return Ok(Err(Verdict::no(REFUSED, why))),
    };
    if choice.file.is_some() && database.etcd.is_none() {
        return Ok(Err(Verdict::no(
            REFUSED,
            "only etcd is restored from a file: remove that field",
        )));
    }
    let Some(name) = &choice.backup else {
        let database = choice.source.as_ref().map(|source| own.resolve(source)).unwrap_or(own);
        let query = Query {
            lineage: choice.lineage.clone(),
            backup_id: choice.backup_id.clone(),
            file: choice.file.clone(),
            ..Query::new(database, goal)
        };
        return Ok(Ok(Question { repository: choice.repository.clone(), query, found: None }));
    };

    let obstacle =
        |reason, why: &str| Ok(Err(Verdict::no(reason, format!("the Backup {name} {why}"))));
    let Some(backup) = namespace.get_as::<Backup>(name).await? else {
        return match snapshots::usable(namespace, name, None).await? {
            Ok(note) => {
                Ok(of_snapshot(name, &note, &own, goal).map_err(|why| Verdict::no(REFUSED, why)))
            }
            Err(_) => obstacle("WaitingForBackup", "does not exist"),
        };
    };
    let (target, status) = (backup.spec.target, backup.status.unwrap_or_default());
    let why = condition::find(&status.conditions, COMPLETED)
        .map_or("it has not started", |one| &one.message);
    match (status.phase, status.stored) {
        _ if target.kind != own.kind.into() => {
            obstacle(REFUSED, &format!("is of a {}: restore it into that kind", target.kind))
        }
        (Phase::Completed, _) if status.snapshot.is_some() => {
            let note = snapshots::usable(namespace, name, status.backup_id.as_deref()).await?;
            Ok(note
                .and_then(|note| of_snapshot(name, &note, &own, goal))
                .map_err(|why| Verdict::no(REFUSED, why)))
        }
        (Phase::Completed, Some(stored)) => {
            let (lineage, backup_id) = (Some(stored.lineage), status.backup_id);
            let query = Query { lineage, backup_id, ..Query::new(own.resolve(&target.name), goal) };
            Ok(Ok(Question { repository: status.repository, query, found: None }))
        }
        (Phase::Failed, _) => obstacle(REFUSED, &format!("failed, so name another ({why})")),
        _ => obstacle("WaitingForBackup", &format!("has not completed: {why}")),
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
