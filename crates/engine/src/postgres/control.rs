//! The control file, as `pg_controldata` prints it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::record::Epoch;

use super::config::CAPACITIES;
use super::instance::Instance;
use super::wal::{self, Wal};
use crate::process;

pub struct Control {
    /// Cleanly, and not as a replica, which may have log that it has not replayed.
    pub shut_down: bool,
    pub in_recovery: bool,
    /// Where replay would start, and on which timeline.
    pub redo: u64,
    pub timeline: Epoch,
    pub has_checksums: bool,
    pub capacities: BTreeMap<&'static str, u64>,
    pub wal: Wal,
}

impl Control {
    pub async fn read(instance: &Instance) -> Result<Self> {
        let (data, mut command) = (&instance.data, instance.program("pg_controldata"));
        let text = process::run(command.arg(data).env("LC_ALL", "C"), "").await?;
        // It still exits with success when the file is torn by a concurrent write.
        ensure!(!text.contains("WARNING"), "the control file's checksum is wrong");
        let field = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            value.map(str::trim).with_context(|| format!("pg_controldata printed no `{name}`"))
        };
        let number = |name: &str| anyhow::Ok(field(name)?.parse::<u64>()?);
        let capacities =
            CAPACITIES.iter().map(|(name, _, label)| anyhow::Ok((*name, number(label)?)));
        Ok(Control {
            shut_down: field("Database cluster state")? == "shut down",
            in_recovery: ["in archive recovery", "shut down in recovery"]
                .contains(&field("Database cluster state")?),
            redo: wal::parse_lsn(field("Latest checkpoint's REDO location")?)?,
            timeline: number("Latest checkpoint's TimeLineID")?,
            has_checksums: number("Data page checksum version")? > 0,
            capacities: capacities.collect::<Result<_>>()?,
            wal: Wal::new(
                data.join("pg_wal"),
                number("Bytes per WAL segment")?,
                number("WAL block size")?,
            )?,
        })
    }
}
