//! Planning a restore: which lineage, which backup, and which of the log.

mod ancestry;
mod lineage;
pub mod merging;
pub mod renewal;
mod snapshot;
mod tail;

use std::ops::Range;

use holdfast_api::backup::archive;
use holdfast_api::backup::restore::{Goal, Query};
use jiff::Timestamp;

pub(crate) use ancestry::OVERLAP;
pub use ancestry::repeats;
use ancestry::{ambiguous, head};
pub use lineage::{Base, Chunk, History, Lineage, Span, Tier, Unfinished, extend, window};
pub use tail::{Tail, tail};

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub lineage: String,
    pub base: Base,
    /// That of the log up to `end`.
    pub history: History,
    /// The log from the end of the backup up to `end`, in order and with no gap or overlap.
    pub log: Vec<Piece>,
    pub end: u64,
    /// The time up to which it has every commit, if that is known.
    pub time: Option<Timestamp>,
    /// For a time: only the log tells where to stop, which is somewhere from this offset on.
    pub search_from: Option<u64>,
}

/// The part of a chunk that a restore uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub chunk: Chunk,
    pub start: u64,
    pub end: u64,
}

impl Plan {
    /// A backup with no log after it.
    fn of_backup(lineage: &Lineage, base: &Base) -> Self {
        Plan {
            lineage: lineage.id.clone(),
            base: base.clone(),
            history: History { epoch: base.end.epoch, forks: Vec::new() },
            log: Vec::new(),
            end: base.end.offset,
            time: None,
            search_from: None,
        }
    }

    pub fn stop_at(&mut self, offset: u64) {
        self.end = offset.clamp(self.base.end.offset, self.end);
        self.log.retain(|piece| piece.start < self.end);
        self.log.iter_mut().for_each(|piece| piece.end = piece.end.min(self.end));
        self.history =
            self.history.of(self.history.writer_before(self.end).max(self.base.end.epoch));
        self.search_from = None;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// The repository holds nothing of the database.
    Missing,
    /// The time lies after all that has been archived so far.
    Later {
        until: Timestamp,
        why: String,
    },
    Other(String),
}

impl Refusal {
    /// `None` if the database is missing.
    pub fn why(self) -> Option<String> {
        match self {
            Refusal::Missing => None,
            Refusal::Later { why, .. } | Refusal::Other(why) => Some(why),
        }
    }
}

fn held(lineages: &[Lineage]) -> Result<Vec<&Lineage>, Refusal> {
    let held: Vec<_> = lineages.iter().filter(|lineage| !lineage.is_empty()).collect();
    if held.is_empty() { Err(Refusal::Missing) } else { Ok(held) }
}

/// The lineage that a query means, and all of its log, for a search.
pub fn whole_log<'a>(
    lineages: &'a [Lineage],
    query: &Query,
) -> Result<(&'a Lineage, Vec<Piece>), Refusal> {
    let head = head(&held(lineages)?, query).map_err(Refusal::Other)?;
    let log = head.history().map(|history| head.log(&history)).unwrap_or_default();
    let pieces = log.into_iter().map(|(chunk, end)| Piece { chunk, start: chunk.start, end });
    Ok((head, pieces.filter(|piece| piece.start < piece.end).collect()))
}

/// The offset from which a query needs a lineage's log, unless it is refused. A refusal is worth
/// another try with all of the log, which also makes it name every window.
pub fn needed_from(lineage: &Lineage, history: &History, query: &Query) -> u64 {
    if let Some(source) = query.snapshot.as_ref().filter(|one| one.extent.lineage == lineage.id) {
        return source.extent.log_start;
    }
    let usable = lineage.backups.iter().filter(|base| history.includes(base.end));
    let end = |base: &Base| base.end.offset;
    // The end of any other lineage still tells when that was last written to.
    let chosen = usable.clone().filter(|base| suits(base, query));
    chosen.map(end).max().or(usable.map(end).max()).unwrap_or(0)
}

/// Whether a restore could start from this backup, if the log after it is whole.
pub fn suits(base: &Base, query: &Query) -> bool {
    let is_in_time = match query.goal {
        Goal::Time(time) => base.finished_at <= time,
        Goal::Position(offset) => base.end.offset <= offset,
        _ => true,
    };
    is_in_time && query.backup_id.as_ref().map_or(base.is_sound(), |id| base.id == *id)
}

