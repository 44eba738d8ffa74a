//! What a MySQL server holds that replicas and backups do not, and limits that apply just now.

use std::time::Instant;

use anyhow::Result;
use holdfast_api::protocol::hazard::{Hazard, HazardKind};

use super::instance::{Duty, Instance};
use super::{backlog, events, replica};

/// The data dictionary is searched for at most one part in this many of the time.
const REST_FACTOR: u32 = 100;

/// The first few tables that are not InnoDB's, as one column.
const OTHER_ENGINES: &str = "SELECT concat(table_schema, '.', table_name, ' (', engine, ')') FROM information_schema.tables \
     WHERE table_type = 'BASE TABLE' AND engine <> 'InnoDB' AND table_schema <> 'performance_schema' \
     AND (table_schema, table_name) NOT IN (('mysql', 'general_log'), ('mysql', 'slow_log'))";
const FIRST: &str = "ORDER BY 1 LIMIT 10";
pub const CONVERT: &str = "Change each with ALTER TABLE … ENGINE = InnoDB";

pub fn other_engines() -> String {
    format!("{OTHER_ENGINES} {FIRST}")
}

/// Those of them whose rows outlast a restart, and so would be missed in a clone.
pub fn left_empty() -> String {
    format!(
        "{OTHER_ENGINES} AND engine NOT IN ('MEMORY', 'BLACKHOLE', 'FEDERATED', 'MRG_MYISAM') {FIRST}"
    )
}

/// A clone writes such a file where the original is, and fails. It moves undo tablespaces itself.
pub const FIXED_FILES: &str = "SELECT path FROM information_schema.innodb_datafiles \
     WHERE (path LIKE '/%' OR path LIKE '%../%') AND path NOT LIKE '%.ibu' ORDER BY 1 LIMIT 10";

pub fn about_fixed_files(files: &str) -> String {
    format!(
        "no backup can copy these tablespaces, whose files are named with a folder: {files}. \
         Move their tables with ALTER TABLE … TABLESPACE = innodb_file_per_table, and drop them"
    )
}

/// What the last search found, and when the next is due.
pub struct Search {
    found: Vec<Hazard>,
    next: Instant,
}

pub async fn find(instance: &Instance) -> Result<Vec<Hazard>> {
    match instance.duty() {
        Duty::Primary(_) => of_primary(instance).await,
        _ => of_replica(instance).await,
    }
}

async fn of_replica(instance: &Instance) -> Result<Vec<Hazard>> {
    let unapplied = replica::standing(instance, "").await?.unapplied_bytes();
    let message = "log that it has received and not yet applied takes over 1/16 of its \
                   volume: write more slowly until it has caught up, or give it more resources";
    let notice = Hazard { kind: HazardKind::Notice, message: message.into() };
    Ok(Vec::from_iter(backlog::is_large(unapplied, instance.volume_bytes()).then_some(notice)))
}

async fn of_primary(instance: &Instance) -> Result<Vec<Hazard>> {
    let began = Instant::now();
    if let Some(last) = instance.state.lock().search.as_ref().filter(|last| began < last.next) {
        return Ok(last.found.clone());
    }
    let mut found = Vec::new();
    let mut add = |kind, message: Option<String>| {
        found.extend(message.map(|message| Hazard { kind, message }));
    };
    let tables = instance.sql.list(&other_engines()).await?.map(|tables| {
        format!(
            "backups and new replicas copy only InnoDB, and would leave these tables empty: {tables}. {CONVERT}"
        )
    });
    add(HazardKind::UncopiedData, tables);
    let files = instance.sql.list(FIXED_FILES).await?;
    add(HazardKind::UncopiedData, files.as_deref().map(about_fixed_files));
    let stopped = events::stopped(instance).await?.map(|events| {
        format!(
            "these events do not run, since it is not known whether they were enabled on the last primary: \
             {events}. Run ALTER EVENT … ENABLE or DISABLE on each"
        )
    });
    add(HazardKind::Notice, stopped);
    // A search that waited for a lock cost little.
    let rest = (began.elapsed() * REST_FACTOR).min(std::time::Duration::from_secs(30));
    instance.state.lock().search = Some(Search { found: found.clone(), next: began + rest });
    Ok(found)
}
