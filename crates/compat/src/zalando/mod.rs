//! Zalando's postgresql and PostgresTeam.

mod access;
mod hba;
mod pods;
mod server;
mod services;
mod sources;
mod teams;

use holdfast_api::database::Kind;
use serde_json::{Value, json};

use crate::draft::{Draft, size_of_at_least, tidy};
use crate::fields::Fields;
use crate::finding::Weight;
pub use teams::team;

/// The user that Patroni's replicas sign in as.
const REPLICATOR: &str = "standby";

fn secret_name(user: &str, cluster: &str) -> String {
    format!("{}.{cluster}.credentials.postgresql.acid.zalan.do", user.replace('_', "-"))
}

pub fn cluster(draft: &mut Draft, mut spec: Fields) {
    let (name, team) = (draft.name(), spec.text("teamId"));
    let instances = spec.number("numberOfInstances");
    if instances.is_none_or(|count| count > 9) {
        spec.refuse("numberOfInstances", "set it to 1 to 9, or to 0 to stop them all");
    }
    let (is_stopped, instances) = (instances == Some(0), instances.filter(|count| *count > 0));
    let labels = |role: &str| {
        tidy(
            json!({"application": "spilo", "cluster-name": name, "team": team, "spilo-role": role}),
        )
    };
    let mut native = json!({
        "instances": instances,
        "hibernated": is_stopped.then_some(true),
        "storage": storage(spec.within("volume")),
        "resources": spec.resources(),
        "podTemplate": pods::template(draft, &mut spec),
        "roleLabels": {"primary": labels("master"), "replica": labels("replica")},
        "teams": teams::of_cluster(draft, team.as_deref()),
    });
    let has_replicas = instances != Some(1);
    server::add(&mut spec, &mut native, has_replicas);
    access::add(draft, &mut spec, &mut native);
    services::add(draft, &mut spec, &mut native, has_replicas);
    sources::add(draft, &mut spec, &mut native);
    let why = "Holdfast runs no change-data-capture: create the publication and a slot with the option failover yourself";
    spec.dismiss(Weight::LeftOut, &["streams"], why);

    let logical = logical_backups(draft, &mut spec);
    draft.add_database(
        Kind::Postgres,
        native,
        format!("application=spilo,cluster-name={name}"),
        logical.is_some(),
    );
    logical
        .into_iter()
        .for_each(|schedule| draft.add_schedule(Kind::Postgres, "logical", schedule));
}

fn storage(mut volume: Fields) -> Value {
    let why = "volumes are chosen by their class alone: put this into a StorageClass, and name that in storageClass";
    volume.dismiss(Weight::LeftOut, &["iops", "throughput", "type", "selector"], why);
    let why = "Holdfast has a layout of its own on each volume: remove it";
    volume.dismiss(Weight::LeftOut, &["subPath", "isSubPathExpr"], why);
    let size = volume.required("size", "a size such as 10Gi");
    tidy(
        json!({"size": size_of_at_least("256Mi", &volume, "size", size), "className": volume.text("storageClass")}),
    )
}

fn logical_backups(draft: &Draft, spec: &mut Fields) -> Option<Value> {
    let (schedule, retention) =
        (spec.cron("logicalBackupSchedule"), spec.text("logicalBackupRetention"));
    spec.flag("enableLogicalBackup").filter(|is_on| *is_on)?;
    let place = draft.around.default_repository.map_or(
        "the database's Repository, or else to a volume in this namespace".into(),
        |name| format!("the Repository {name}"),
    );
    spec.note(
        Weight::Changed,
        "enableLogicalBackup",
        format!("the backups go to {place}, in Holdfast's format"),
    );
    let window = retention.and_then(|text| {
        let window = days(&text).map(|days| json!({"window": format!("{days}d")}));
        if window.is_none() {
            let why = "cannot be read, so every backup is kept: write such as \"3 months\"";
            spec.note(Weight::LeftOut, "logicalBackupRetention", why);
        }
        window
    });
    Some(
        json!({"method": "Logical", "schedule": schedule.unwrap_or("30 0 * * *".into()), "retention": window}),
    )
}

/// A month and a year count as the longest that they can be.
fn days(text: &str) -> Option<u32> {
    let (count, unit) = text.trim().split_once(' ')?;
    let units = [("day", 1), ("week", 7), ("month", 31), ("year", 366)];
    let (_, each) =
        units.into_iter().find(|(name, _)| unit.trim().trim_end_matches('s') == *name)?;
    count.parse::<u32>().ok()?.checked_mul(each).filter(|days| (1..100_000).contains(days))
}
