//! Room that is held back on the volume, so that a server can start once that is full.
//!
//! A server that cannot start cannot apply or drop its log either, and nobody can delete data in it.

use std::fs::{File, OpenOptions};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use holdfast_api::names::path;
use holdfast_api::names::path::STATE_FILE;
use nix::fcntl::posix_fallocate;

use crate::files::{self, Room};

const FILE: &str = "holdfast.start-reserve";
const MIB: u64 = 1 << 20;
/// A segment of PostgreSQL's WAL, or MySQL's temporary tablespace, and a little more.
const ONE_START: u64 = 20 * MIB;
/// The share of a volume from which it is, or is about to be, reported as full.
const PRESSED_PERCENT: std::ops::Range<u64> = 75..80;
const PERIOD: Duration = Duration::from_secs(5);

fn full_size(room: &Room) -> u64 {
    (room.capacity / 24).clamp(ONE_START, 256 * MIB)
}

/// What stays held back when a server starts. The first start on a full volume may not be the last.
fn after_start(room: &Room, held: u64) -> u64 {
    match room.free < full_size(room) {
        true => held.saturating_sub(ONE_START).min(held / 2),
        false => held,
    }
}

/// What is held back beside a running server. It never takes the last room, or raises an alarm.
fn while_running(room: &Room, held: u64) -> u64 {
    let (size, used) = (full_size(room), room.capacity.saturating_sub(room.free));
    let (more, percent) = (size.saturating_sub(held), room.capacity / 100);
    let alarms =
        used < PRESSED_PERCENT.end * percent && used + more >= PRESSED_PERCENT.start * percent;
    if room.free < more + 2 * size || alarms { held } else { held + more }
}

pub struct Reserve(PathBuf);

impl Reserve {
    /// That of this pod's volume, if it is an instance's.
    fn of_pod() -> Option<Self> {
        let volume = Path::new(path::VOLUME);
        volume.join(STATE_FILE).exists().then(|| Reserve(volume.into()))
    }

    fn held(&self) -> u64 {
        self.0.join(FILE).metadata().map_or(0, |found| found.len())
    }

    fn open(&self) -> Result<File> {
        Ok(OpenOptions::new().write(true).create(true).truncate(false).open(self.0.join(FILE))?)
    }

    fn shrink_to(&self, bytes: u64) -> Result<()> {
        let file = self.open()?;
        file.set_len(bytes)?;
        // Some file systems hand out freed blocks only once that is in their journal.
        Ok(file.sync_all()?)
    }

    fn make_room(&self, room: &Room) -> Result<()> {
        let (held, kept) = (self.held(), after_start(room, self.held()));
        if kept < held {
            tracing::warn!("the volume is full, so some of its reserve is given up for the start");
            self.shrink_to(kept)
        } else if room.free < ONE_START && self.0.join("diverged").exists() {
            tracing::warn!("the volume is full, so the diverged log is removed for the start");
            files::remove(&self.0.join("diverged"))
        } else {
            Ok(())
        }
    }

    fn fill(&self, room: &Room) -> Result<()> {
        let (held, wanted) = (self.held(), while_running(room, self.held()));
        if wanted > held {
            posix_fallocate(self.open()?, held.try_into()?, (wanted - held).try_into()?)?;
        }
        Ok(())
    }
}

/// Makes room for a server that is being started, and then keeps the reserve until this is dropped.
pub struct Keeper {
    _running: mpsc::Sender<()>,
}

impl Keeper {
    /// It has a thread of its own, since a sick disk must not hold up the agent.
    pub fn start() -> Self {
        let (running, ended) = mpsc::channel();
        std::thread::spawn(move || {
            let Some(reserve) = Reserve::of_pod() else { return };
            let keep = || {
                reserve.make_room(&files::room(&reserve.0)?)?;
                loop {
                    reserve.fill(&files::room(&reserve.0)?)?;
                    if ended.recv_timeout(PERIOD) != Err(RecvTimeoutError::Timeout) {
                        return anyhow::Ok(());
                    }
                }
            };
            if let Err(error) = keep() {
                tracing::warn!("cannot hold back room for the server's next start: {error:#}");
            }
        });
        Keeper { _running: running }
    }
}

/// Frees room for one of the small files that are written before a start. Returns whether it did.
pub fn spare_for(file: &Path) -> bool {
    let reserve = Reserve::of_pod().filter(|one| file.starts_with(&one.0) && one.held() > 0);
    reserve.is_some_and(|one| one.shrink_to(one.held().saturating_sub(MIB)).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(capacity: u64, free: u64) -> Room {
        Room { capacity: capacity * MIB, free: free * MIB }
    }

    #[test]
    fn a_full_volume_gets_room_for_several_starts_and_a_roomy_one_keeps_its_reserve() {
        let left = std::iter::successors(Some(256 * MIB), |held| {
            (*held > 0).then(|| after_start(&room(10_000, 0), *held))
        });
        assert_eq!(Vec::from_iter(left.map(|held| held / MIB)), [256, 128, 64, 32, 12, 0]);
        assert_eq!(after_start(&room(10_000, 300), 256 * MIB), 256 * MIB);
    }

    #[test]
    fn the_reserve_takes_neither_the_last_room_nor_a_volume_into_pressure() {
        let held = |capacity, free| while_running(&room(capacity, free), 0) / MIB;
        assert_eq!([held(236, 150), held(236, 70), held(236, 40)], [20, 0, 0]);
        assert_eq!([500, 260, 180, 100].map(|free| held(960, free)), [40, 0, 40, 0]);
    }

    #[test]
    fn it_is_taken_given_up_and_taken_again_and_a_volume_without_one_drops_its_diverged_log() {
        let volume = tempfile::TempDir::new().unwrap();
        let (reserve, diverged) = (Reserve(volume.path().into()), volume.path().join("diverged"));
        std::fs::create_dir(&diverged).unwrap();
        for _ in 0..2 {
            reserve.fill(&room(236, 150)).unwrap();
            assert_eq!(reserve.held(), ONE_START);
            reserve.make_room(&room(236, 0)).unwrap();
            assert!(reserve.held() == 0 && diverged.exists());
        }
        reserve.make_room(&room(236, 0)).unwrap();
        assert!(!diverged.exists());
    }
}