/// `show` prints an offset in the log.
pub fn plan(
    lineages: &[Lineage],
    query: &Query,
    show: &dyn Fn(u64) -> String,
) -> Result<Plan, Refusal> {
    if let Some(source) = &query.snapshot {
        return snapshot::plan(lineages, query, source, show);
    }
    let held = held(lineages)?;
    let head = head(&held, query).map_err(Refusal::Other)?;
    let why = match plan_in(head, query, show) {
        Ok(plan) => return Ok(plan),
        Err(why) => why,
    };
    let mut ancestors = Vec::new();
    if let (Goal::Time(time), None) = (query.goal, &query.backup_id) {
        ancestors.extend(held.iter().filter(|lineage| head.ancestors.contains(&lineage.id)));
        // An ancestor may have gone on elsewhere, which is no part of this database's past.
        let in_its_past = ancestors.iter().filter(|_| Some(time) <= head.created_at);
        let mut plans: Vec<_> =
            in_its_past.flat_map(|one: &&Lineage| plan_in(one, query, show)).collect();
        if plans.len() > 1 {
            ancestors.retain(|lineage| plans.iter().any(|plan| plan.lineage == lineage.id));
            return Err(Refusal::Other(ambiguous(&ancestors, query)));
        }
        if let Some(plan) = plans.pop() {
            return Ok(plan);
        }
    }

    let earlier = ancestors.iter().flat_map(|lineage| lineage.windows_before(head.created_at));
    let mut windows: Vec<_> = earlier.chain(head.windows()).collect();
    windows.sort_by_key(|window| window.from.0);
    let mut why = format!("{why}. {} {}", query.database, archive::can_restore(&windows));
    if let Some(other) = head.ancestors.first().filter(|_| head.backups.is_empty()) {
        why += &format!(". To go back to an earlier lineage, such as {other}, name it");
    }
    Err(match (query.goal, head.last_active()) {
        (Goal::Time(time), Some(until)) if time > until => Refusal::Later { until, why },
        _ => Refusal::Other(why),
    })
}

/// It starts from a backup that is known to be damaged only if the query names that.
fn plan_in(lineage: &Lineage, query: &Query, show: &dyn Fn(u64) -> String) -> Result<Plan, String> {
    let first = plan_from_any(lineage, query, show)?;
    let Some(damage) = first.base.damage.as_ref().filter(|_| query.backup_id.is_none()) else {
        return Ok(first);
    };
    let mut sound = lineage.clone();
    sound.backups.retain(Base::is_sound);
    // An earlier backup's own end is not the one that was asked for.
    let goes_as_far = |other: &Plan| {
        other.base.is_sound()
            && other.base.unlogged == first.base.unlogged
            && (other.end == first.end || first.search_from.is_some())
    };
    plan_from_any(&sound, query, show).ok().filter(goes_as_far).ok_or_else(|| {
        format!(
            "only the backup {} goes that far, and it is damaged ({damage}): to restore it all the same, name its ID",
            first.base.id
        )
    })
}

fn plan_from_any(
    lineage: &Lineage,
    query: &Query,
    show: &dyn Fn(u64) -> String,
) -> Result<Plan, String> {
    let is_meant =
        |dump: &&Base| query.backup_id.as_ref().map_or(!lineage.is_physical(), |id| dump.id == *id);
    if let Some(dump) = lineage.dumps.iter().filter(is_meant).max_by_key(|dump| dump.finished_at) {
        let is_its_end = query.goal == Goal::EndOfBackup
            || query.goal == Goal::EndOfLog && lineage.epochs.is_empty();
        return is_its_end.then(|| Plan::of_backup(lineage, dump)).ok_or_else(|| {
            format!(
                "{} is a logical backup, which no log continues: restore to EndOfBackup",
                dump.id
            )
        });
    }
    let history = match lineage.history() {
        Err(_) if query.goal == Goal::EndOfBackup => History::default(),
        other => other.map_err(|epoch| {
            format!("the note of where epoch {epoch} began is missing or damaged, so only a backup's own end can be restored")
        })?,
    };
    let bases = bases(lineage, &history, query)?;
    let spans = lineage.spans(&history);
    let span_of =
        |base: &Base| spans.iter().find(|span| history.includes(base.end) && span.continues(base));
    let alone = |base: &Base| Plan::of_backup(lineage, base);
    let with_log = |base: &Base, span: &Span, end: u64| {
        let log = pieces(lineage, &history, base.end.offset, span.end);
        let mut plan = Plan { history: history.clone(), log, end: span.end, ..alone(base) };
        plan.stop_at(end);
        plan
    };

    let newest = bases[0];
    match query.goal {
        Goal::EndOfBackup => Ok(alone(newest)),
        Goal::EndOfLog => {
            let forks = history.forks.iter().map(|fork| fork.offset);
            let tip = spans.iter().map(|span| span.end).chain(forks).max().unwrap_or(0);
            match span_of(newest) {
                Some(span) if span.end == tip => {
                    let time = Some(span.until).filter(|until| *until >= newest.finished_at);
                    Ok(Plan { time, ..with_log(newest, span, tip) })
                }
                _ if newest.end.epoch > history.epoch => Ok(alone(newest)),
                _ if history.includes(newest.end) && newest.end.offset >= tip => Ok(alone(newest)),
                span => Err(format!(
                    "the log after the backup {} is missing from {} on, so its end cannot be reached: \
                     restore to that position, to a time, or to the end of the backup",
                    newest.id,
                    show(span.map_or(newest.end.offset, |span| span.end))
                )),
            }
        }
        Goal::Transaction(_) => Err("the archived log does not hold that transaction".into()),
        Goal::Position(offset) => {
            let reach = |base: &&Base| match span_of(base) {
                _ if base.end.offset == offset => Some(alone(base)),
                Some(span) if (base.end.offset..=span.end).contains(&offset) => {
                    Some(with_log(base, span, offset))
                }
                _ => None,
            };
            bases.iter().find_map(reach).ok_or_else(|| {
                let end = span_of(newest).map_or(newest.end.offset, |span| span.end);
                let [wanted, from, to] = [offset, newest.end.offset, end].map(show);
                format!("no backup reaches {wanted}: {} reaches from {from} to {to}", newest.id)
            })
        }
        Goal::Time(time) => {
            let reach = |base: &&Base| {
                let span =
                    span_of(base).filter(|span| (base.finished_at..=span.until).contains(&time))?;
                let from = written_before(lineage, &history, time).clamp(base.end.offset, span.end);
                Some(Plan {
                    time: Some(time),
                    search_from: Some(from),
                    ..with_log(base, span, span.end)
                })
            };
            bases.iter().find_map(reach).ok_or_else(|| match &query.backup_id {
                Some(id) => format!(
                    "{time} cannot be reached from the backup {id}, which ended at {}",
                    newest.finished_at
                ),
                None => format!("{time} is outside the recovery window"),
            })
        }
    }
}

