//! The condition DiskPressure.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::Pressure;
use holdfast_api::quantity;

use super::DatabaseView;
use crate::storage::percent;

/// `room` says how the volumes get more of that.
pub fn disk_pressure(view: &DatabaseView, room: &str) -> Verdict {
    let pressed = view.instances.iter().filter_map(|instance| {
        let disk = view.report(instance)?.disk.as_ref()?;
        Some((instance.ordinal, disk, disk.pressure.as_ref()?))
    });
    // A replica may be as full as its primary, and not know why.
    let worst = pressed.max_by_key(|(_, disk, cause)| (**cause != Pressure::Data, disk.needed));
    let Some((ordinal, disk, cause)) = worst else {
        return Verdict::no(Reason::Room, "no volume is 80% full");
    };
    let (name, size) = (view.names.instance(ordinal), quantity::display(disk.capacity));
    let share = percent(disk.needed, disk.capacity).min(100);
    let full = format!("{name} has filled {share}% of its {size}");
    match cause {
        Pressure::Data => Verdict::yes(Reason::Data, format!("{full} with data: {room}")),
        Pressure::Quota => {
            Verdict::yes(Reason::Data, format!("{name} has filled {share}% of its quota: {room}"))
        }
        Pressure::QuotaInForce => Verdict::yes(
            Reason::Data,
            format!(
                "{name} has nearly filled the quota that it started with: unless a restart is under way, raise quota-backend-bytes in spec.parameters"
            ),
        ),
        Pressure::Slot(slot) => Verdict::yes(
            Reason::Slot,
            format!(
                "{full}, and keeps log for the replication slot {slot}: bring its reader back or drop it; {room}"
            ),
        ),
        Pressure::Unapplied => Verdict::yes(
            Reason::Unapplied,
            format!("{full}, and keeps log that it has yet to apply: write more slowly; {room}"),
        ),
        Pressure::Archive => Verdict::yes(
            Reason::Archive,
            format!(
                "{full}, and keeps log that is not archived: see the condition Recoverable; {room}"
            ),
        ),
    }
}
