//! The few parts of the binary log's format that tell where each transaction is, and which.

use anyhow::{Context, Result, bail, ensure};

use super::gtid::{self, Gtid, GtidSet, Tag, Uuid};

pub const MAGIC: &[u8] = b"\xfebin";
pub const HEADER_BYTES: usize = 19;
/// Enough of an event for [`Event::read`].
pub const PEEK_BYTES: usize = 160;
const FLAGS_AT: usize = 17;
const CHECKSUM_BYTES: usize = 4;
const KIND_AT: usize = 4;
const SIZE_AT: usize = 9;
const IGNORABLE: u16 = 0x80;
const BLANK: u8 = 28;
/// Those that a server gives out.
const GTID_NUMBERS: std::ops::Range<u64> = 1..1 << 63;
const DAMAGED: &str = "the binary log is damaged";

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Says how to read the events after it.
    Format,
    /// Lists the transactions in the earlier files.
    Previous,
    Transaction {
        gtid: Gtid,
        /// Its place in its file.
        sequence: u64,
        committed_at_micros: i64,
    },
    /// A transaction without a GTID, from a client of a replica.
    Stray,
    /// What a stray has been overwritten with.
    Blank,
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

    /// As the formats with tags write one. The ones at the low end of its first byte count its other bytes.
    fn packed(&mut self) -> Result<u64> {
        match self.0.first().context(DAMAGED)?.trailing_ones() as usize + 1 {
            9 => self.number(1).and_then(|_| self.number(8)),
            bytes => Ok(self.number(bytes)? >> bytes),
        }
    }

    fn tag(&mut self) -> Result<Tag> {
        let length = self.packed()?.try_into()?;
        gtid::tag(self.bytes(length)?).context(DAMAGED)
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
        let event = match kind as u8 {
            15 => Event::Format,
            BLANK => Event::Blank,
            33 | 34 => return Self::transaction(fields, size, kind == 34),
            35 => Event::Previous,
            42 => return Self::tagged_transaction(fields, size),
            _ => Event::Other,
        };
        Ok((event, size))
    }

    fn transaction(mut fields: Fields, size: u64, is_stray: bool) -> Result<(Event, u64)> {
        let (_, server, number) = (fields.number(1)?, fields.uuid()?, fields.number(8)?);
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
        ensure!(is_plausible(length, size), DAMAGED);
        if is_stray {
            return Ok((Event::Stray, length));
        }
        Ok((Self::committed(Gtid { server, number, ..Gtid::default() }, sequence, time)?, length))
    }

    /// Each field follows its number, and a signed one has its sign in the lowest bit.
    fn tagged_transaction(mut fields: Fields, size: u64) -> Result<(Event, u64)> {
        let (_version, _size, _last_needed) =
            (fields.packed()?, fields.packed()?, fields.packed()?);
        let (mut gtid, mut sequence, mut time) = (Gtid::default(), 0, 0);
        let length = loop {
            match fields.packed()? {
                0 | 4 => drop(fields.packed()?),
                1 => {
                    for byte in &mut gtid.server {
                        *byte = fields.packed()?.try_into().context(DAMAGED)?;
                    }
                }
                2 => gtid.number = fields.packed()? >> 1,
                3 => gtid.tag = fields.tag()?,
                5 => sequence = fields.packed()? >> 1,
                // The time on the server that first committed it comes second, if it differs.
                6 | 7 => time = fields.packed()?,
                8 => break fields.packed()?,
                _ => bail!(DAMAGED),
            }
        };
        ensure!(is_plausible(length, size), DAMAGED);
        Ok((Self::committed(gtid, sequence, time)?, length))
    }

    fn committed(gtid: Gtid, sequence: u64, time: u64) -> Result<Event> {
        ensure!(GTID_NUMBERS.contains(&gtid.number), DAMAGED);
        Ok(Event::Transaction { gtid, sequence, committed_at_micros: time.try_into()? })
    }
}

fn is_plausible(transaction_bytes: u64, first_event_bytes: u64) -> bool {
    (first_event_bytes..1 << 48).contains(&transaction_bytes)
}

