//! The tables of time zones. The official image's entrypoint fills them from the image's files, and
//! Holdfast from the copy in its own program.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::{TimeZone, TimeZoneDatabase};

use super::instance::Instance;
use super::sql::literal;
use crate::files;

/// The server converts times from 1970 on. It knows no rules, so it keeps the last offset after this.
const END: i64 = 1 << 31;
/// The server reads a file of first statements in lines of a limited length.
const ROWS_A_STATEMENT: usize = 500;

/// The seconds ahead of UTC, whether that is summer time, and its abbreviation.
type Offset = (i32, bool, String);

/// Each offset, and from when it applies.
fn history(zone: &TimeZone) -> Vec<(i64, Offset)> {
    // A local time just before 1970 may lie within it.
    let start = Timestamp::constant(-2 * 86_400, 0);
    let changes = zone.following(start).map(|change| change.timestamp());
    let times = [start].into_iter().chain(changes).take_while(|time| time.as_second() < END);
    let offset = |time| {
        let found = zone.to_offset_info(time);
        (found.offset().seconds(), found.dst().is_dst(), found.abbreviation().to_owned())
    };
    times.map(|time| (time.as_second(), offset(time))).collect()
}

/// One transaction.
pub fn statements() -> Vec<String> {
    let (database, mut names) = (TimeZoneDatabase::bundled(), BTreeMap::<_, Vec<_>>::new());
    for name in database.available() {
        if let Ok(zone) = database.get(name.as_str()) {
            names.entry(history(&zone)).or_default().push(name.to_string());
        }
    }
    let [mut zones, mut named, mut types, mut transitions] = [const { Vec::new() }; 4];
    for (id, (history, names)) in (1..).zip(names) {
        zones.push(format!("({id},'N')"));
        named.extend(names.iter().map(|name| format!("({},{id})", literal(name))));
        let mut offsets = Vec::new();
        for (time, offset) in history {
            let kind = offsets.iter().position(|known| *known == offset).unwrap_or_else(|| {
                let (seconds, is_summer, short) = (offset.0, offset.1, literal(&offset.2));
                types.push(format!("({id},{},{seconds},{is_summer},{short})", offsets.len()));
                offsets.push(offset);
                offsets.len() - 1
            });
            transitions.push(format!("({id},{time},{kind})"));
        }
    }
    let tables =
        [("", zones), ("_name", named), ("_transition_type", types), ("_transition", transitions)];
    let mut statements = vec!["START TRANSACTION".to_owned()];
    for (suffix, rows) in tables {
        statements.push(format!("DELETE FROM mysql.time_zone{suffix}"));
        let insert = |rows: &[String]| {
            format!("INSERT INTO mysql.time_zone{suffix} VALUES {}", rows.join(","))
        };
        statements.extend(rows.chunks(ROWS_A_STATEMENT).map(insert));
    }
    statements.push("COMMIT".into());
    statements
}

/// On an open primary. Zones that a user has loaded are left alone.
pub async fn load_if_empty(instance: &Instance) -> Result<()> {
    if instance.sql.rows("SELECT 1 FROM mysql.time_zone_name LIMIT 1").await?.is_empty() {
        tracing::info!("the tables of time zones are empty, and are filled");
        instance.sql.run(&files::blocking(|| Ok(statements().join(";"))).await?).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_has_its_offset_from_before_1970_and_each_change_up_to_2038() {
        let berlin = history(&TimeZoneDatabase::bundled().get("Europe/Berlin").unwrap());
        assert!(berlin[0].0 < 0 && berlin[0].1 == (3600, false, "CET".into()));
        assert!(berlin.contains(&(1_774_746_000, (7200, true, "CEST".into()))));
        assert_eq!(berlin.len(), 1 + 2 * (2038 - 1980));
        let all = statements();
        assert!(all.iter().all(|one| one.len() < 19_000) && all.concat().contains("('UTC',"));
    }
}
