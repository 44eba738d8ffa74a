//! Which backups and which of the log a repository no longer needs.
//!
//! A listing can be short with no error. So nothing expires for want of something: only a later
//! backup that was seen makes an earlier one, or the log before it, needless.

mod dumps;
pub mod snapshots;

use std::collections::BTreeSet;

use holdfast_api::backup::retention::{Policy, Rules};
use jiff::{SignedDuration, Timestamp};

use crate::recovery::{Base, Chunk, History, Lineage, OVERLAP};

/// A backup gives up after this long.
pub const LONGEST_BACKUP: SignedDuration = SignedDuration::from_hours(48);
/// What a backup left without a manifest is swept this long after it started.
const GRACE: SignedDuration = SignedDuration::from_hours(50);

/// A schedule that is gone may be applied again, so the log stays this long after its last backup.
pub const ABSENCE: SignedDuration = SignedDuration::from_hours(8 * 24);

/// What to remove from one lineage, in this order.
#[derive(Debug, Default, PartialEq)]
pub struct Removal {
    pub lineage: String,
    /// By ID, and each before those that it builds on.
    pub backups: Vec<String>,
    /// Backups that never finished.
    pub leftovers: Vec<String>,
    pub chunks: Vec<Chunk>,
    /// Nothing of it is needed, so its notes can go too.
    pub whole: bool,
}

/// A lineage that the database answers for.
struct Held<'a> {
    lineage: &'a Lineage,
    history: History,
    /// When another took its place.
    ended: Option<Timestamp>,
}

impl<'a> Held<'a> {
    /// The backups that can stand in for earlier ones.
    fn good(&self, rules: &Rules) -> impl Iterator<Item = &'a Base> {
        self.lineage.backups.iter().filter(|base| {
            base.finished_at <= rules.now
                && base.is_sound()
                && !base.parents.iter().chain([&base.id]).any(|id| rules.doubtful.contains(id))
                && (base.end.epoch > self.history.epoch || self.history.includes(base.end))
        })
    }
}

/// `own` is the database's present lineage. Fails with the reason why nothing can be removed.
pub fn plan(lineages: &[Lineage], own: &str, rules: &Rules) -> Result<Vec<Removal>, String> {
    let held = held(lineages, own)?;
    let mut good: Vec<_> = held.iter().flat_map(|one| one.good(rules)).collect();
    good.sort_by_key(|base| std::cmp::Reverse(base.finished_at));
    let latest = held.first().and_then(|own| own.good(rules).max_by_key(|base| base.recency()));
    let proven = good.iter().find(|base| base.proven_at().is_some()).map(|base| &base.id);

    // Every moment from the horizon on stays restorable.
    let (mut counted, mut horizon) =
        (BTreeSet::new(), latest.map_or(Timestamp::MIN, |base| base.finished_at));
    for (name, policy) in &rules.policies {
        let its = good.iter().filter(|base| base.schedule.as_ref() == Some(name));
        let its: Vec<_> = its.take(policy.count.unwrap_or(0).into()).collect();
        counted.extend(its.iter().map(|base| &base.id));
        let last_counted = its.last().filter(|_| Some(its.len()) == policy.count.map(usize::from));
        let reach = window_start(policy, rules).or(last_counted.map(|base| base.finished_at));
        horizon = horizon.min(reach.unwrap_or(Timestamp::MIN));
    }
    let is_orphan = |base: &&Base| {
        base.schedule.as_ref().is_some_and(|name| !rules.policies.contains_key(name))
    };
    let last_orphan = good.iter().copied().find(is_orphan);
    if rules.policies.is_empty()
        || last_orphan.is_some_and(|base| rules.now.duration_since(base.finished_at) < ABSENCE)
    {
        horizon = Timestamp::MIN;
    }

    // A page that has rotted damages every later backup. The first has least damage, and the last most data.
    let is_recent = |base: &Base| latest.is_none_or(|one| base.finished_at >= one.finished_at);
    let all = held.iter().flat_map(|one| &one.lineage.backups);
    let mut damaged = Vec::from_iter(all.filter(|base| is_recent(base) && !base.is_sound()));
    damaged.sort_by_key(|base| base.finished_at);

    let is_wanted = |base: &Base| {
        let policy = base.schedule.as_ref().map(|name| rules.policies.get(name));
        let by_age = match policy {
            None => !base.automatic || base.finished_at >= horizon,
            // Its schedule may have yet to be applied again.
            Some(None) => true,
            Some(Some(policy)) => match window_start(policy, rules) {
                Some(start) => base.finished_at >= start,
                None => policy.count.is_none(),
            },
        };
        by_age
            || is_recent(base) && base.is_sound()
            || [damaged.first(), damaged.last()].contains(&Some(&base))
            || proven == Some(&base.id)
            || counted.contains(&base.id)
            || rules.pinned.contains(&base.id)
    };
    let expired = dumps::expired(held.iter().flat_map(|one| &one.lineage.dumps), rules);
    Ok(held.iter().map(|one| removal(one, rules, horizon, is_wanted, &expired)).collect())
}

fn window_start(policy: &Policy, rules: &Rules) -> Option<Timestamp> {
    policy.window.map(|window| rules.now.checked_sub(window).unwrap_or(Timestamp::MIN))
}

