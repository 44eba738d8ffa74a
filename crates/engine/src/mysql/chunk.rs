//! A chunk of the archive: a line with the GTIDs before it, and then the binary log's own bytes,
//! from the format event of their file on.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use holdfast_api::backup::restore::Query;
use holdfast_plan::recovery::{self, Piece};
use holdfast_repo::{Folder, Recovery, Repository};
use jiff::Timestamp;

use super::binlog::Event;
use super::gtid::{Gtid, GtidSet};
use super::log_files::Stretch;
use crate::Log;

pub fn encode(stretch: Stretch) -> Result<Log> {
    let (head, rest) = stretch.head()?;
    let content =
        [format!("{}\n", stretch.from.before).as_bytes(), &stretch.from.format, &head].concat();
    Ok(Log { end: stretch.to.before.count(), content, rest: Some((stretch.file, rest)) })
}

/// The part of a chunk that a restore uses. The ranges are of the chunk's content.
pub struct Decoded {
    pub before: GtidSet,
    pub format: Range<usize>,
    pub transactions: Vec<Transaction>,
}

pub struct Transaction {
    pub gtid: Gtid,
    pub sequence: u64,
    committed_at_micros: i64,
    pub bytes: Range<usize>,
    /// How many more of its bytes are in attachments.
    pub missing: u64,
}

impl Decoded {
    pub fn of(Piece { chunk, start, end }: Piece, content: &[u8]) -> Result<Self> {
        let damaged = || {
            format!(
                "the chunk of the log after transaction {} is not what its name says",
                chunk.start
            )
        };
        let mut whole = Self::whole(content).with_context(damaged)?;
        let count = whole.transactions.len() as u64;
        let cut_short = count > 1 && whole.transactions.iter().any(|one| one.missing > 0);
        ensure!(
            whole.before.count() == chunk.start && count == chunk.end - chunk.start && !cut_short,
            damaged()
        );
        whole.transactions.truncate((end - chunk.start) as usize);
        for skipped in whole.transactions.drain(..(start - chunk.start) as usize) {
            whole.before.add(skipped.gtid);
        }
        Ok(whole)
    }

    fn whole(content: &[u8]) -> Result<Self> {
        let line =
            content.iter().position(|byte| *byte == b'\n').context("it has no first line")?;
        let mut decoded = Decoded {
            before: str::from_utf8(&content[..line])?.parse()?,
            format: 0..0,
            transactions: Vec::new(),
        };
        let mut at = line + 1;
        while at < content.len() {
            let (event, length) = Event::read(&content[at..])?;
            let bytes = at..content.len().min(at.saturating_add(length.try_into()?));
            at = bytes.end;
            match event {
                Event::Format if decoded.format.is_empty() => decoded.format = bytes,
                Event::Transaction { gtid, sequence, committed_at_micros }
                    if !decoded.format.is_empty() =>
                {
                    let missing = length - bytes.len() as u64;
                    decoded.transactions.push(Transaction {
                        gtid,
                        sequence,
                        committed_at_micros,
                        bytes,
                        missing,
                    });
                }
                other => anyhow::bail!("it has the event {other:?} outside a transaction"),
            }
        }
        Ok(decoded)
    }
}

/// The count of the transactions before the first, from `from` on, that was committed after `time`.
pub async fn find_time(recovery: &Recovery, from: u64, time: Timestamp) -> Result<u64> {
    let (mut log, mut stop) = (recovery.log_from(from), from);
    while let Some((piece, content)) = log.try_next().await? {
        let transactions = Decoded::of(piece, &content)?.transactions;
        stop += transactions
            .iter()
            .take_while(|one| one.committed_at_micros <= time.as_microsecond())
            .count() as u64;
        if stop < piece.end {
            break;
        }
    }
    Ok(stop)
}

/// The count of the transactions up to and with this one, if the archive that a query means holds it.
pub async fn locate(repository: &Repository, query: &Query, gtid: Gtid) -> Result<Option<u64>> {
    let lineages: Vec<_> = repository
        .lineages(&query.database)
        .await?
        .into_iter()
        .map(|contents| contents.lineage)
        .collect();
    let Ok((lineage, mut pieces)) = recovery::whole_log(&lineages, query) else { return Ok(None) };
    pieces.retain(|piece| repository.opens(&piece.chunk));
    let folder = Folder { database: query.database.clone(), lineage: lineage.id.clone() };
    let history = lineage.history().unwrap_or_default();
    let read = async |piece: Piece| {
        let pieces = repository.read_piece(&folder, &history, piece).await?;
        pieces
            .iter()
            .map(|(piece, content)| Decoded::of(*piece, content))
            .collect::<Result<Vec<_>>>()
    };

    let (mut earlier, mut later) = (0, pieces.len());
    while earlier < later {
        let middle = earlier.midpoint(later);
        match read(pieces[middle]).await?.first().is_some_and(|one| one.before.contains(gtid)) {
            true => later = middle,
            false => earlier = middle + 1,
        }
    }
    // Chunks overlap after a failover, so the last that starts before it may also end before it.
    let candidates = &pieces[..earlier];
    let Some(piece) = candidates.iter().max_by_key(|piece| piece.end) else { return Ok(None) };
    let found = read(*piece)
        .await?
        .iter()
        .flat_map(|one| &one.transactions)
        .position(|one| one.gtid == gtid);
    Ok(found.map(|at| piece.start + at as u64 + 1))
}

#[cfg(test)]
mod tests {
    use holdfast_plan::recovery::Chunk;

    use super::super::binlog::tests::{event, transaction};
    use super::*;

    fn decode(name: Range<u64>, used: Range<u64>, transactions: &[u8]) -> Result<Decoded> {
        let chunk = Chunk { epoch: 1, start: name.start, end: name.end, ..Chunk::default() };
        let content =
            [format!("{}:1-2\n", "07".repeat(16)).as_bytes(), &event(15, b"format"), transactions]
                .concat();
        Decoded::of(Piece { chunk, start: used.start, end: used.end }, &content)
    }

    #[test]
    fn a_piece_has_only_its_own_transactions_and_must_match_its_name() {
        let three = [3, 4, 5].map(|number| transaction(number, 200)).concat();
        let piece = decode(2..5, 3..4, &three).unwrap();
        assert_eq!(
            (piece.before.count(), piece.transactions.len(), piece.transactions[0].gtid.number),
            (3, 1, 4)
        );
        assert!(decode(2..6, 2..6, &three).is_err() && decode(1..4, 1..4, &three).is_err());
        assert!(decode(2..5, 2..5, &three[..599]).is_err());
        assert_eq!(decode(2..3, 2..3, &three[..150]).unwrap().transactions[0].missing, 50);
    }

    #[test]
    fn fuzzed_chunks_give_transactions_that_follow_each_other_inside_them() {
        let line = format!("{}:1-2\n", "07".repeat(16));
        let sample =
            [line.into(), event(15, b"format"), transaction(3, 100), transaction(4, 120)].concat();
        holdfast_fuzz::bytes(&[sample], |content| {
            let Decoded { format, transactions, .. } = Decoded::whole(content).ok()?;
            let end = transactions.iter().fold(format.end, |end, one| {
                assert!(one.bytes.start == end && !one.bytes.is_empty());
                one.bytes.end
            });
            assert!(end <= content.len());
            Some(())
        });
    }
}
