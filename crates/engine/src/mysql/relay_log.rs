//! Making a replica's relay log durable, which its server leaves to the agent.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;

pub const STEM: &str = "relay.";

#[derive(Clone)]
pub struct RelayLog {
    data: PathBuf,
    /// The kernel tells of a failed write only once, so a later sync proves nothing until the data is replaced.
    pub is_damaged: Arc<AtomicBool>,
}

impl RelayLog {
    pub fn new(data: &Path) -> Self {
        RelayLog { data: data.into(), is_damaged: Arc::default() }
    }

    /// Syncs all of it. `tail` is what the last call returned, if there was one.
    pub fn sync_from(&self, tail: Option<Tail>) -> io::Result<Option<Tail>> {
        if self.is_damaged.load(Ordering::SeqCst) {
            return Err(io::Error::other("the disk has lost a part of the relay log"));
        }
        let synced = match tail {
            Some(tail) if tail.is_last()? => tail.file.sync_data().map(|()| Some(tail)),
            _ => sync_files(&self.data),
        };
        synced.inspect_err(|error| {
            tracing::warn!("cannot sync the relay log: {error}");
            let is_loss = matches!(
                error.raw_os_error().map(Errno::from_raw),
                Some(Errno::EIO | Errno::ENOSPC)
            );
            self.is_damaged.fetch_or(is_loss, Ordering::SeqCst);
        })
    }
}

/// The file that the server writes to. Those before it are synced.
pub struct Tail {
    file: File,
    next: PathBuf,
}

impl Tail {
    /// The server purges in order, so a next file that has come and gone has taken this one along.
    fn is_last(&self) -> io::Result<bool> {
        Ok(!self.next.try_exists()? && self.file.metadata()?.nlink() > 0)
    }
}

/// Syncs every file. One that is purged meanwhile has been applied, and the applier syncs its commits.
fn sync_files(data: &Path) -> io::Result<Option<Tail>> {
    let mut numbers = Vec::<u64>::new();
    for entry in std::fs::read_dir(data)? {
        let name = entry?.file_name();
        numbers.extend(name.to_str().and_then(|name| name.strip_prefix(STEM)?.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    let (path, mut tail) = (|number: u64| data.join(format!("{STEM}{number:06}")), None);
    for number in numbers {
        match File::open(path(number)) {
            Ok(file) => {
                tail = Some(file.sync_data().map(|()| Tail { file, next: path(number + 1) })?)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    File::open(data)?.sync_all()?;
    Ok(tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_file_is_noticed_even_if_it_has_been_purged_again() {
        let data = tempfile::tempdir().unwrap();
        let file = |number| data.path().join(format!("relay.00000{number}"));
        std::fs::write(file(1), "").unwrap();
        let tail = sync_files(data.path()).unwrap().unwrap();
        assert!(tail.is_last().unwrap());
        std::fs::write(file(2), "").unwrap();
        assert!(!tail.is_last().unwrap());
        std::fs::rename(file(2), file(3)).and(std::fs::remove_file(file(1))).unwrap();
        assert!(!tail.is_last().unwrap());
        assert_eq!(sync_files(data.path()).unwrap().unwrap().next, file(4));
    }
}
