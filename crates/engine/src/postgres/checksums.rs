//! Testing the checksums of the tables' pages, as a backup reads them.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64, u32x16};
use holdfast_repo::Inspector;

use super::relations::{PAGE_BYTES, Relations};
use crate::pages::{Page, Suspects};

const LANES: usize = 32;
const PRIME: u32 = 16_777_619;
/// Part of the format of a page: each lane starts with its own number.
const SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];
const CHECKSUM_AT: Range<usize> = 8..10;

#[derive(Default)]
pub struct Checker {
    suspects: Suspects,
}

impl Checker {
    /// For the file whose first page has the number `first` in its table.
    pub fn inspector(&self, path: &str, first: u64) -> Inspector {
        let (path, suspects) = (path.to_owned(), self.suspects.clone());
        Box::new(move |offset, content| {
            let pages = (offset / PAGE_BYTES as u64..).zip(content.as_chunks().0);
            pages
                .filter(|(number, page)| !is_whole(page, first + number))
                .for_each(|(number, _)| suspects.add(&path, number));
        })
    }

    /// Reads each suspect again, since the server may have been writing it. Replay puts back
    /// all of a page that has changed within the `log` of the backup.
    pub fn damaged(
        &self,
        data: &Path,
        relations: &Relations,
        log: Range<u64>,
    ) -> Result<Vec<Page>> {
        let (mut damaged, mut page) = (Vec::new(), [0; PAGE_BYTES]);
        for suspect in self.suspects.take() {
            let read = File::open(data.join(&suspect.file))
                .and_then(|file| file.read_exact_at(&mut page, suspect.number * PAGE_BYTES as u64));
            match read {
                Err(gone)
                    if matches!(gone.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
                {
                    continue;
                }
                other => other?,
            }
            let first = relations.segment(&suspect.file).map_or(0, |segment| segment.first_page);
            let number = first + suspect.number;
            if !is_whole(&page, number) && !log.contains(&lsn(&page)) {
                damaged.push(suspect);
            }
        }
        Ok(damaged)
    }
}

/// Whether `pg_checksums` complains of a file that is no map.
pub fn names_a_table(complaint: &str) -> bool {
    let files = complaint.split("verification failed in file \"").skip(1);
    let mut names = files.filter_map(|rest| rest.split('"').next()?.rsplit('/').next());
    names.any(|name| !name.contains('_'))
}

fn lsn(page: &[u8; PAGE_BYTES]) -> u64 {
    let half = |index: usize| u64::from(u32::from_ne_bytes(page.as_chunks().0[index]));
    half(0) << 32 | half(1)
}

/// A page that has never been used is all zeros.
fn is_whole(page: &[u8; PAGE_BYTES], number: u64) -> bool {
    page[CHECKSUM_AT] == checksum(page, number as u32).to_ne_bytes() || *page == [0; PAGE_BYTES]
}

fn checksum(page: &[u8; PAGE_BYTES], number: u32) -> u16 {
    let sums = dispatch!(Level::new(), simd => lane_sums(simd, page));
    (sums.into_iter().fold(number, |all, sum| all ^ sum) % 65535 + 1) as u16
}

/// It must be inlined to be compiled for the processor's own vectors.
#[inline(always)]
fn lane_sums<S: Simd>(simd: S, page: &[u8; PAGE_BYTES]) -> [u32; LANES] {
    let (rows, _) = page.as_chunks::<{ 4 * LANES }>();
    let (mut first, zeros, mut sums) = (rows[0], [0; 4 * LANES], SEEDS);
    first[CHECKSUM_AT].fill(0);
    let (low, high) = sums.split_at_mut(LANES / 2);
    let mut halves = [u32x16::from_slice(simd, low), u32x16::from_slice(simd, high)];
    for rows in [&[first], &rows[1..], &[zeros, zeros]] {
        for row in rows {
            let (left, right) = row.split_at(2 * LANES);
            halves = [mix(simd, halves[0], left), mix(simd, halves[1], right)];
        }
    }
    halves[0].store_slice(low);
    halves[1].store_slice(high);
    sums
}

#[inline(always)]
fn mix<S: Simd>(simd: S, sums: u32x16<S>, words: &[u8]) -> u32x16<S> {
    let mixed = sums ^ u8x64::from_slice(simd, words).bitcast::<u32x16<S>>();
    (mixed * PRIME) ^ (mixed >> 17)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_page_is_damaged_unless_it_has_been_written_since() {
        let page = |lsn: u32, number: u32, rots: bool| {
            let mut page = [7; PAGE_BYTES];
            page[..8].copy_from_slice([0, lsn].map(u32::to_ne_bytes).as_flattened());
            let sum = checksum(&page, number);
            page[CHECKSUM_AT].copy_from_slice(&sum.to_ne_bytes());
            page[8000] ^= u8::from(rots);
            page
        };
        let read = [
            page(1, 100, false),
            [0; PAGE_BYTES],
            page(1, 102, true),
            page(1, 103, true),
            page(60, 104, true),
            page(1, 5, false),
            page(1, 106, true),
        ];
        let (checker, data) = (Checker::default(), tempfile::tempdir().unwrap());
        checker.inspector("global/9.1", 100)(0, read.as_flattened());
        let mut now = read[..6].to_vec();
        now[3] = page(70, 103, false);
        std::fs::create_dir(data.path().join("global")).unwrap();
        std::fs::write(data.path().join("global/9.1"), now.as_flattened()).unwrap();
        let damaged = checker.damaged(data.path(), &Relations::new(100, []), 50..90).unwrap();
        assert_eq!(Vec::from_iter(damaged.iter().map(|page| page.number)), [2, 5]);
    }
}
