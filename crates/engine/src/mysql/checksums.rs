//! Testing the checksums of InnoDB's pages, as a backup reads them from its clone.

use std::fs::File;
use std::os::unix::fs::FileExt;

use holdfast_repo::Inspector;

use crate::pages::Suspects;

const PAGE_BYTES: usize = 16 << 10;
const FLAGS_AT: u64 = 54;
/// The bits of a tablespace's flags that say that its pages are compressed, or of another size.
const UNUSUAL: u32 = 0b11_1101_1110;
/// The types of the pages that were compressed or encrypted after their checksum was made.
const TRANSFORMED: std::ops::RangeInclusive<u32> = 14..=17;
const NO_CHECKSUM: u32 = 0xDEAD_BEEF;

/// `None` for a file that is no table's, or whose pages have another layout.
pub fn inspector(path: &str, file: &File, suspects: &Suspects) -> Option<Inspector> {
    let mut flags = [0; 4];
    file.read_exact_at(&mut flags, FLAGS_AT).ok()?;
    if !path.ends_with(".ibd") || u32::from_be_bytes(flags) & UNUSUAL != 0 {
        return None;
    }
    let (path, file, suspects) = (path.to_owned(), file.try_clone().ok()?, suspects.clone());
    Some(Box::new(move |offset, content| {
        let (size, mut whole) = (PAGE_BYTES as u64, [0; PAGE_BYTES]);
        for number in offset.div_ceil(size)..(offset + content.len() as u64).div_ceil(size) {
            // The rest of one may go into the backup's next part.
            let page = content[(number * size - offset) as usize..]
                .first_chunk()
                .or_else(|| file.read_exact_at(&mut whole, number * size).ok().map(|()| &whole));
            if page.is_some_and(is_damaged) {
                suspects.add(&path, number);
            }
        }
    }))
}

/// A CRC stands at both ends of its page, unlike the checksums of older algorithms.
fn is_damaged(page: &[u8; PAGE_BYTES]) -> bool {
    let word = |at: usize| u32::from_be_bytes(page.as_chunks().0[at / 4]);
    let has_crc = word(0) == word(PAGE_BYTES - 8)
        && ![0, NO_CHECKSUM].contains(&word(0))
        && !TRANSFORMED.contains(&(word(24) >> 16));
    has_crc && word(0) != crc(page)
}

fn crc(page: &[u8; PAGE_BYTES]) -> u32 {
    crc32c::crc32c(&page[4..26]) ^ crc32c::crc32c(&page[38..PAGE_BYTES - 8])
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_page_is_tested_once_wherever_the_parts_of_the_backup_meet() {
        let mut pages = [[0; PAGE_BYTES]; 4];
        for page in &mut pages[1..] {
            page[100] = 1;
            let sum = crc(page).to_be_bytes();
            page[..4].copy_from_slice(&sum);
            page[PAGE_BYTES - 8..][..4].copy_from_slice(&sum);
        }
        pages[2][PAGE_BYTES - 100] = 1;
        let (content, mut file) = (pages.as_flattened(), tempfile::tempfile().unwrap());
        file.write_all(content).unwrap();
        for cut in (0..content.len()).step_by(PAGE_BYTES / 2) {
            let suspects = Suspects::default();
            let inspect = inspector("app/t.ibd", &file, &suspects).unwrap();
            inspect(0, &content[..cut]);
            inspect(cut as u64, &content[cut..]);
            assert_eq!(Vec::from_iter(suspects.take().iter().map(|page| page.number)), [2]);
        }
    }
}
