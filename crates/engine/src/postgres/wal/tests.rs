//! Torn and recycled logs, which a real server is hard to make leave on demand. Every failover in
//! the end-to-end tests also compares this reader's answer with the server's.

use tempfile::TempDir;

use super::reader::{CHECKSUM_AT, RECORD_HEADER};
use super::*;

const SEGMENT: u64 = 1 << 20;
const PAGE: u64 = 8192;

/// A log that starts at the second segment.
#[derive(Clone)]
struct Log {
    bytes: Vec<u8>,
    previous: u64,
}

impl Log {
    fn new() -> Self {
        Log { bytes: Vec::new(), previous: 0 }
    }

    fn end(&self) -> u64 {
        SEGMENT + self.bytes.len() as u64
    }

    fn begin_page(&mut self, missing: usize) {
        let at = self.end();
        if at.is_multiple_of(PAGE) {
            let mut header = vec![0; if at.is_multiple_of(SEGMENT) { 40 } else { 24 }];
            header[2] = u8::from(missing > 0);
            header[8..16].copy_from_slice(&at.to_ne_bytes());
            header[16..20].copy_from_slice(&(missing as u32).to_ne_bytes());
            self.bytes.extend(header);
        }
    }

    fn add(&mut self, body: usize) -> u64 {
        self.add_record(vec![7; RECORD_HEADER + body])
    }

    fn add_record(&mut self, mut record: Vec<u8>) -> u64 {
        self.begin_page(0);
        let length = record.len() as u32;
        record[..4].copy_from_slice(&length.to_ne_bytes());
        record[8..16].copy_from_slice(&self.previous.to_ne_bytes());
        let checksum =
            crc32c::crc32c_append(crc32c::crc32c(&record[RECORD_HEADER..]), &record[..CHECKSUM_AT]);
        record[CHECKSUM_AT..RECORD_HEADER].copy_from_slice(&checksum.to_ne_bytes());
        self.previous = self.end();
        for (done, byte) in record.iter().enumerate() {
            self.begin_page(record.len() - done);
            self.bytes.push(*byte);
        }
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        self.end()
    }

    fn save(&self, wal: &Wal, timeline: Epoch) {
        for (number, content) in self.bytes.chunks(SEGMENT as usize).enumerate() {
            let mut content = content.to_vec();
            content.resize(SEGMENT as usize, 0);
            std::fs::write(
                wal.folder.join(wal.segment_name(timeline, (number as u64 + 1) * SEGMENT)),
                content,
            )
            .unwrap();
        }
    }
}

fn wal() -> (TempDir, Wal) {
    let folder = TempDir::new().unwrap();
    let wal = Wal::new(folder.path().into(), SEGMENT, PAGE).unwrap();
    (folder, wal)
}

fn end(wal: &Wal, replayed: Option<u64>) -> (Epoch, u64) {
    let end = wal.durable_end(Position { epoch: 1, offset: SEGMENT }, replayed).unwrap();
    (end.epoch, end.offset)
}

#[test]
fn a_tablespace_loses_its_location_wherever_a_page_or_a_segment_divides_its_record() {
    let log_with = |padding: usize, location: &[u8]| {
        let mut log = Log::new();
        while log.end() < 2 * SEGMENT - PAGE {
            log.add(4000);
        }
        log.add((2 * SEGMENT - log.end()) as usize - RECORD_HEADER - padding);
        let mut record = [&[0; RECORD_HEADER][..], &[255, 12, 1, 2, 3, 4], location].concat();
        record[17] = 5;
        log.add_record(record);
        log.add(10);
        log
    };
    for padding in (0..=48).step_by(8) {
        let ((_folder, wal), (_other, expected), scratch) = (wal(), wal(), TempDir::new().unwrap());
        let log = log_with(padding, b"/data/a\0");
        log.save(&wal, 1);
        log_with(padding, b"\0data/a\0").save(&expected, 1);
        let history = History { epoch: 1, forks: Vec::new() };
        wal.confine_tablespaces(&history, SEGMENT, log.end(), scratch.path()).unwrap();
        for name in files::list(&expected.folder).unwrap() {
            let [found, wanted] =
                [&wal, &expected].map(|one| std::fs::read(one.folder.join(&name)).unwrap());
            assert!(
                found == wanted,
                "{name} differs, with {padding} bytes before the segment's end"
            );
        }
    }
}