/// The database's own lineage, and then the ancestors that nothing else has gone on with.
fn held<'a>(lineages: &'a [Lineage], own: &str) -> Result<Vec<Held<'a>>, String> {
    let Some(head) = lineages.iter().find(|lineage| lineage.id == own) else {
        return Ok(Vec::new());
    };
    let history = head.history().map_err(|epoch| {
        format!("the note of where epoch {epoch} began is missing or damaged, so it is unclear what the log is needed for")
    })?;
    let mut held = vec![Held { lineage: head, history, ended: None }];
    for lineage in lineages.iter().filter(|lineage| head.ancestors.contains(&lineage.id)) {
        let heirs = lineages.iter().filter(|heir| heir.ancestors.contains(&lineage.id));
        let ended = heirs.filter_map(|heir| heir.created_at?.checked_add(OVERLAP).ok()).min();
        if let Ok(history) = lineage.history()
            && lineage.last_active().is_some_and(|last| Some(last) <= ended)
        {
            held.push(Held { lineage, history, ended });
        }
    }
    Ok(held)
}

fn removal(
    held: &Held,
    rules: &Rules,
    horizon: Timestamp,
    is_wanted: impl Fn(&Base) -> bool,
    expired_dumps: &BTreeSet<&String>,
) -> Removal {
    let Held { lineage, history, ended } = held;
    let is_past = ended.is_some_and(|ended| ended < horizon);
    let (mut starts, mut floor) = (Vec::new(), u64::MAX);
    if !is_past {
        // The last backup before the horizon, and the first after each gap in the log.
        let (before, after): (Vec<_>, Vec<_>) =
            held.good(rules).partition(|base| base.finished_at <= horizon);
        let anchor = before.into_iter().max_by_key(|base| base.finished_at);
        starts.extend(anchor);
        let spans = lineage.spans(history);
        // Where the listing shows no log after a backup, that may be the listing's fault.
        let seems_alone = |base: &&Base| !spans.iter().any(|span| span.continues(base));
        starts.extend(
            after.iter().copied().filter(seems_alone).filter(|_| !lineage.epochs.is_empty()),
        );
        for span in spans {
            let continued = anchor.iter().chain(&after).filter(|base| span.continues(base));
            starts.extend(continued.min_by_key(|base| base.finished_at));
        }
        let ends = anchor.iter().chain(&after).map(|base| base.end.offset);
        floor = ends.min().filter(|_| anchor.is_some()).unwrap_or(0);
    }

    let for_snapshots = rules.snapshots_need.get(&lineage.id);
    let awaits_drill = |base: &&Base| rules.awaiting_drill.contains(&base.id);
    let for_drills = lineage.backups.iter().filter(awaits_drill).map(|base| base.end.offset);
    floor = for_drills.chain(for_snapshots.copied()).fold(floor, u64::min);

    let (running, abandoned): (Vec<_>, Vec<_>) =
        lineage.unfinished.iter().partition(|one| rules.now.duration_since(one.started_at) < GRACE);
    let wanted = lineage.backups.iter().filter(|base| is_wanted(base)).chain(starts);
    let mut kept: BTreeSet<_> =
        wanted.flat_map(|base| base.parents.iter().chain([&base.id])).collect();
    kept.extend(running.iter().flat_map(|one| &one.parents));
    kept.extend(lineage.dumps.iter().map(|dump| &dump.id).filter(|id| !expired_dumps.contains(id)));

    let mut expired: Vec<_> = lineage
        .backups
        .iter()
        .chain(&lineage.dumps)
        .filter(|base| !kept.contains(&base.id))
        .collect();
    expired.sort_by_key(|base| std::cmp::Reverse(base.parents.len()));
    let (mut chunks, staying): (Vec<Chunk>, Vec<Chunk>) =
        lineage.chunks.iter().partition(|chunk| chunk.end < floor);
    // The chunk that holds the floor may begin with entries that go on in attachments.
    let first = staying.iter().map(|chunk| chunk.start).min().unwrap_or(u64::MAX);
    chunks.retain(|chunk| chunk.attachment().is_none() || chunk.start < first);
    chunks.sort_by_key(|chunk| chunk.start);
    Removal {
        lineage: lineage.id.clone(),
        backups: expired.into_iter().map(|base| base.id.clone()).collect(),
        leftovers: abandoned.into_iter().map(|one| one.id.clone()).collect(),
        chunks,
        whole: is_past
            && for_snapshots.is_none()
            && kept.is_empty()
            && running.is_empty()
            && lineage.damaged_backups.is_empty(),
    }
}

/// The removal of one backup, or why it has to stay.
pub fn plan_one(lineage: &Lineage, id: &str, now: Timestamp) -> Result<Removal, String> {
    let running =
        lineage.unfinished.iter().filter(|one| now.duration_since(one.started_at) < GRACE);
    let complete = lineage.backups.iter().map(|base| (&base.id, &base.parents));
    let others = complete.chain(running.map(|one| (&one.id, &one.parents)));
    let children = others.filter(|(_, parents)| parents.iter().any(|parent| parent == id));
    match children.map(|(child, _)| child.as_str()).collect::<Vec<_>>()[..] {
        [] => Ok(Removal {
            lineage: lineage.id.clone(),
            backups: vec![id.into()],
            ..Removal::default()
        }),
        ref children => {
            Err(format!("these incremental backups build on it: {}", children.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests;
