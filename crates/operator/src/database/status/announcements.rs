//! The Events for what has changed between a database's last status and its next.

use holdfast_api::condition::{self, DISK_PRESSURE, PROGRESSING, Reason};
use holdfast_api::database::DatabaseStatus;
use holdfast_api::protocol::record::Epoch;
use holdfast_plan::database::{DatabaseView, announcement};
use kube::ResourceExt;
use serde_json::json;

use crate::database::observe::Observed;
use crate::kube_api::{Event, Write};

/// `last_epoch` is that of the last primary that was seen to serve on these volumes.
pub fn of(
    Observed { object, previous, now, .. }: &Observed,
    view: &DatabaseView,
    last_epoch: Option<Epoch>,
    status: &DatabaseStatus,
) -> Vec<Write> {
    let mut events = Vec::new();
    let mut tell = |is_warning, reason, id: &str, message: &str| {
        events.push(Write::event(*object, Event { is_warning, reason, id, message }, *now))
    };
    if let Some((record, told)) =
        view.record().zip(last_epoch.and_then(|last| announcement(view, last)))
    {
        tell(
            !told.is_planned,
            told.reason,
            &format!("{}.{}", record.lineage, record.epoch),
            &told.message,
        );
    }
    let pressure =
        condition::find(&status.conditions, DISK_PRESSURE).filter(|one| one.status == "True");
    if let Some(pressure) =
        pressure.filter(|_| !condition::is_true(&previous.conditions, DISK_PRESSURE))
    {
        tell(
            true,
            Reason::DiskPressure,
            &object.resource_version().unwrap_or_default(),
            &pressure.message,
        );
    }
    let id = &json!([status.lineage, status.observed_generation]).to_string();
    if let Some(origin) = status.origin.as_ref().filter(|_| previous.standby.is_some()) {
        tell(origin.left_behind_bytes > Some(0), Reason::Promoted, id, &origin.to_string());
    }
    if let Some((old, new)) =
        previous.major_version.zip(status.major_version).filter(|(old, new)| old < new)
    {
        tell(
            false,
            Reason::Upgraded,
            id,
            &format!("The data was converted from PostgreSQL {old} to {new}."),
        );
    }
    let failed = condition::find(&status.conditions, PROGRESSING)
        .filter(|one| Reason::UpgradeFailed.is_in(one));
    if let Some(failed) = failed.filter(|_| {
        condition::reason(&previous.conditions, PROGRESSING) != Some(Reason::UpgradeFailed)
    }) {
        tell(true, Reason::UpgradeFailed, id, &failed.message);
    }
    events
}
