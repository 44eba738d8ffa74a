//! The content of a merged chunk: a tar stream, with the content of each single chunk as a file.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use holdfast_plan::recovery::{Chunk, Tier};

use crate::log::{self, LARGEST_CHUNK};

/// A merged chunk takes no more sources from this size on, and none that is as large. So it is about
/// as large as a full single one at the most, and a restore needs the same memory for both.
pub(crate) const FULL: usize = 2 << 20;

/// A single chunk, stored by itself or in a merged one, and its content.
pub(crate) type Bundled = (Chunk, Vec<u8>);

pub(crate) struct Bundle {
    stream: tar::Builder<Vec<u8>>,
    /// What it holds so far.
    extent: Chunk,
}

impl Bundle {
    /// An empty one, for `first` and what follows that.
    pub fn new(first: &Chunk) -> Self {
        Bundle {
            stream: tar::Builder::new(Vec::new()),
            extent: Chunk { end: first.start, ..*first },
        }
    }

    pub fn add(&mut self, source: &Chunk, members: Vec<Bundled>) -> Result<()> {
        for (member, content) in members {
            if member.end > self.extent.end {
                ensure!(member.start <= self.extent.end, "a merged chunk would have a gap");
                let mut header = tar::Header::new_ustar();
                header.set_size(content.len() as u64);
                header.set_mode(0o600);
                self.stream.append_data(&mut header, log::extent_name(&member), &content[..])?;
                self.extent.end = member.end;
            }
        }
        ensure!(self.extent.end >= source.end, "a merged chunk is shorter than its name says");
        self.extent.time = self.extent.time.max(source.time);
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.stream.get_ref().len() >= FULL
    }

    pub fn finish(self, tier: Tier) -> Result<(Chunk, Vec<u8>)> {
        Ok((Chunk { tier, ..self.extent }, self.stream.into_inner()?))
    }
}

/// The members of `merged`, in order.
pub(crate) fn unpack(merged: &Chunk, content: &mut dyn Read) -> Result<Vec<Bundled>> {
    let mut members = Vec::new();
    for entry in tar::Archive::new(content.take(LARGEST_CHUNK)).entries()?.raw(true) {
        let (mut entry, mut content) = (entry?, Vec::new());
        let extent = str::from_utf8(&entry.path_bytes()).ok().and_then(log::parse_extent);
        let Chunk { start, end, time, .. } = extent.context("it holds a file that is no chunk")?;
        entry.read_to_end(&mut content)?;
        ensure!(content.len() as u64 == entry.size(), "it is cut short");
        members.push((Chunk { start, end, time, ..*merged }, content));
    }
    Ok(members)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_bundles_give_no_more_than_they_hold() {
        let chunk = |start| Chunk { start, end: start + 2, ..Chunk::default() };
        let mut bundle = Bundle::new(&chunk(0));
        for start in [0, 2] {
            bundle.add(&chunk(start), vec![(chunk(start), b"ab".into())]).unwrap();
        }
        let (merged, sample) = bundle.finish(Tier::Final).unwrap();
        holdfast_fuzz::bytes(&[sample], move |stream| {
            let members = unpack(&merged, &mut &*stream).ok()?;
            assert!(members.iter().all(|(member, _)| member.start <= member.end));
            assert!(
                members.iter().map(|(_, content)| content.len()).sum::<usize>() <= stream.len()
            );
            Some(())
        });
    }
}
