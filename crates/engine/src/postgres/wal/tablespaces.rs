//! Editing a copy's log, so that its replay keeps new tablespaces inside the data folder.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use holdfast_plan::recovery::History;

use super::Wal;
use super::reader::{CHECKSUM_AT, RECORD_HEADER, Reader, field, main_data};

/// The location follows the tablespace's OID.
const LOCATION_AT: usize = 4;

impl Wal {
    /// Empties the location in each record from `start` to `end` that creates a tablespace. The server
    /// then makes a folder in the place of the link. `scratch` is an empty folder beside the log.
    pub fn confine_tablespaces(
        &self,
        history: &History,
        start: u64,
        end: u64,
        scratch: &Path,
    ) -> Result<()> {
        // The reader follows the files of one timeline.
        let straight = Wal { folder: scratch.into(), ..self.clone() };
        for offset in (self.segment_around(start).start..end).step_by(self.segment_size as usize) {
            let name = scratch.join(self.segment_name(history.epoch, offset));
            std::os::unix::fs::symlink(
                std::path::absolute(self.segment_in(history, offset))?,
                name,
            )?;
        }
        let (mut reader, mut at) = (Reader::new(&straight, history.epoch), start);
        while at < end {
            let record = reader.record_at(at)?.context("the log is damaged")?;
            if record.creates_tablespace {
                let places = (record.start..record.end).filter(|at| !reader.is_in_page_header(*at));
                let places =
                    places.map(|at| (self.segment_in(history, at), at % self.segment_size));
                empty_location(&Vec::from_iter(places))?;
            }
            at = record.end;
        }
        Ok(())
    }
}

/// `places` are the file and the offset of each byte of the record, and of its padding.
fn empty_location(places: &[(impl AsRef<Path>, u64)]) -> Result<()> {
    let mut record = vec![0; places.len()];
    for ((file, offset), byte) in places.iter().zip(record.chunks_mut(1)) {
        File::open(file)?.read_exact_at(byte, *offset)?;
    }
    record.truncate(u32::from_ne_bytes(field(&record, 0)) as usize);
    let data = main_data(&record).filter(|data| data.len() > LOCATION_AT);
    let location = record.len() - data.context("the log is damaged")?.len() + LOCATION_AT;
    record[location] = 0;
    let checksum =
        crc32c::crc32c_append(crc32c::crc32c(&record[RECORD_HEADER..]), &record[..CHECKSUM_AT]);
    record[CHECKSUM_AT..RECORD_HEADER].copy_from_slice(&checksum.to_ne_bytes());
    for index in (CHECKSUM_AT..RECORD_HEADER).chain([location]) {
        let (file, offset) = &places[index];
        OpenOptions::new().write(true).open(file)?.write_all_at(&record[index..=index], *offset)?;
    }
    Ok(())
}
