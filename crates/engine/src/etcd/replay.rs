//! Replaying the log onto a snapshot without a server, into a new snapshot that has no history.
//!
//! etcd keeps each version of a key under its revision, so the work is to find the latest ones.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::etcd::Release;
use prost::Message;
use sha2::{Digest as _, Sha256};
use twox_hash::XxHash3_128;

use super::bolt::{Bucket, Reader, Writer};
use super::digest::Digest;
use super::log::Chunk;
use super::proto::{DELETE_EVENT, KeyValue, Lease};

const KEYS: &[u8] = b"key";
const LEASES: &[u8] = b"lease";
const META: &[u8] = b"meta";
const CLUSTER: &[u8] = b"cluster";
const ALARMS: &[u8] = b"alarm";
const COMPACTION_MARKS: [&[u8]; 2] = [b"finishedCompactRev", b"scheduledCompactRev"];
/// For a lease that had ended by the time that its keys were shipped.
const UNKNOWN_TTL: i64 = 60;
/// The spool is rid of overwritten versions once it has grown by half, and by at least this much.
const LEAST_GROWTH: u64 = 32 << 20;

/// A revision, `_`, and the number of the change within it. In a deletion's key, `t` follows.
type Slot = [u8; 17];

fn slot(revision: u64, change: u64) -> Slot {
    let mut slot = [b'_'; 17];
    slot[..8].copy_from_slice(&revision.to_be_bytes());
    slot[9..].copy_from_slice(&change.to_be_bytes());
    slot
}

fn revision_in(slot: &[u8]) -> Result<u64> {
    slot.first_chunk().copied().map(u64::from_be_bytes).context("a revision is damaged")
}

/// The revision of a snapshot.
pub fn revision_of(file: File) -> Result<u64> {
    Source::open(file)?.revision()
}

struct Source {
    reader: Reader,
    buckets: BTreeMap<Vec<u8>, Bucket>,
}

impl Source {
    fn open(file: File) -> Result<Self> {
        let reader = Reader::open(file)?;
        let buckets = reader.buckets()?;
        ensure!(
            [KEYS, LEASES, META].iter().all(|name| buckets.contains_key(*name)),
            "it is not a file of etcd's"
        );
        Ok(Source { reader, buckets })
    }

    fn pairs(&self, bucket: &[u8]) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut pairs = BTreeMap::new();
        self.reader.walk(&self.buckets[bucket], |key, value| {
            pairs.insert(key.into(), value.into());
            Ok(())
        })?;
        Ok(pairs)
    }

    /// A compaction may have removed the last change, if that was a deletion.
    fn revision(&self) -> Result<u64> {
        let (last, meta) = (self.reader.last_key(&self.buckets[KEYS])?, self.pairs(META)?);
        let mut slots = COMPACTION_MARKS.iter().filter_map(|mark| meta.get(*mark)).chain(&last);
        slots.try_fold(1, |highest, slot| Ok(revision_in(slot)?.max(highest)))
    }
}

struct Latest {
    slot: Slot,
    version: u64,
    lease: i64,
    hash: u128,
}

/// What a server that starts on the result must hold.
#[derive(Debug, Default, PartialEq)]
pub struct Content {
    pub digest: Digest,
    /// Those that keys are attached to.
    pub leases: Vec<Lease>,
}

pub struct Replay {
    source: Source,
    revision: u64,
    /// By the hash of the key.
    latest: HashMap<u128, Latest>,
    /// The snapshot's, as its bucket has them, and the TTLs of the log's.
    leases: BTreeMap<Vec<u8>, Vec<u8>>,
    later_leases: HashMap<i64, i64>,
    /// The log's new versions: each a slot, a length and a pair.
    spool: BufWriter<File>,
    /// Its size when it last held only the latest ones.
    thinned_size: u64,
}

