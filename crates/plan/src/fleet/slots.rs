//! The condition SlotsSynced: whether logical replication flows, and would survive a failover.

use holdfast_api::condition::Verdict;
use holdfast_api::instance::Slot;

use super::{Fleet, Instance};

/// The first major version that copies slots to replicas.
const SYNCS_SLOTS: u32 = 17;

impl Fleet<'_> {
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

/// `None` while the primary has no logical slot.
pub fn slots_synced(fleet: &Fleet) -> Option<Verdict> {
    let (record, slots) = (fleet.record()?, fleet.slots(fleet.primary()?));
    let those = |test: fn(&Slot) -> bool| {
        let names = slots.iter().filter(|slot| test(slot)).map(|slot| slot.name.clone());
        names.reduce(|all, name| all + ", " + &name)
    };
    let all = those(|_| true)?;
    if record.major < Some(SYNCS_SLOTS) {
        let why = format!("a failover loses {all}: upgrade to PostgreSQL {SYNCS_SLOTS} or later");
        return Some(Verdict::no("VersionTooOld", why));
    }
    let votes = |one: &&Instance| record.voters().any(|voter| voter.ordinal == one.ordinal);
    let voters = || fleet.instances.iter().filter(votes);
    if let Some(paused) = those(|slot| slot.failover && slot.usable)
        && let Some(down) = voters().find(|one| !fleet.is_ready(one))
    {
        let name = fleet.names.instance(down.ordinal);
        let why = format!(
            "the consumers of {paused} get no new changes until {name} streams again, so that they are never ahead of it"
        );
        return Some(Verdict::no("Paused", why));
    }
    if let Some(names) = those(|slot| !slot.usable) {
        let why = format!("the server no longer has the log for {names}: drop and create it again");
        return Some(Verdict::no("Invalidated", why));
    }
    if let Some(names) = those(|slot| !slot.failover) {
        let why = format!("a failover loses {names}: create it with the option failover");
        return Some(Verdict::no("NotFailoverSlot", why));
    }
    Some(match voters().find_map(|one| Some((one, fleet.slots_lacking(one).next()?))) {
        Some((replica, slot)) => Verdict::no(
            "Copying",
            format!(
                "{} has no copy of {} yet. It gets one once the slot's consumer has moved on",
                fleet.names.instance(replica.ordinal),
                slot.name
            ),
        ),
        None => Verdict::yes("Synced", format!("every replica that could take over has {all}")),
    })
}