/// The backups to try, newest first. There is at least one.
fn bases<'a>(
    lineage: &'a Lineage,
    history: &History,
    query: &Query,
) -> Result<Vec<&'a Base>, String> {
    let eligible = |base: &&Base| match &query.backup_id {
        Some(id) => base.id == *id,
        // Under Async, a failover can discard what a complete backup holds.
        None => base.end.epoch > history.epoch || history.includes(base.end),
    };
    let mut bases: Vec<_> = lineage.backups.iter().filter(eligible).collect();
    bases.sort_by_key(|base| std::cmp::Reverse(base.recency()));

    // An older backup reaches a time or a position exactly, but its end would be short of the truth.
    let to_an_end = matches!(query.goal, Goal::EndOfLog | Goal::EndOfBackup);
    let matters = |id: &String| match &query.backup_id {
        Some(named) => named == id,
        None => bases.first().is_none_or(|newest| to_an_end && newest.id < *id),
    };
    match lineage.damaged_backups.iter().rfind(|(id, _)| matters(id)) {
        Some((id, why)) => {
            Err(format!("the backup {id} cannot be used ({why}): name the ID of another"))
        }
        None if bases.is_empty() => {
            Err(format!("the lineage {} has no complete backup", lineage.id))
        }
        None => Ok(bases),
    }
}

/// The pieces of exactly this stretch of the log, if it has no gap.
pub fn stretch(lineage: &Lineage, history: &History, offsets: Range<u64>) -> Option<Vec<Piece>> {
    let is_whole = |span: &Span| span.start <= offsets.start && span.end >= offsets.end;
    lineage.spans(history).iter().any(is_whole).then(|| {
        let mut log = pieces(lineage, history, offsets.start, offsets.end);
        log.iter_mut().for_each(|piece| piece.end = piece.end.min(offsets.end));
        log
    })
}

fn pieces(lineage: &Lineage, history: &History, mut reached: u64, limit: u64) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for (chunk, end) in lineage.log(history) {
        if end > reached && reached < limit {
            pieces.push(Piece { chunk, start: reached, end });
            reached = end;
        }
    }
    pieces
}

/// An offset before which all of the log is older than `time`.
fn written_before(lineage: &Lineage, history: &History, time: Timestamp) -> u64 {
    let says_so = |chunk: &Chunk| chunk.time > Timestamp::UNIX_EPOCH && chunk.time <= time;
    let earlier = lineage.log(history).into_iter().filter(|(chunk, _)| says_so(chunk));
    let latest = earlier.max_by_key(|(chunk, _)| (chunk.time, std::cmp::Reverse(chunk.start)));
    latest.map_or(0, |(chunk, _)| chunk.start)
}

#[cfg(test)]
pub(crate) mod simulation;
#[cfg(test)]
mod tests;