impl Replay {
    /// Reads all of the snapshot. The log passes through the same folder.
    pub fn open(snapshot: &Path) -> Result<Self> {
        let source = Source::open(File::open(snapshot)?)?;
        let mut latest = HashMap::new();
        source.reader.walk(&source.buckets[KEYS], |key, value| {
            let (slot, mark) = key.split_first_chunk().context("a revision is damaged")?;
            note(
                &mut latest,
                *slot,
                &KeyValue::decode(value).context("a key is damaged")?,
                !mark.is_empty(),
            );
            Ok(())
        })?;
        let spool = BufWriter::new(tempfile::tempfile_in(snapshot.parent().unwrap_or(snapshot))?);
        Ok(Replay {
            revision: source.revision()?,
            leases: source.pairs(LEASES)?,
            later_leases: HashMap::new(),
            thinned_size: 0,
            source,
            latest,
            spool,
        })
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The minor version that its cluster had agreed on.
    pub fn release(&self) -> Result<Option<Release>> {
        let has_cluster = self.source.buckets.contains_key(CLUSTER);
        let pairs =
            has_cluster.then(|| self.source.pairs(CLUSTER)).transpose()?.unwrap_or_default();
        Ok(pairs
            .get(&b"clusterVersion"[..])
            .and_then(|text| str::from_utf8(text).ok()?.parse().ok()))
    }

    pub fn content(&self) -> Result<Content> {
        let digest =
            self.latest.values().map(|latest| latest.hash).fold(Digest::default(), Digest::add);
        let ids: BTreeSet<_> =
            self.latest.values().map(|latest| latest.lease).filter(|id| *id != 0).collect();
        let lease =
            |id: i64| match (self.later_leases.get(&id), self.leases.get(&id.to_be_bytes()[..])) {
                (None, Some(stored)) => Lease::decode(&stored[..]).context("a lease is damaged"),
                (ttl, _) => Ok(Lease { id, ttl: ttl.copied().unwrap_or(UNKNOWN_TTL) }),
            };
        Ok(Content { digest, leases: ids.into_iter().map(lease).collect::<Result<_>>()? })
    }

    /// Fails unless each change follows from the data so far.
    pub fn apply(&mut self, chunk: Chunk) -> Result<()> {
        self.later_leases.extend(chunk.leases.iter().map(|lease| (lease.id, lease.ttl)));
        for change in chunk.changes {
            self.revision += 1;
            ensure!(change.revision == self.revision, "the log lacks revision {}", self.revision);
            for (number, event) in (0..).zip(change.events) {
                let (pair, deleted) = (event.pair.unwrap_or_default(), event.kind == DELETE_EVENT);
                let slot = slot(self.revision, number);
                let before = note(&mut self.latest, slot, &pair, deleted);
                let follows = if deleted { before > 0 } else { pair.version == before + 1 };
                ensure!(
                    follows,
                    "revision {} of the log does not follow from the backup",
                    self.revision
                );
                if !deleted {
                    self.spool.write_all(&spooled(&slot, &pair.encode_to_vec())?)?;
                }
            }
        }
        if self.spool.stream_position()?
            > self.thinned_size + LEAST_GROWTH.max(self.thinned_size / 2)
        {
            self.thin()?;
        }
        Ok(())
    }

    /// Drops what later changes have replaced, so that a long log needs no more room than its data.
    fn thin(&mut self) -> Result<()> {
        let wanted: HashSet<Slot> = self.latest.values().map(|latest| latest.slot).collect();
        let attached: HashSet<i64> = self.latest.values().map(|latest| latest.lease).collect();
        self.later_leases.retain(|id, _| attached.contains(id));
        self.spool.rewind()?;
        let (file, mut size) = (self.spool.get_ref(), 0);
        read_spool(file, |slot, pair| {
            if wanted.contains(slot) {
                let entry = spooled(slot, pair)?;
                file.write_all_at(&entry, size)?;
                size += entry.len() as u64;
            }
            Ok(())
        })?;
        file.set_len(size)?;
        self.thinned_size = self.spool.seek(SeekFrom::End(0))?;
        Ok(())
    }

    /// Writes a snapshot that is at `revision`, and is compacted up to there.
    pub fn write(mut self, target: &Path, revision: u64) -> Result<()> {
        let attached = self.content()?.leases;
        let wanted: HashSet<Slot> = self.latest.drain().map(|(_, latest)| latest.slot).collect();
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(target)?;
        let (Source { reader, buckets }, mut writer) = (&self.source, Writer::new(file)?);
        for (name, bucket) in buckets {
            let pairs = match &name[..] {
                KEYS => {
                    let mut keep = |slot: &[u8], pair: &[u8]| {
                        if wanted.contains(slot) { writer.put(slot, pair) } else { Ok(()) }
                    };
                    reader.walk(bucket, &mut keep)?;
                    self.spool.rewind()?;
                    read_spool(self.spool.get_ref(), keep)?;
                    // etcdutl raises a revision from the last entry, whatever the marks say.
                    if wanted.iter().all(|kept| *kept < slot(revision, 0)) {
                        writer.put(&slot(revision, 0), &[])?;
                    }
                    BTreeMap::new()
                }
                // The log does not tell when a lease ended, so one of its own is kept only with a key.
                LEASES => std::mem::take(&mut self.leases)
                    .into_iter()
                    .chain(attached.iter().map(stored_lease))
                    .collect(),
                META => {
                    let marks =
                        COMPACTION_MARKS.map(|mark| (mark.into(), slot(revision, 0).into()));
                    self.source.pairs(META)?.into_iter().chain(marks).collect()
                }
                // They name members that the new cluster does not have.
                ALARMS => BTreeMap::new(),
                _ => self.source.pairs(name)?,
            };
            pairs.iter().try_for_each(|(key, value)| writer.put(key, value))?;
            writer.end_bucket(name)?;
        }
        append_hash(writer.finish()?)
    }
}

/// Returns the version that the key had before, or 0.
fn note(latest: &mut HashMap<u128, Latest>, slot: Slot, pair: &KeyValue, deleted: bool) -> u64 {
    let key = XxHash3_128::oneshot(&pair.key);
    // etcdutl raises a revision with an entry that has no key.
    let before = match deleted || pair.key.is_empty() {
        true => latest.remove(&key),
        false => latest.insert(
            key,
            Latest { slot, version: pair.version, lease: pair.lease, hash: Digest::hash(pair) },
        ),
    };
    before.map_or(0, |before| before.version)
}

fn stored_lease(lease: &Lease) -> (Vec<u8>, Vec<u8>) {
    (lease.id.to_be_bytes().into(), lease.encode_to_vec())
}

fn spooled(slot: &[u8], pair: &[u8]) -> Result<Vec<u8>> {
    Ok([slot, &u32::try_from(pair.len())?.to_be_bytes(), pair].concat())
}

fn read_spool(spool: &File, mut take: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
    let (mut spool, mut slot, mut length, mut pair) =
        (BufReader::new(spool), [0; 17], [0; 4], Vec::new());
    while !spool.fill_buf()?.is_empty() {
        spool.read_exact(&mut slot)?;
        spool.read_exact(&mut length)?;
        pair.resize(u32::from_be_bytes(length) as usize, 0);
        spool.read_exact(&mut pair)?;
        take(&slot, &pair)?;
    }
    Ok(())
}

fn append_hash(mut file: File) -> Result<()> {
    file.rewind()?;
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(file.write_all(&hasher.finalize())?),
            count => hasher.update(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::log::Change;
    use super::super::proto::Event;
    use super::*;

    fn write_empty(snapshot: &Path) {
        let mut writer = Writer::new(File::create(snapshot).unwrap()).unwrap();
        [KEYS, LEASES, META].iter().for_each(|name| writer.end_bucket(name).unwrap());
        writer.finish().unwrap();
    }

    #[test]
    fn a_long_log_takes_little_room_and_leaves_only_the_leases_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let [empty, result] = ["empty", "result"].map(|name| folder.path().join(name));
        write_empty(&empty);

        let mut replay = Replay::open(&empty).unwrap();
        for number in 0..100u64 {
            let (revision, lease) = (number + 2, number as i64 + 1);
            let (key, version) = if number == 0 { ("once", 1) } else { ("often", number) };
            let pair = KeyValue {
                key: key.into(),
                value: vec![7; 1 << 20].into(),
                version,
                lease,
                ..Default::default()
            };
            let changes = vec![Change {
                revision,
                events: vec![Event { kind: 0, pair: Some(pair) }],
                ..Default::default()
            }];
            replay.apply(Chunk { changes, leases: vec![Lease { id: lease, ttl: 9 }] }).unwrap();
            assert!(replay.spool.get_ref().metadata().unwrap().len() < LEAST_GROWTH + (3 << 20));
        }
        let content = replay.content().unwrap();
        replay.write(&result, 5000).unwrap();

        let written = Replay::open(&result).unwrap();
        assert_eq!((written.content().unwrap(), written.leases.len()), (content, 2));
        let last = written.source.reader.last_key(&written.source.buckets[KEYS]).unwrap();
        assert_eq!(last.unwrap(), slot(5000, 0));
    }

    #[test]
    fn fuzzed_chunks_that_apply_give_a_snapshot_of_the_same_content() {
        let folder = tempfile::tempdir().unwrap();
        write_empty(&folder.path().join("empty"));
        let change = |revision, kind| {
            let pair = KeyValue {
                key: "k".into(),
                value: "v".into(),
                version: 1,
                lease: 5,
                ..Default::default()
            };
            Change {
                revision,
                events: vec![Event { kind, pair: Some(pair) }],
                ..Default::default()
            }
        };
        let changes = vec![change(2, 0), change(3, 1), change(4, 0)];
        let sample = Chunk { changes, leases: vec![Lease { id: 5, ttl: 9 }] }.encode_to_vec();
        holdfast_fuzz::bytes(&[sample], move |content| {
            let [empty, result] = ["empty", "result"].map(|name| folder.path().join(name));
            let (chunk, mut replay) = (Chunk::decode(content).ok()?, Replay::open(&empty).unwrap());
            replay.apply(chunk).ok()?;
            let content = replay.content().ok()?;
            replay.write(&result, 5000).ok()?;
            assert_eq!(Replay::open(&result).unwrap().content().unwrap(), content);
            Some(())
        });
    }
}