/// Whether a stray of `length` bytes, which starts with `head`, has changed data: it has rows, is a
/// statement that InnoDB has committed, or settles an XA transaction. Only that last text is the
/// server's own, and any other could be made to mislead.
pub fn changes_data(head: &[u8], length: u64) -> Result<bool> {
    const QUERY: u64 = 2;
    let mut fields = Fields(head);
    fields.bytes(SIZE_AT)?;
    let first = fields.number(4)?;
    fields.bytes((first as usize).checked_sub(SIZE_AT + 4).context(DAMAGED)?)?;
    let (_, kind, _, size) =
        (fields.number(4)?, fields.number(1)?, fields.number(4)?, fields.number(4)?);
    if kind != QUERY || first + size != length {
        return Ok(true);
    }
    // The rest of the header, the session and its time.
    fields.bytes(6 + 8)?;
    let (database, _, variables) = (fields.number(1)?, fields.number(2)?, fields.number(2)?);
    let committed = has_xid(Fields(fields.bytes(variables as usize)?))?;
    fields.bytes(database as usize + 1)?;
    Ok(committed || fields.0.starts_with(b"XA "))
}

/// Searches a statement's status variables, of which the server writes the newer ones after the XID.
fn has_xid(mut variables: Fields) -> Result<bool> {
    while !variables.0.is_empty() {
        let length = match variables.number(1)? {
            17 => return Ok(true),
            16 => 1,
            7 | 8 => 2,
            13 => 3,
            0 | 3 | 10 => 4,
            4 => 6,
            1 | 9 => 8,
            5 | 6 => variables.number(1)?,
            // The invoker's name and host.
            11 => {
                let name = variables.number(1)?;
                variables.bytes(name as usize)?;
                variables.number(1)?
            }
            // The names of the databases, unless there are too many.
            12 => {
                for _ in 0..variables.number(1).map(|count| if count > 16 { 0 } else { count })? {
                    while variables.number(1)? != 0 {}
                }
                0
            }
            _ => break,
        };
        variables.bytes(length as usize)?;
    }
    Ok(false)
}

/// Makes one [`Event::Blank`] of the whole events of a stray that ends at byte `end` of its file.
pub fn blank(events: &mut [u8], end: u64) {
    let (size, summed) = (events.len() as u32, events.len() - CHECKSUM_BYTES);
    events[KIND_AT] = BLANK;
    let rest = [&size.to_le_bytes()[..], &(end as u32).to_le_bytes(), &IGNORABLE.to_le_bytes()];
    events[SIZE_AT..HEADER_BYTES].copy_from_slice(&rest.concat());
    events[HEADER_BYTES..].fill(0);
    let checksum = crc32fast::hash(&events[..summed]);
    events[summed..].copy_from_slice(&checksum.to_le_bytes());
}

/// The set in a whole [`Event::Previous`].
pub fn previous(event: &[u8]) -> Result<GtidSet> {
    let (mut fields, mut set) = (Fields(event), GtidSet::default());
    fields.bytes(HEADER_BYTES)?;
    let servers = fields.number(8)?;
    // With tags, the count stands between two bytes that say so.
    let has_tags = servers >> 56 == 1;
    for _ in 0..if has_tags { servers << 8 >> 16 } else { servers } {
        let (server, tag) = (fields.uuid()?, if has_tags { fields.tag()? } else { Tag::default() });
        for _ in 0..fields.number(8)? {
            set.add_range(server, tag, fields.number(8)?..fields.number(8)?);
        }
    }
    Ok(set)
}

