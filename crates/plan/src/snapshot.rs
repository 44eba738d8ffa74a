//! How long to wait for a volume snapshot. Its controller never gives up, and a Backup must.

use std::time::Duration;

use holdfast_api::backup::snapshot::Note;
use holdfast_api::csi::{SnapshotStatus, VolumeSnapshot};
use holdfast_api::names::annotation;
use kube::ResourceExt;

use crate::kubernetes::is_deleted;

const ERROR_PATIENCE: Duration = Duration::from_secs(20);
const LONG_PATIENCE: Duration = Duration::from_secs(600);
const CUT_PATIENCE: Duration = Duration::from_secs(3600);
/// What a slow or busy driver, or a conflict between two controllers, leaves in status until the next try.
const PASSING: [&str; 6] = [
    "DeadlineExceeded",
    "Aborted",
    "Unavailable",
    "ResourceExhausted",
    "Canceled",
    "has been modified",
];

#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// A controller has given it a status.
    pub is_taken_up: bool,
    pub is_cut: bool,
    pub age: Duration,
    /// And for how long there has been one.
    pub error: Option<(&'a str, Duration)>,
}

impl Request<'_> {
    /// What it still waits for, as the end of a sentence. The error is why it is given up.
    pub fn awaits(self) -> Result<Option<String>, String> {
        if let Some((why, lasted)) = self.error {
            let may_pass = self.is_cut || PASSING.iter().any(|word| why.contains(word));
            return match lasted > if may_pass { LONG_PATIENCE } else { ERROR_PATIENCE } {
                true => Err(format!("the snapshot failed: {why}")),
                false => Ok(Some(format!("is being tried again: {why}"))),
            };
        }
        match (self.is_taken_up, self.is_cut) {
            (_, true) => Ok(None),
            (false, _) if self.age > LONG_PATIENCE => {
                Err("no snapshot controller took it up in ten minutes: run one, as a SnapshotController does".into())
            }
            (false, _) => Ok(Some("waits for a snapshot controller to take it up".into())),
            _ if self.age > CUT_PATIENCE => {
                Err("the driver did not cut the snapshot in an hour: check its csi-snapshotter sidecar".into())
            }
            _ => Ok(Some("waits for the driver to cut it".into())),
        }
    }
}

/// What a snapshot is a backup of, once Holdfast has vouched for it.
pub fn note(snapshot: &VolumeSnapshot) -> Option<Result<Note, String>> {
    snapshot.annotations().get(annotation::BACKUP).map(|text| Note::read(text))
}

pub fn is_usable(snapshot: &VolumeSnapshot) -> bool {
    snapshot.status.as_ref().is_some_and(SnapshotStatus::is_ready) && !is_deleted(snapshot)
}

/// What the snapshot `name` is a backup of, or why it cannot be restored. It must be the backup `id`, if that is given.
pub fn usable(live: Option<&VolumeSnapshot>, name: &str, id: Option<&str>) -> Result<Note, String> {
    let note = match live {
        None => Err("it is gone".into()),
        Some(live) if !is_usable(live) => Err("it is not ready, or is being deleted".into()),
        Some(live) => note(live).unwrap_or(Err("no Backup has completed with it".into())),
    };
    let note = note.and_then(|note| match id.is_none_or(|id| id == note.id) {
        true => Ok(note),
        false => Err("another has taken its name".into()),
    });
    note.map_err(|why| format!("the VolumeSnapshot {name} cannot be restored: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wait_ends_and_a_slow_drivers_errors_get_longer() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let uncut = Request { is_taken_up: true, is_cut: false, age: minutes(30), error: None };
        let slow = "rpc error: code = DeadlineExceeded desc = context deadline exceeded";
        for (request, goes_on) in [
            (uncut, true),
            (Request { age: minutes(61), ..uncut }, false),
            (Request { is_taken_up: false, ..uncut }, false),
            (Request { error: Some(("no room", minutes(1))), ..uncut }, false),
            (Request { error: Some(("no room", minutes(1))), is_cut: true, ..uncut }, true),
            (Request { error: Some((slow, minutes(9))), ..uncut }, true),
            (Request { error: Some((slow, minutes(11))), ..uncut }, false),
        ] {
            assert_eq!(request.awaits().is_ok_and(|what| what.is_some()), goes_on);
        }
        for code in ["ResourceExhausted", "Canceled"] {
            let error = format!("rpc error: code = {code} desc = try later");
            assert!(Request { error: Some((&error, minutes(9))), ..uncut }.awaits().is_ok());
        }
        assert_eq!(Request { is_cut: true, age: minutes(600), ..uncut }.awaits(), Ok(None));
    }
}
