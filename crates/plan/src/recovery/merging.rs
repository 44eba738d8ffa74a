//! Which of an epoch's chunks to merge next, and which a merged one has made redundant.
//!
//! A chunk is deleted only for one of a higher tier that holds all of it. So any number of agents
//! may merge at once, and any of them may stop at any step.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Chunk, Tier};

/// A run of so many single chunks is merged while the log still grows.
const SINGLES: usize = 96;
/// The newest are left, since standbys are reading them.
const NEWEST: usize = 8;
/// So many interim chunks are merged again, and then for good.
const INTERIMS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listed {
    pub chunk: Chunk,
    /// It is small, and can be read and stored again under its own key.
    pub is_mergeable: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Work {
    /// By the merged chunk that holds them.
    pub redundant: BTreeMap<Chunk, Vec<Chunk>>,
    pub merge: Option<Merge>,
    /// With no merge left, a later listing can begin at this offset.
    pub resume_at: Option<u64>,
}

/// Two or more chunks in order, with no gap. A merged chunk that fills up first is final in any case.
#[derive(Debug, PartialEq)]
pub struct Merge {
    pub sources: Vec<Chunk>,
    pub tier: Tier,
}

/// `listed` are of one epoch. `is_over` if no chunk follows the last of them, or ever will.
pub fn plan(listed: &[Listed], is_over: bool) -> Work {
    let mut listed = listed.to_vec();
    listed.retain(|one| one.chunk.attachment().is_none());
    listed.sort_by_key(|one| (one.chunk.start, Reverse((one.chunk.tier, one.chunk.end))));
    let (mut work, mut covers) = (Work::default(), Vec::<Chunk>::new());
    listed.retain(|Listed { chunk, .. }| {
        covers.retain(|cover| cover.end >= chunk.start);
        if let Some(cover) = covers.iter().find(|cover| replaces(cover, chunk)) {
            work.redundant.entry(*cover).or_default().push(*chunk);
            return false;
        }
        covers.extend((chunk.tier > Tier::Single).then_some(*chunk));
        chunk.start < chunk.end
    });

    let mut rest = &listed[..];
    while let Some(first) = rest.first().filter(|_| work.merge.is_none()) {
        let mergeable =
            rest.iter().take_while(|one| one.is_mergeable && one.chunk.tier < Tier::Final);
        let run = unbroken(mergeable.map(|one| one.chunk));
        rest = &rest[run.len().max(1)..];
        work.resume_at = Some(first.chunk.start);
        let merge = match is_over || !rest.is_empty() {
            true => Some(Merge { sources: run, tier: Tier::Final }),
            false => of_growing(&run),
        };
        work.merge = merge.filter(|merge| merge.sources.len() > 1);
    }
    work
}

fn replaces(cover: &Chunk, chunk: &Chunk) -> bool {
    cover.tier > chunk.tier
        && cover.key == chunk.key
        && cover.start <= chunk.start
        && cover.end >= chunk.end
        && cover.time >= chunk.time
}

/// The first of `chunks`, up to a gap.
fn unbroken(chunks: impl Iterator<Item = Chunk>) -> Vec<Chunk> {
    let mut reached = None;
    let joins = |chunk: &Chunk| {
        let joins = reached.is_none_or(|end| chunk.start <= end);
        reached = reached.max(Some(chunk.end));
        joins
    };
    chunks.take_while(joins).collect()
}

fn of_growing(run: &[Chunk]) -> Option<Merge> {
    let merged = run.iter().rposition(|chunk| chunk.tier > Tier::Single).map_or(0, |last| last + 1);
    if run.len() - merged < SINGLES {
        return None;
    }
    let (first, tier) = if merged >= INTERIMS { (0, Tier::Final) } else { (merged, Tier::Interim) };
    Some(Merge { sources: unbroken(run[first..run.len() - NEWEST].iter().copied()), tier })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn small(start: u64, end: u64, tier: Tier) -> Listed {
        let time = Timestamp::from_second(1000 + end as i64).unwrap();
        let chunk = Chunk { epoch: 1, start, end, time, tier, ..Chunk::default() };
        Listed { chunk, is_mergeable: true }
    }

    fn singles(offsets: std::ops::Range<u64>) -> Vec<Listed> {
        offsets.map(|start| small(start, start + 1, Tier::Single)).collect()
    }

    fn merge(listed: &[Listed], is_over: bool) -> Option<(u64, u64, Tier)> {
        let Merge { sources, tier } = plan(listed, is_over).merge?;
        Some((sources[0].start, sources.last()?.end, tier))
    }

    #[test]
    fn a_growing_log_is_merged_in_two_tiers_but_for_its_newest_chunks() {
        assert_eq!(merge(&singles(0..95), false), None);
        assert_eq!(merge(&singles(0..96), false), Some((0, 88, Tier::Interim)));
        let after = |interims: u64| {
            let merged = (0..interims).map(|at| small(10 * at, 10 * at + 10, Tier::Interim));
            Vec::from_iter(merged.chain(singles(10 * interims..10 * interims + 96)))
        };
        assert_eq!(merge(&after(15), false), Some((150, 238, Tier::Interim)));
        assert_eq!(merge(&after(16), false), Some((0, 248, Tier::Final)));
    }

    #[test]
    fn a_run_that_cannot_grow_is_merged_for_good() {
        assert_eq!(merge(&singles(0..3), true), Some((0, 3, Tier::Final)));
        assert_eq!(merge(&singles(0..1), true), None);
        let gap = [singles(0..3), singles(4..9)].concat();
        assert_eq!(merge(&gap, false), Some((0, 3, Tier::Final)));
        let mut large = singles(0..9);
        large[1].is_mergeable = false;
        assert_eq!(plan(&large, false), Work { resume_at: Some(2), ..Work::default() });
        large[5].is_mergeable = false;
        assert_eq!(merge(&large, false), Some((2, 5, Tier::Final)));
    }

    #[test]
    fn only_what_a_higher_tier_holds_whole_is_redundant() {
        let with = |change: fn(&mut Chunk)| {
            let mut other = small(12, 14, Tier::Single);
            change(&mut other.chunk);
            !plan(&[other, small(10, 20, Tier::Interim)], false).redundant.is_empty()
        };
        assert!(with(|_| {}) && with(|chunk| chunk.end = chunk.start));
        assert!(!with(|chunk| chunk.tier = Tier::Interim));
        assert!(!with(|chunk| chunk.start = 9) && !with(|chunk| chunk.end = 21));
        assert!(!with(|chunk| chunk.key = Some(1)));
        assert!(!with(|chunk| chunk.time = Timestamp::MAX));
        let attachment = |chunk: &mut Chunk| {
            (chunk.end, chunk.time) = (chunk.start, Timestamp::from_millisecond(1).unwrap());
        };
        assert!(!with(attachment));
    }
}