/// What must come before the transactions in a relay log: their format, and an empty [`Event::Previous`].
pub fn preamble(format: &[u8]) -> Vec<u8> {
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

    pub fn query(variables: &[u8], text: &str) -> Vec<u8> {
        let length = (variables.len() as u16).to_le_bytes();
        event(2, &[&[0; 11][..], &length, variables, &[0], text.as_bytes()].concat())
    }

    /// A transaction of these events that has no GTID.
    pub fn stray(events: &[u8]) -> Vec<u8> {
        let first = |length: usize| {
            event(34, &[&[0; 49][..], &[254], &(length as u64).to_le_bytes()].concat())
        };
        [&first(first(0).len() + events.len()), events].concat()
    }

    const VARIABLES: &[u8] = b"\0\x11\0\0\0\x06\x03std\x0b\x01\x11\x01%\x0c\x01a\x11\0\x10\x11";

    #[test]
    fn a_stray_changes_data_by_its_xid_whatever_its_text() {
        let changes = |last: &[u8], text| {
            let whole = stray(&query(&[VARIABLES, last].concat(), text));
            assert_eq!(Event::read(&whole).unwrap(), (Event::Stray, whole.len() as u64));
            changes_data(&whole, whole.len() as u64).unwrap()
        };
        assert!(!changes(b"\x12\x11\0", "/* DROP */ REPAIR TABLE t /* xid=7 */"));
        assert!(changes(b"\x11\x07\0\0\0\0\0\0\0", "/* REPAIR */ DROP TABLE t"));
        assert!(changes(b"", "XA ROLLBACK X'61',X'',1"));
    }

    #[test]
    fn fuzzed_strays_are_judged_or_refused() {
        holdfast_fuzz::bytes(&[stray(&query(VARIABLES, "FLUSH TABLES"))], |content| {
            let (_, length) = Event::read(content).ok()?;
            let changes = changes_data(content, length).ok()?;
            assert!(changes || content.len() > 2 * HEADER_BYTES);
            Some(())
        });
    }

    /// As MySQL 8.4.2 wrote them.
    const TAGGED: &str = "b7cc3b6b2a01000000670000008eef0000000002a000000002\
        fd03fd03fd03fd03fd03fd03fd03fd03fd03fd03fd03fd03fd03fd03fd03fd0304ff020008c5a1d8ccf906027a080c0a14\
        0c7f46f075384164060e7f00401e18240a0610b5041293d0092a095e9b";
    const TAGGED_PREVIOUS: &str = "a7cc3b6b2301000000a100000020010000800001030000000000013bef4a65085e11f2909102fc00000001\
        000100000000000000010000000000000005000000000000003bef4a65085e11f2909102fc000000010c6d795f746167\
        010000000000000001000000000000000200000000000000ffffffffffffffffffffffffffffffff027a0100000000000000\
        000084e2506ce67c010084e2506ce67cefc25411";

    #[test]
    fn a_gtid_may_have_a_tag() {
        const LAST: &str = "ffffffff-ffff-ffff-ffff-ffffffffffff:z";
        let gtid = gtid::parse_one(&format!("{LAST}:9000000000000000001")).unwrap();
        let expected =
            Event::Transaction { gtid, sequence: 5, committed_at_micros: 1_700_000_000_000_000 };
        assert_eq!(Event::read(&hex::decode(TAGGED).unwrap()).unwrap(), (expected, 301));
        let set =
            format!("3bef4a65-085e-11f2-9091-02fc00000001:1-4:my_tag:1,{LAST}:9000000000000000000");
        assert_eq!(previous(&hex::decode(TAGGED_PREVIOUS).unwrap()).unwrap(), set.parse().unwrap());
    }

    #[test]
    fn fuzzed_events_with_tags_are_read_or_refused() {
        holdfast_fuzz::bytes(
            &[TAGGED, TAGGED_PREVIOUS].map(|text| hex::decode(text).unwrap()),
            |content| {
                if let (Event::Previous, _) = Event::read(content).ok()? {
                    let set = previous(content).ok()?;
                    assert_eq!(set.to_string().parse::<GtidSet>().unwrap(), set);
                }
                Some(())
            },
        );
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
            gtid: gtid::tests::plain(7, 3),
            sequence: 13,
            committed_at_micros: 3000,
        };
        assert_eq!(Event::read(&transaction(3, 500)[..PEEK_BYTES]).unwrap(), (expected, 500));
        assert!(Event::read(&[0; PEEK_BYTES]).is_err());
    }
}
