//! The condition SlotsSynced: whether logical replication flows, and would survive a failover.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::{LostSlot, Slot, SlotHistory};
use jiff::{SignedDuration, Timestamp};

use super::{DatabaseView, Instance};

/// The first major version that copies slots to replicas.
const SYNCS_SLOTS: u32 = 17;
/// An agent has listed its server's slots by then.
const LISTING: SignedDuration = SignedDuration::from_secs(5);
/// For how long a loss is shown, if the slot is not made again.
const SHOWN: SignedDuration = SignedDuration::from_hours(24);

impl DatabaseView<'_> {
    fn slots(&self, instance: &Instance) -> &[Slot] {
        self.report(instance).map_or(&[], |report| &report.slots)
    }

    /// The primary's slots that would be lost if this replica took over.
    pub(super) fn slots_lacking(&self, replica: &Instance) -> impl Iterator<Item = &Slot> {
        let copies = self.slots(replica);
        let originals = self.primary().into_iter().flat_map(|primary| self.slots(primary));
        originals.filter(move |slot| slot.failover && slot.usable && !copies.contains(slot))
    }
}

/// What to remember from `now` on. A slot that goes within one epoch was dropped on purpose.
pub fn history(view: &DatabaseView, now: Timestamp) -> SlotHistory {
    let mut known = view.record_map.slots.clone();
    known.lost.retain(|lost| now.duration_since(lost.since) < SHOWN);
    let Some((record, report)) = view.record().zip(view.serving()) else { return known };
    let holder = Some((record.primary, record.epoch));
    let carried = known.held.into_iter().filter(|_| known.holder != holder);
    let missed = |name| LostSlot { name, epoch: record.epoch, since: now, is_certain: false };
    let mut lost = Vec::from_iter(known.lost.into_iter().chain(carried.map(missed)));
    lost.retain(|lost| !report.slots.iter().any(|slot| slot.name == lost.name));
    lost.iter_mut().for_each(|lost| lost.is_certain = now.duration_since(lost.since) >= LISTING);
    let held = Vec::from_iter(report.slots.iter().map(|slot| slot.name.clone()));
    SlotHistory { holder: holder.filter(|_| !held.is_empty()), held, lost }
}

/// When the passing of time next changes the history.
pub fn deadline(history: &SlotHistory, now: Timestamp) -> Option<Timestamp> {
    let times = history
        .lost
        .iter()
        .flat_map(|lost| [LISTING, SHOWN].map(|span| lost.since.checked_add(span)));
    times.flatten().filter(|time| *time > now).min()
}

pub fn explain(LostSlot { name, epoch, .. }: &LostSlot) -> String {
    format!(
        "the primary of epoch {epoch} lacks the slot {name}, which the last one had: create it again, and give its consumer a fresh copy"
    )
}

/// `None` while the primary has no logical slot, and none has been lost.
pub fn slots_synced(view: &DatabaseView, now: Timestamp) -> Option<Verdict> {
    let history = history(view, now);
    if let Some(why) = history.lost.iter().map(explain).reduce(|all, one| all + "; " + &one) {
        return Some(Verdict::no(Reason::SlotLost, why));
    }
    if view.serving().is_none() && !view.hibernated && !history.held.is_empty() {
        let why = format!("the consumers of {} wait for a primary", history.held.join(", "));
        return Some(Verdict::no(Reason::Paused, why));
    }
    let (record, slots) = (view.record()?, view.slots(view.primary()?));
    let those = |test: fn(&Slot) -> bool| {
        let names = slots.iter().filter(|slot| test(slot)).map(|slot| slot.name.clone());
        names.reduce(|all, name| all + ", " + &name)
    };
    let all = those(|_| true)?;
    if record.major < Some(SYNCS_SLOTS) {
        let why = format!("a failover loses {all}: upgrade to PostgreSQL {SYNCS_SLOTS} or later");
        return Some(Verdict::no(Reason::VersionTooOld, why));
    }
    let votes = |one: &&Instance| record.voters().any(|voter| voter.ordinal == one.ordinal);
    let voters = || view.instances.iter().filter(votes);
    if let Some(paused) = those(|slot| slot.failover && slot.usable)
        && let Some(down) = voters().find(|one| !view.is_ready(one))
    {
        let name = view.names.instance(down.ordinal);
        let why = format!(
            "the consumers of {paused} get no new changes until {name} streams again, so that they are never ahead of it"
        );
        return Some(Verdict::no(Reason::Paused, why));
    }
    if let Some(names) = those(|slot| !slot.usable) {
        let why = format!("the server no longer has the log for {names}: drop and create it again");
        return Some(Verdict::no(Reason::Invalidated, why));
    }
    if let Some(names) = those(|slot| !slot.failover) {
        let why = format!("a failover loses {names}: create it with the option failover");
        return Some(Verdict::no(Reason::NotFailoverSlot, why));
    }
    Some(match voters().find_map(|one| Some((one, view.slots_lacking(one).next()?))) {
        Some((replica, slot)) => Verdict::no(
            Reason::Copying,
            format!(
                "{} has no copy of {} yet. It gets one once the slot's consumer has moved on",
                view.names.instance(replica.ordinal),
                slot.name
            ),
        ),
        None => {
            Verdict::yes(Reason::Synced, format!("every replica that could take over has {all}"))
        }
    })
}
