//! Which pages a stretch of the WAL has changed.

use std::collections::{HashMap, HashSet};

use roaring::RoaringBitmap;

use super::reader::{RECORD_HEADER, main_data};
use crate::postgres::relations::Relation;

/// The resource managers whose records change files without naming blocks.
const STORAGE: u8 = 2;
const DATABASE: u8 = 4;
const STORAGE_CREATE: u8 = 0x10;
const STORAGE_TRUNCATE: u8 = 0x20;
const LAST_BLOCK_ID: u8 = 32;
/// The flags of a block's header. Those of the main fork are none.
const FORK: u8 = 0x0f;
const HAS_IMAGE: u8 = 0x10;
const SAME_RELATION: u8 = 0x80;
/// The flags of an image's header.
const HAS_HOLE: u8 = 0x01;
const COMPRESSED: u8 = 0x1c;

#[derive(Default)]
pub struct Changes {
    relations: HashMap<Relation, Pages>,
    /// Those that were created, moved or dropped.
    databases: HashSet<u32>,
}

#[derive(Default)]
struct Pages {
    written: RoaringBitmap,
    /// The fewest that the relation has had. It may have grown again by pages that no record names.
    shortest: Option<u32>,
}

impl Changes {
    /// Tells of each page of a relation, by its number, whether it may have changed.
    pub fn of(&self, relation: Relation) -> impl Fn(u64) -> bool {
        let (is_new, pages) =
            (self.databases.contains(&relation.database), self.relations.get(&relation));
        move |page| {
            let page = u32::try_from(page).unwrap_or(u32::MAX);
            is_new
                || pages.is_some_and(|Pages { written, shortest }| {
                    written.contains(page) || shortest.is_some_and(|count| page >= count)
                })
        }
    }

    /// Takes the first bytes of a record. `None` if that is not laid out as expected.
    pub fn add(&mut self, record: &[u8]) -> Option<()> {
        let (header, mut rest) = record.split_first_chunk::<RECORD_HEADER>()?;
        let (length, mut payload, mut relation) = (number(&mut &header[..])? as usize, 0, None);
        while record.len() - rest.len() + payload < length {
            match take(&mut rest)? {
                [..=LAST_BLOCK_ID] => {
                    let [flags] = take(&mut rest)?;
                    payload += usize::from(u16::from_ne_bytes(take(&mut rest)?));
                    if flags & HAS_IMAGE != 0 {
                        let [low, high, _, _, image] = take(&mut rest)?;
                        payload += usize::from(u16::from_ne_bytes([low, high]));
                        if image & HAS_HOLE != 0 && image & COMPRESSED != 0 {
                            take::<2>(&mut rest)?;
                        }
                    }
                    if flags & SAME_RELATION == 0 {
                        relation = Some(locator(&mut rest)?);
                    }
                    let block = number(&mut rest)?;
                    if flags & FORK == 0 {
                        self.relations.entry(relation?).or_default().written.insert(block);
                    }
                }
                [252] => drop(take::<4>(&mut rest)?),
                [253] => drop(take::<2>(&mut rest)?),
                [254] => payload += number(&mut rest)? as usize,
                [255] => payload += usize::from(take::<1>(&mut rest)?[0]),
                _ => return None,
            }
        }
        (record.len() - rest.len() + payload == length).then_some(())?;

        let data = &mut main_data(record).unwrap_or_default();
        let (relation, count) = match (header[17], header[16] & 0xf0) {
            (STORAGE, STORAGE_CREATE) => (locator(data)?, 0),
            (STORAGE, STORAGE_TRUNCATE) => {
                let count = number(data)?;
                (locator(data)?, count)
            }
            (STORAGE, _) => return None,
            (DATABASE, _) => return number(data).map(|oid| self.databases.extend([oid])),
            _ => return Some(()),
        };
        let shortest = &mut self.relations.entry(relation).or_default().shortest;
        *shortest = Some(shortest.unwrap_or(count).min(count));
        Some(())
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn number(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_ne_bytes)
}

fn locator(bytes: &mut &[u8]) -> Option<Relation> {
    let _tablespace = number(bytes)?;
    Some(Relation { database: number(bytes)?, node: number(bytes)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(values: &[u32]) -> Vec<u8> {
        values.iter().flat_map(|value| value.to_ne_bytes()).collect()
    }

    fn record(kind: [u8; 2], headers: &[&[u8]], payload: &[u8]) -> Vec<u8> {
        let mut record = [&[0; RECORD_HEADER][..], &headers.concat(), payload].concat();
        let length = record.len() as u32;
        record[..4].copy_from_slice(&length.to_ne_bytes());
        [record[17], record[16]] = kind;
        record
    }

    fn with_data(kind: [u8; 2], values: &[u32]) -> Vec<u8> {
        record(kind, &[&[255, 4 * values.len() as u8]], &numbers(values))
    }

    /// A compressed image of the page 3, data for the page 6, and a page of the visibility map.
    fn update() -> Vec<u8> {
        let [four, two] = [4u16, 2].map(u16::to_ne_bytes);
        let image = [&[0, HAS_IMAGE, 0, 0][..], &four, &[9, 9, HAS_HOLE | 0x08, 9, 9]].concat();
        let same = |id, fork| [&[id, SAME_RELATION | fork][..], &two].concat();
        let (first, second, third) = (numbers(&[1663, 5, 70, 3]), numbers(&[6]), numbers(&[0]));
        let headers = [&*image, &first, &same(1, 0), &second, &same(2, 2), &third, &[253, 9, 9]];
        record([10, 0x20], &headers, &[1; 8])
    }

    fn changed(records: &[Vec<u8>], database: u32, node: u32) -> Vec<u64> {
        let mut changes = Changes::default();
        records.iter().for_each(|record| changes.add(record).unwrap());
        let has_changed = changes.of(Relation { database, node });
        (0..8).filter(|page| has_changed(*page)).collect()
    }

    #[test]
    fn a_record_changes_the_blocks_of_the_main_fork_that_it_names() {
        assert_eq!(changed(&[update()], 5, 70), [3, 6]);
        assert!(changed(&[update()], 5, 71).is_empty() && changed(&[update()], 6, 70).is_empty());
    }

    #[test]
    fn all_is_changed_after_a_truncation_and_in_a_new_relation_or_database() {
        let truncate = |count| with_data([STORAGE, STORAGE_TRUNCATE], &[count, 1663, 5, 70, 7]);
        assert_eq!(changed(&[truncate(5), update(), truncate(7)], 5, 70), [3, 5, 6, 7]);
        let create = with_data([STORAGE, STORAGE_CREATE], &[1663, 5, 70, 0]);
        assert_eq!(changed(&[create], 5, 70).len(), 8);
        let copy = [with_data([DATABASE, 0], &[9, 1663, 5, 1663])];
        assert_eq!([9, 5].map(|database| changed(&copy, database, 70).len()), [8, 0]);
    }

    #[test]
    fn fuzzed_records_are_taken_only_if_their_lengths_add_up() {
        holdfast_fuzz::bytes(&[update()], |record| {
            Changes::default().add(record)?;
            let mut longer = record.to_vec();
            let length = number(&mut &*record)?;
            longer[..4].copy_from_slice(&length.checked_add(1)?.to_ne_bytes());
            assert_eq!(Changes::default().add(&longer), None);
            Some(())
        });
    }
}
