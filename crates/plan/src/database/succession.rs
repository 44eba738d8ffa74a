//! What an Event may say of a new epoch.

use holdfast_api::condition::Reason;
use holdfast_api::protocol::record::{Epoch, Succession};

use super::DatabaseView;

#[derive(Debug, PartialEq)]
pub struct Announcement {
    pub is_planned: bool,
    pub reason: Reason,
    pub message: String,
}

/// Of the primary that serves now, when that of the epoch `last` was the last one seen to.
///
/// The record tells only how its own epoch began. After an epoch that was skipped or not seen, the
/// predecessor that it names may never have served, and its cause is not why `last` ended.
pub fn announcement(view: &DatabaseView, last: Epoch) -> Option<Announcement> {
    let (record, report) = (view.record()?, view.serving()?);
    let (Succession { from, cause }, epoch) = (record.succession?, record.epoch);
    let (name, is_planned) = (view.names.instance(record.primary.ordinal), cause.is_planned());
    let change = if is_planned { Reason::Switchover } else { Reason::Failover };
    let (reason, what) = match epoch.checked_sub(last) {
        Some(0) => return None,
        Some(1) if from == record.primary.ordinal => (
            Reason::Resumed,
            format!("{name} is the primary again in epoch {epoch}, after {cause}."),
        ),
        Some(1) => {
            let from = view.names.instance(from);
            (change, format!("{name} took over from {from} in epoch {epoch}, because {cause}."))
        }
        _ => {
            let what = format!(
                "{name} is the primary in epoch {epoch}. Epoch {last} was the last one seen to serve, \
                 and of the changes since only the last is known: {cause}."
            );
            (change, what)
        }
    };
    let outage = report.outage_millis.map_or(String::new(), |millis| {
        format!(" Writes were away for {:.2} s.", millis as f64 / 1000.0)
    });
    Some(Announcement { is_planned, reason, message: what + &outage })
}