#[test]
fn records_are_followed_across_pages_and_segments() {
    let (_folder, wal) = wal();
    let mut log = Log::new();
    let ends = [8120, 0, 5, 20_000, 1_200_000, 3].map(|body| log.add(body));
    log.save(&wal, 1);
    for replayed in ends.map(Some).into_iter().chain([None]) {
        assert_eq!(end(&wal, replayed), (1, ends[5]));
    }
}

#[test]
fn a_torn_record_and_all_after_it_are_no_part_of_the_log() {
    let (_folder, wal) = wal();
    let mut log = Log::new();
    let ends = [100, 30_000, 100].map(|body| log.add(body));
    log.bytes[20_000] ^= 1;
    log.save(&wal, 1);
    assert_eq!(end(&wal, None), (1, ends[0]));
}

#[test]
fn an_old_record_in_a_recycled_segment_is_no_part_of_the_log() {
    let (_folder, wal) = wal();
    let mut log = Log::new();
    let ends = [100, 100].map(|body| log.add(body));
    log.previous -= SEGMENT;
    log.add(100);
    log.save(&wal, 1);
    assert_eq!([None, Some(ends[1])].map(|replayed| end(&wal, replayed)), [(1, ends[1]); 2]);
}

#[test]
fn a_timeline_counts_once_it_holds_a_record() {
    let (_folder, wal) = wal();
    let mut old = Log::new();
    let fork = old.add(100);
    let mut new = old.clone();
    new.save(&wal, 3);
    let diverged = old.add(5000);
    old.save(&wal, 1);
    std::fs::write(wal.history_file(2), "# skipped\n").unwrap();
    std::fs::write(wal.history_file(3), format!("1\t{}\tno target\n", format_lsn(fork))).unwrap();
    assert_eq!(end(&wal, Some(diverged)), (1, diverged));

    let marker = new.add(10);
    new.save(&wal, 3);
    assert_eq!(end(&wal, Some(fork)), (3, marker));
}

#[test]
fn a_log_without_its_checkpoint_is_an_error() {
    let (_folder, wal) = wal();
    assert!(wal.durable_end(Position { epoch: 1, offset: SEGMENT }, None).is_err());
}

#[test]
fn fuzzed_segments_end_inside_themselves() {
    let ((folder, wal), mut log) = (wal(), Log::new());
    let ends = [30, 8200, 5].map(|body| log.add(body));
    log.bytes.resize(2 * PAGE as usize, 0);
    holdfast_fuzz::bytes(&[log.bytes], move |content| {
        std::fs::write(folder.path().join(wal.segment_name(1, SEGMENT)), content).unwrap();
        let reached = Reader::new(&wal, 1).skip_continuation(SEGMENT + PAGE).unwrap();
        assert!(reached.is_none_or(|end| end <= SEGMENT + content.len() as u64));
        let end = wal.durable_end(Position { epoch: 1, offset: SEGMENT }, Some(ends[0])).ok()?;
        assert!(end.offset == ends[0] || end.offset <= SEGMENT + content.len() as u64);
        Some(())
    });
}

#[test]
fn fuzzed_histories_hold_positions_that_survive_printing() {
    let (folder, wal) = wal();
    holdfast_fuzz::text(&["1\t0/100028\tfailover\n\n2\tA/FFFFFFF8\tx\n"], move |text| {
        std::fs::write(folder.path().join("00000003.history"), text).unwrap();
        for fork in wal.history(3).unwrap() {
            assert_eq!(parse_lsn(&format_lsn(fork.offset)).unwrap(), fork.offset);
        }
        wal.last_timeline(1).ok().map(|last| assert_eq!(last.epoch, 1))
    });
}
