//! Choosing among a database's lineages.

use holdfast_api::backup::archive;
use holdfast_api::backup::restore::{Address, Goal, Query};
use holdfast_api::database::Origin;
use jiff::SignedDuration;

use super::Lineage;

/// A lineage that is written to for longer after another took its place has a database of its own.
pub const OVERLAP: SignedDuration = SignedDuration::from_secs(60);

/// The lineage that the query names, or else the one that took the place of all the others.
pub(super) fn head<'a>(held: &[&'a Lineage], query: &Query) -> Result<&'a Lineage, String> {
    let database = &query.database;
    let mut candidates = held.to_vec();
    if let Some(id) = &query.lineage {
        candidates.retain(|lineage| lineage.id == *id);
        if candidates.is_empty() {
            return Err(format!("{database} has no lineage {id:?}: it has {}", list(held)));
        }
    }
    if let Some(id) = &query.backup_id {
        let holds = |lineage: &&Lineage| lineage.holds(id);
        // An ancestor's backup belongs to the named lineage's past as well.
        let related = |lineage: &&Lineage| {
            candidates.iter().any(|one| one.id == lineage.id || one.ancestors.contains(&lineage.id))
        };
        let holder = held.iter().copied().filter(related).find(holds);
        let holder = holder.ok_or_else(|| {
            format!("the repository holds no complete backup {id:?} of {database}")
        })?;
        let leaves_its_past = |named: &&&Lineage| match query.goal {
            Goal::EndOfLog => true,
            Goal::Time(time) => Some(time) > named.created_at,
            Goal::EndOfBackup | Goal::Position(_) | Goal::Transaction(_) => false,
        };
        let named =
            candidates.first().filter(|named| query.lineage.is_some() && named.id != holder.id);
        return match named.filter(leaves_its_past) {
            None => Ok(holder),
            Some(named) => Err(format!(
                "the backup {id} is of the earlier lineage {}, and does not lead into {}: name that lineage, or an earlier time",
                holder.id, named.id
            )),
        };
    }
    let replaces = |next: &Lineage, old: &Lineage| {
        let ended = next.created_at.zip(old.last_active());
        next.follows.contains(&old.id)
            && ended.is_none_or(|(created, last)| last.duration_since(created) <= OVERLAP)
    };
    let all = candidates.clone();
    candidates.retain(|old| !all.iter().any(|next| replaces(next, old)));
    match candidates[..] {
        [only] => Ok(only),
        [] => Err(ambiguous(&all, query)),
        _ => Err(ambiguous(&candidates, query)),
    }
}

/// Whether the database `own` had this `origin` from the restore that a planned query describes.
pub fn repeats(query: &Query, own: &Address, origin: &Origin) -> bool {
    if query.file.is_some() {
        return origin.source == query.file;
    }
    let backup = query.snapshot.as_ref().map(|source| &source.id).or(query.backup_id.as_ref());
    let has_goal = match query.goal {
        Goal::Time(time) => origin.time == Some(time.to_string()),
        // Another database may have gone on since, and is still no newer copy of this one.
        Goal::EndOfLog => query.database != *own || origin.lineage == query.lineage,
        _ => origin.backup_id.as_ref() == backup,
    };
    has_goal && origin.source == Some(query.database.to_string())
}

pub(super) fn ambiguous(lineages: &[&Lineage], query: &Query) -> String {
    format!(
        "{} has several histories, so name the lineage to restore: {}",
        query.database,
        list(lineages)
    )
}

fn list(lineages: &[&Lineage]) -> String {
    let one = |lineage: &&Lineage| match lineage.last_active() {
        Some(time) => format!("{} (last written {})", lineage.id, archive::whole_second(time).0),
        None => lineage.id.clone(),
    };
    lineages.iter().map(one).collect::<Vec<_>>().join(", ")
}
