//! Adding to the log of a running standby, as its own receiver would.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use holdfast_plan::recovery::History;

use super::Wal;

impl Wal {
    /// The server finds it when it next looks, also in a segment that is not full. Each byte goes to
    /// the file of the timeline that wrote it, which is the one that the server sends on.
    pub fn append(&self, history: &History, mut offset: u64, mut content: &[u8]) -> Result<()> {
        while !content.is_empty() {
            let (segment, epoch) = (self.segment_around(offset), history.writer_before(offset + 1));
            let path = self.folder.join(self.segment_name(epoch, offset));
            if !path.try_exists()? {
                self.begin_segment(&history.of(epoch), offset, &path)?;
            }
            let end = segment.end.min(history.shares(epoch).unwrap_or(u64::MAX));
            let (here, rest) = content.split_at(content.len().min((end - offset).try_into()?));
            let file = OpenOptions::new().write(true).open(&path)?;
            file.write_all_at(here, offset - segment.start).context("cannot write the log")?;
            file.sync_data()?;
            (offset, content) = (offset + here.len() as u64, rest);
        }
        Ok(())
    }

    /// A timeline's first segment starts as a copy of its ancestor's, up to `offset`.
    fn begin_segment(&self, history: &History, offset: u64, path: &Path) -> Result<()> {
        let (partial, known) = (self.folder.join("holdfast.partial"), offset % self.segment_size);
        let mut file = File::create(&partial)?;
        if known > 0 {
            let earlier =
                self.folder.join(self.segment_name(history.writer_before(offset), offset));
            let earlier =
                File::open(earlier).context("the log lacks the start of its last segment")?;
            std::io::copy(&mut earlier.take(known), &mut file)?;
        }
        file.set_len(self.segment_size)?;
        file.sync_all()?;
        std::fs::rename(partial, path)?;
        Ok(File::open(&self.folder)?.sync_all()?)
    }
}

#[cfg(test)]
mod tests {
    use holdfast_api::protocol::record::Position;

    use super::*;

    #[test]
    fn what_comes_before_a_fork_is_in_the_files_of_both_timelines() {
        const SEGMENT: u64 = 1 << 20;
        let folder = tempfile::tempdir().unwrap();
        let wal = Wal::new(folder.path().into(), SEGMENT, 8192).unwrap();
        wal.append(&History { epoch: 1, forks: Vec::new() }, SEGMENT, b"ab").unwrap();
        let history = History { epoch: 3, forks: vec![Position { epoch: 1, offset: SEGMENT + 4 }] };
        wal.append(&history, SEGMENT + 2, b"cdef").unwrap();
        let start = |epoch| {
            std::fs::read(wal.folder.join(wal.segment_name(epoch, SEGMENT))).unwrap()[..7].to_vec()
        };
        assert_eq!([start(1), start(3)], [b"abcd\0\0\0", b"abcdef\0"]);
    }
}
