//! The VolumeSnapshots that are backups. A cluster may lack their CRD, or get it at any time.

use anyhow::Result;
use holdfast_api::backup::Target;
use holdfast_api::backup::snapshot::Note;
use holdfast_api::csi::{self, VolumeSnapshot};
use holdfast_api::names::{annotation, label};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};

use crate::kube_api::{Namespace, has_code, parse};

pub struct Snapshot {
    pub object: DynamicObject,
    pub status: csi::SnapshotStatus,
    /// `None` until Holdfast has vouched for it.
    pub note: Option<Result<Note, String>>,
}

impl Snapshot {
    pub fn of(object: DynamicObject) -> Result<Self> {
        let status = parse::<VolumeSnapshot>(&object)?.status.unwrap_or_default();
        let note = object.annotations().get(annotation::BACKUP).map(|text| Note::read(text));
        Ok(Snapshot { object, status, note })
    }

    pub fn schedule(&self) -> &str {
        self.object.labels().get(label::SCHEDULE).map_or("", String::as_str)
    }

    pub fn is_usable(&self) -> bool {
        self.status.is_ready() && self.object.metadata.deletion_timestamp.is_none()
    }
}

pub async fn find(namespace: Namespace<'_>, name: &str) -> Result<Option<Snapshot>> {
    match namespace.get(&csi::snapshots(), name).await {
        Err(error) if has_code(&error, 404) => Ok(None),
        found => found?.map(Snapshot::of).transpose(),
    }
}

/// What a snapshot is a backup of, or why it cannot be restored. It must be the backup `id`, if that is given.
pub async fn usable(
    namespace: Namespace<'_>,
    name: &str,
    id: Option<&str>,
) -> Result<Result<Note, String>> {
    let note = match find(namespace, name).await? {
        None => Err("it is gone".into()),
        Some(live) if !live.is_usable() => Err("it is not ready, or is being deleted".into()),
        Some(live) => live.note.unwrap_or(Err("no Backup has completed with it".into())),
    };
    let note = note.and_then(|note| match id.is_none_or(|id| id == note.id) {
        true => Ok(note),
        false => Err("another has taken its name".into()),
    });
    Ok(note.map_err(|why| format!("the VolumeSnapshot {name} cannot be restored: {why}")))
}

/// Those that schedules have taken of `target`.
pub async fn scheduled(namespace: Namespace<'_>, target: &Target) -> Result<Vec<(Snapshot, Note)>> {
    let selection = ListParams::default().labels(label::SCHEDULE);
    let all = match namespace.list(&csi::snapshots(), &selection).await {
        Err(error) if has_code(&error, 404) => Vec::new(),
        other => other?,
    };
    let noted = all
        .into_iter()
        .flat_map(Snapshot::of)
        .filter_map(|one| Some((one.note.clone()?.ok()?, one)));
    let own = noted.filter(|(note, _)| (note.kind, &note.name) == (target.kind, &target.name));
    Ok(own.map(|(note, snapshot)| (snapshot, note)).collect())
}
