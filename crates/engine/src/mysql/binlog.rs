//! The few parts of the binary log's format that tell where each transaction is, and which.

use anyhow::{Context, Result, ensure};

use super::gtid::{GtidSet, Uuid};

pub const MAGIC: &[u8] = b"\xfebin";
pub const HEADER_BYTES: usize = 19;
/// Enough of an event for [`Event::read`].
pub const PEEK_BYTES: usize = 96;
const FLAGS_AT: usize = 17;
const CHECKSUM_BYTES: usize = 4;
/// Those that a server gives out.
const GTID_NUMBERS: std::ops::Range<u64> = 1..1 << 63;
const DAMAGED: &str = "the binary log is damaged";
const TAGGED: &str = "the binary log has a tagged GTID, which cannot be archived";

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Says how to read the events after it.
    Format,
    /// Lists the transactions in the earlier files.
    Previous,
    Transaction {
        server: Uuid,
        number: u64,
        /// Its place in its file.
        sequence: u64,
        committed_at_micros: i64,
    },
    Other,
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes(&mut self, count: usize) -> Result<&[u8]> {
        self.0.split_off(..count).context(DAMAGED)
    }

    fn number(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.bytes(bytes)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn uuid(&mut self) -> Result<Uuid> {
        Ok(self.bytes(16)?.try_into()?)
    }
}

impl Event {
    /// Returns the event that `bytes` start with, and its length: for a transaction, that of all its events.
    pub fn read(bytes: &[u8]) -> Result<(Event, u64)> {
        let mut fields = Fields(bytes);
        let (_, kind, _, size, _) = (
            fields.number(4)?,
            fields.number(1)?,
            fields.number(4)?,
            fields.number(4)?,
            fields.number(6)?,
        );
        ensure!(size >= (HEADER_BYTES + CHECKSUM_BYTES) as u64 && kind != 0, DAMAGED);
        ensure!(kind != 42, TAGGED);
        let event = match kind {
            15 => Event::Format,
            33 => return Self::transaction(fields, size),
            35 => Event::Previous,
            _ => Event::Other,
        };
        Ok((event, size))
    }

    fn transaction(mut fields: Fields, size: u64) -> Result<(Event, u64)> {
        let (_, server, number) = (fields.number(1)?, fields.uuid()?, fields.number(8)?);
        ensure!(GTID_NUMBERS.contains(&number), DAMAGED);
        fields.bytes(9)?;
        let sequence = fields.number(8)?;
        // On a replica, the time on the server that first committed it follows the replica's own.
        let own_time = fields.number(7)?;
        let time = if own_time >> 55 == 1 { fields.number(7)? } else { own_time };
        let length = match fields.number(1)? {
            252 => fields.number(2)?,
            253 => fields.number(3)?,
            254 => fields.number(8)?,
            short => short,
        };
        ensure!(length >= size && length < 1 << 48, DAMAGED);
        let committed_at_micros = time.try_into()?;
        Ok((Event::Transaction { server, number, sequence, committed_at_micros }, length))
    }
}

/// The set in a whole [`Event::Previous`].
pub fn previous(event: &[u8]) -> Result<GtidSet> {
    let (mut fields, mut set) = (Fields(event), GtidSet::default());
    fields.bytes(HEADER_BYTES)?;
    let servers = fields.number(8)?;
    ensure!(servers >> 56 == 0, TAGGED);
    for _ in 0..servers {
        let server = fields.uuid()?;
        for _ in 0..fields.number(8)? {
            set.add_range(server, "", fields.number(8)?..fields.number(8)?);
        }
    }
    Ok(set)
}

/// What must come before the transactions in a relay log: their format, and an empty [`Event::Previous`].
pub fn preamble(format: &[u8]) -> Vec<u8> {
    const IGNORABLE: u16 = 0x80;
    let size = (HEADER_BYTES + 8 + CHECKSUM_BYTES) as u32;
    let previous = [
        &[0; 4][..],
        &[35],
        &1u32.to_le_bytes(),
        &size.to_le_bytes(),
        &[0; 4],
        &IGNORABLE.to_le_bytes(),
        &[0; 8],
    ]
    .concat();
    [format, &previous, &crc32fast::hash(&previous).to_le_bytes()].concat()
}

/// Clears the mark of a file that is being written from an [`Event::Format`]. Its checksum leaves that out.
pub fn mark_closed(format: &mut [u8]) {
    if let Some(flags) = format.get_mut(FLAGS_AT) {
        *flags &= !1;
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn event(kind: u8, body: &[u8]) -> Vec<u8> {
        let size = (HEADER_BYTES + body.len() + CHECKSUM_BYTES) as u32;
        [&[0; 4][..], &[kind], &[0; 4], &size.to_le_bytes(), &[0; 6], body, &[0; 4]].concat()
    }

    /// The transaction `number` of the server 7, as a replica logs it, of `length` bytes in all.
    pub fn transaction(number: u64, length: usize) -> Vec<u8> {
        let times =
            [&(1u64 << 55 | 99).to_le_bytes()[..7], &(1000 * number).to_le_bytes()[..7]].concat();
        let body = [
            &[0][..],
            &[7; 16],
            &number.to_le_bytes(),
            &[0; 9],
            &(number + 10).to_le_bytes(),
            &times,
            &[254],
            &(length as u64).to_le_bytes(),
        ];
        let mut all = event(33, &body.concat());
        all.resize(length, 0xee);
        all
    }

    #[test]
    fn a_number_that_no_server_gives_out_is_damage() {
        const NUMBER_AT: usize = HEADER_BYTES + 17;
        for number in [0, 1 << 63, u64::MAX] {
            let mut damaged = transaction(3, 100);
            damaged[NUMBER_AT..][..8].copy_from_slice(&number.to_le_bytes());
            assert_eq!(Event::read(&damaged).unwrap_err().to_string(), DAMAGED);
        }
    }

    #[test]
    fn a_transaction_has_its_whole_length_and_the_time_of_its_first_commit() {
        let expected = Event::Transaction {
            server: [7; 16],
            number: 3,
            sequence: 13,
            committed_at_micros: 3000,
        };
        assert_eq!(Event::read(&transaction(3, 500)[..PEEK_BYTES]).unwrap(), (expected, 500));
        assert!(Event::read(&[0; PEEK_BYTES]).is_err());
    }
}
