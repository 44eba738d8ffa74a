//! The part of an archive that a standby has yet to replay.

use holdfast_api::protocol::record::Position;
use jiff::Timestamp;

use super::{History, Lineage, Piece, pieces};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tail {
    pub history: History,
    /// With no gap. It starts before the standby's end where that lies past a fork.
    pub log: Vec<Piece>,
    /// The end of the archive. The log stops short of it at a gap.
    pub tip: u64,
    pub has_gap: bool,
    /// The time up to which that log has every commit.
    pub until: Option<Timestamp>,
}

/// For a standby that has the log up to `end`, and has replayed it up to `replayed`.
pub fn tail(lineage: &Lineage, end: Position, replayed: u64) -> Result<Tail, String> {
    let history = lineage
        .history()
        .map_err(|epoch| format!("the note of where epoch {epoch} began is missing or damaged"))?;
    if history.epoch < end.epoch {
        return Ok(Tail::default());
    }
    let shared = history.shares(end.epoch).filter(|shared| *shared >= replayed).ok_or(
        "a failover of the source has discarded log that was replayed here: create the standby anew",
    )?;
    let (from, spans) = (end.offset.min(shared), lineage.spans(&history));
    let span = spans.iter().find(|span| (span.start..=span.end).contains(&from));
    let (reach, tip) =
        (span.map_or(from, |span| span.end), spans.last().map_or(0, |span| span.end));
    Ok(Tail {
        log: pieces(lineage, &history, from, reach),
        tip,
        has_gap: tip > reach,
        until: span.map(|span| span.until).filter(|until| *until > Timestamp::UNIX_EPOCH),
        history,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recovery::Chunk;

    /// Epoch 2 forks at 100, though epoch 1 has archived part of a record beyond.
    fn archive(chunks: &[(u64, u64, u64)]) -> Lineage {
        let time = Timestamp::from_second(9).unwrap();
        let chunk = |&(epoch, start, end)| Chunk { epoch, start, end, time, ..Chunk::default() };
        Lineage {
            epochs: [(2, Some(vec![Position { epoch: 1, offset: 100 }]))].into(),
            chunks: chunks.iter().map(chunk).collect(),
            ..Lineage::default()
        }
    }

    fn ranges(tail: &Tail) -> Vec<(u64, u64)> {
        tail.log.iter().map(|piece| (piece.start, piece.end)).collect()
    }

    #[test]
    fn it_goes_back_to_a_fork_unless_it_has_replayed_past_that() {
        let (lineage, end) =
            (archive(&[(1, 0, 110), (2, 100, 150)]), Position { epoch: 1, offset: 110 });
        assert_eq!(ranges(&tail(&lineage, end, 100).unwrap()), [(100, 150)]);
        assert!(tail(&lineage, end, 110).unwrap_err().contains("discarded"));
    }

    #[test]
    fn it_stops_at_a_gap_and_says_how_far_the_archive_goes() {
        let lineage = archive(&[(1, 0, 60), (2, 100, 150)]);
        let found = tail(&lineage, Position { epoch: 1, offset: 20 }, 20).unwrap();
        assert_eq!((ranges(&found), found.has_gap, found.tip), (vec![(20, 60)], true, 150));
    }

    #[test]
    fn a_backup_that_is_ahead_of_the_archive_waits() {
        for end in [Position { epoch: 2, offset: 900 }, Position { epoch: 3, offset: 900 }] {
            let found = tail(&archive(&[(2, 100, 150)]), end, 900).unwrap();
            assert!(found.log.is_empty() && !found.has_gap);
        }
    }
}
