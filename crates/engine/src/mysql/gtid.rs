//! Sets of global transaction IDs.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
pub use holdfast_api::backup::restore::Gtid;

pub type Uuid = [u8; 16];
pub type Tag = [u8; 32];

pub fn tag(name: &[u8]) -> Option<Tag> {
    let mut tag = Tag::default();
    tag.get_mut(..name.len())?.copy_from_slice(&name.to_ascii_lowercase());
    let is_word = name.iter().all(|letter| letter.is_ascii_alphanumeric() || *letter == b'_');
    (is_word && !tag[0].is_ascii_digit()).then_some(tag)
}

pub fn parse_one(text: &str) -> Option<Gtid> {
    let (source, number) = text.rsplit_once(':')?;
    let (server, name) = source.split_once(':').unwrap_or((source, ""));
    Some(Gtid {
        server: parse_uuid(server)?,
        tag: tag(name.as_bytes())?,
        number: number.parse().ok()?,
    })
}

pub fn parse_uuid(text: &str) -> Option<Uuid> {
    hex::decode(text.replace('-', "")).ok()?.try_into().ok()
}

fn format_uuid(uuid: Uuid) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&uuid[part])).join("-")
}

/// By the server and the tag: the numbers, sorted, with a gap between any two ranges.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GtidSet(BTreeMap<(Uuid, Tag), Vec<Range<u64>>>);

impl GtidSet {
    pub fn count(&self) -> u64 {
        self.count_where(|_| true)
    }

    /// How many of them that server was the first to commit.
    pub fn count_of(&self, server: Uuid) -> u64 {
        self.count_where(|own| own == server)
    }

    fn count_where(&self, wanted: impl Fn(Uuid) -> bool) -> u64 {
        let ranges =
            self.0.iter().filter(|((server, _), _)| wanted(*server)).flat_map(|(_, ranges)| ranges);
        ranges.fold(0, |sum, range| sum.saturating_add(range.end - range.start))
    }

    pub fn contains(&self, Gtid { server, tag, number }: Gtid) -> bool {
        self.0
            .get(&(server, tag))
            .is_some_and(|ranges| ranges.iter().any(|range| range.contains(&number)))
    }

    pub fn add(&mut self, Gtid { server, tag, number }: Gtid) {
        self.add_range(server, tag, number..number.saturating_add(1));
    }

    pub fn add_range(&mut self, server: Uuid, tag: Tag, new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        let ranges = self.0.entry((server, tag)).or_default();
        let touched = ranges.partition_point(|range| range.end < new.start)
            ..ranges.partition_point(|range| range.start <= new.end);
        let joined = ranges[touched.clone()]
            .iter()
            .fold(new, |all, one| all.start.min(one.start)..all.end.max(one.end));
        ranges.splice(touched, [joined]);
    }

    pub fn union(mut self, other: &GtidSet) -> GtidSet {
        for ((server, tag), ranges) in &other.0 {
            ranges.iter().for_each(|range| self.add_range(*server, *tag, range.clone()));
        }
        self
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = GtidSet::default();
        let mut read = |part: &str| {
            let mut fields = part.split(':');
            let (server, mut tag) = (parse_uuid(fields.next()?)?, Tag::default());
            for field in fields {
                if field.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
                    tag = self::tag(field.as_bytes())?;
                    continue;
                }
                let (first, last) = field.split_once('-').unwrap_or((field, field));
                set.add_range(
                    server,
                    tag,
                    first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?,
                );
            }
            Some(())
        };
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            read(part).with_context(|| format!("{part:.80?} is not a set of GTIDs"))?;
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |((server, tag), ranges): (&(Uuid, Tag), &Vec<Range<u64>>)| {
            let tag = String::from_utf8_lossy(tag).replace('\0', "");
            let ranges: String =
                ranges.iter().map(|range| format!(":{}-{}", range.start, range.end - 1)).collect();
            format!(
                "{}{}{tag}{ranges}",
                format_uuid(*server),
                if tag.is_empty() { "" } else { ":" }
            )
        };
        out.write_str(&self.0.iter().map(part).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
pub mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    pub fn plain(server: u8, number: u64) -> Gtid {
        Gtid { server: [server; 16], number, ..Gtid::default() }
    }

    #[test]
    fn a_set_is_read_as_the_server_prints_it() {
        let [one, two] = [[1; 16], [2; 16]].map(format_uuid);
        let set: GtidSet = format!("{one}:1-5:7:mine:1-2,\n{two}:3").parse().unwrap();
        assert_eq!((set.count(), set.count_of([2; 16])), (9, 1));
        assert!(set.contains(plain(1, 7)) && !set.contains(plain(1, 6)));
        assert!(set.contains(parse_one(&format!("{one}:mine:2")).unwrap()));
        assert_eq!("".parse::<GtidSet>().unwrap().count(), 0);
        assert!(format!("{one}:a'b:1").parse::<GtidSet>().is_err());
    }

    proptest! {
        #![proptest_config(holdfast_fuzz::seeded(256))]

        #[test]
        fn it_holds_what_was_added_and_survives_printing(added in prop::collection::vec((0..3u8, 1..40u64, 0..6u64), 0..30)) {
            let (mut set, mut listed) = (GtidSet::default(), BTreeSet::new());
            for (server, start, length) in added {
                set.add_range([server; 16], Tag::default(), start..start + length);
                listed.extend((start..start + length).map(|number| (server, number)));
            }
            prop_assert_eq!(set.count(), listed.len() as u64);
            prop_assert!(listed.iter().all(|(server, number)| set.contains(plain(*server, *number))));
            prop_assert_eq!(set.to_string().parse::<GtidSet>().unwrap().union(&set), set);
        }
    }

    #[test]
    fn fuzzed_sets_survive_printing() {
        let [one, two] = [[1; 16], [2; 16]].map(format_uuid);
        holdfast_fuzz::text(&[format!("{one}:1-5:7:mine:1-2,\n{two}:3")], |text| {
            let set: GtidSet = text.parse().ok()?;
            assert_eq!(set.to_string().parse::<GtidSet>().unwrap(), set);
            Some(())
        });
    }
}
