//! The fields of a database's status beside its conditions.

use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{self, RECOVERABLE, Verdict};
use holdfast_api::database::standby::StandbyStatus;
use holdfast_api::database::{DatabaseStatus, InstanceStatus, Origin, OriginKind};
use holdfast_api::protocol::ArchiveReport;
use holdfast_plan::database::{self as steps, DatabaseView};

use crate::database::observe::Observed;

/// The last status, unless that was about other volumes. It has the present lineage.
pub fn earlier(Observed { previous, own, .. }: &Observed) -> DatabaseStatus {
    let lineage = own.record_map.record.as_ref().map(|record| record.archive_lineage().to_owned());
    match lineage {
        Some(_) if lineage != previous.lineage => {
            DatabaseStatus { lineage, ..DatabaseStatus::default() }
        }
        _ => previous.clone(),
    }
}

fn archive<'a>(Observed { database, work, .. }: &'a Observed) -> Option<&'a Location> {
    Some(&work.repositories.get(database.spec.common.archive()?)?.location)
}

fn archive_report<'a>(view: &'a DatabaseView) -> Option<&'a ArchiveReport> {
    view.report(view.primary()?)?.archive.as_ref()
}

pub fn of(observed: &Observed, view: &DatabaseView, earlier: &DatabaseStatus) -> DatabaseStatus {
    let instances = Vec::from_iter(view.instances.iter().map(|instance| InstanceStatus {
        name: view.names.instance(instance.ordinal),
        ready: view.is_ready(instance) && !view.is_stale(instance),
        state: view.state(instance),
        node: instance.pod.as_ref().and_then(|pod| pod.node.clone()),
    }));
    let origin = view.record().map(|record| {
        match view.record_map.created_for == observed.object.metadata.uid {
            true => record.origin.clone(),
            false => Origin { kind: OriginKind::Adopted, ..Origin::default() },
        }
    });
    let recovery =
        archive_report(view).map(|report| report.recovery.clone()).or(earlier.recovery.clone());
    DatabaseStatus {
        primary: view.record().map(|record| view.names.instance(record.primary.ordinal)),
        epoch: view.serving().map(|report| report.epoch).or(earlier.epoch),
        major_version: view.record_map.major(),
        standby: standby(observed, view),
        origin: earlier.origin.clone().or(origin),
        lineage: earlier.lineage.clone(),
        recovery: recovery.filter(|recovery| {
            archive(observed).is_some_and(|one| one.name == recovery.repository)
        }),
        progress: view.instances.iter().find_map(|one| view.report(one)?.progress.clone()),
        image: view.record_map.build.as_ref().map(|build| build.resolved.clone()),
        ready_instances: instances.iter().filter(|instance| instance.ready).count().try_into().ok(),
        instances,
        ..DatabaseStatus::default()
    }
}

pub fn recoverable(
    observed: &Observed,
    view: &DatabaseView,
    earlier: &DatabaseStatus,
    facts: &DatabaseStatus,
) -> Verdict {
    let had_window =
        facts.recovery.is_some() && condition::is_true(&earlier.conditions, RECOVERABLE);
    steps::recoverable(
        observed.database.spec.common.archive(),
        archive(observed),
        archive_report(view),
        had_window,
    )
}

fn standby(observed: &Observed, view: &DatabaseView) -> Option<StandbyStatus> {
    let task = view.standby().filter(|task| !task.is_clone)?;
    let report = view
        .record_map
        .reports
        .get(&task.leader)
        .and_then(|report| report.standby.clone())
        .unwrap_or_default();
    Some(StandbyStatus {
        source: task.source.to_string(),
        leader: view.names.instance(task.leader),
        position: report
            .position
            .map(|position| observed.database.engine.format_offset(position.offset)),
        behind_bytes: report.behind_bytes,
        last_commit_at: report.last_commit_at,
    })
}
