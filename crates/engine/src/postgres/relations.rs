//! Which files of the data folder hold the pages of tables and indexes.

use std::collections::HashSet;

use anyhow::Result;
use tokio_postgres::Client;

use super::sql;

pub const PAGE_BYTES: usize = 8192;

/// As the WAL names it, but for its tablespace. The shared catalogs are in the database 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Relation {
    pub database: u32,
    pub node: u32,
}

/// One file of a relation's main fork.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub relation: Relation,
    pub first_page: u64,
}

pub struct Relations {
    pages_per_file: u64,
    /// The paths of unlogged tables and indexes, which a restore empties.
    unlogged: HashSet<String>,
}

impl Relations {
    /// `paths` are those of all files.
    pub fn new<'a>(pages_per_file: u64, paths: impl IntoIterator<Item = &'a str>) -> Self {
        let unlogged = paths.into_iter().filter_map(|path| path.strip_suffix("_init"));
        Relations { pages_per_file, unlogged: unlogged.map(str::to_owned).collect() }
    }

    /// `None` if the pages have an unusual size.
    pub async fn pages_per_file(session: &Client) -> Result<Option<u64>> {
        let query = format!(
            "SELECT max(setting::int8) FROM pg_settings
             WHERE name = 'segment_size' AND current_setting('block_size') = '{PAGE_BYTES}'"
        );
        Ok(sql::value::<Option<i64>>(session, &query).await?.map(i64::unsigned_abs))
    }

    /// `None` for any other kind of file, and so for a relation's maps, which change without WAL and
    /// which a crash may tear.
    pub fn segment(&self, path: &str) -> Option<Segment> {
        let (folder, name) = path.rsplit_once('/')?;
        let (node, number) = name.split_once('.').unwrap_or((name, "0"));
        let database = match folder.split('/').next()? {
            "global" => 0,
            "base" | "pg_tblspc" => folder.rsplit('/').next()?.parse().ok()?,
            _ => return None,
        };
        let segment = Segment {
            relation: Relation { database, node: node.parse().ok()? },
            first_page: u64::from(number.parse::<u32>().ok()?) * self.pages_per_file,
        };
        (!self.unlogged.contains(&format!("{folder}/{node}"))).then_some(segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_of_logged_relations_are_segments() {
        let relations = Relations::new(100, ["base/5/77_init"]);
        let found = ["base/5/16384", "global/1262", "pg_tblspc/9/PG_17_1/5/8.3"].map(|path| {
            let Segment { relation, first_page } = relations.segment(path).unwrap();
            (relation.database, relation.node, first_page)
        });
        assert_eq!(found, [(5, 16384, 0), (0, 1262, 0), (5, 8, 300)]);
        for other in [
            "base/5/77",
            "base/5/8_vm",
            "base/5/t3_9",
            "base/5/PG_VERSION",
            "global/pg_control",
            "pg_xact/0000",
        ] {
            assert_eq!(relations.segment(other), None, "{other}");
        }
    }
}
