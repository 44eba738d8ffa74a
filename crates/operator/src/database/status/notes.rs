//! Where a database differs from what its spec suggests, and why.

use holdfast_api::backup::restore::Choice;
use holdfast_api::database::OriginKind;
use holdfast_api::names::INSTALLER;
use holdfast_api::protocol::record::Record;
use holdfast_plan::database::{self as plan, DatabaseView};
use holdfast_plan::kubernetes::pod;
use kube::ResourceExt;

use crate::Install;
use crate::database::observe::Observed;

pub fn of(
    install: &Install,
    Observed { database, own, .. }: &Observed,
    view: &DatabaseView,
) -> Vec<String> {
    let (record_map, mut notes) = (&own.record_map, Vec::new());
    let followed = record_map.created_for.as_ref() == Some(&database.owner.reference.uid)
        && record_map
            .decision
            .as_ref()
            .is_some_and(|decision| decision.request == database.restore_request());
    if database.spec.standby.is_some() && record_map.record.is_some() {
        notes.push(
            "spec.standby is ignored, because the database has taken writes: remove it".into(),
        );
    } else if database.spec.common.restore.is_some() && record_map.record.is_some() && !followed {
        let name = &database.name;
        notes.push(format!("spec.restore is ignored, because the database has data. To replace that, run `holdfast restore {name} --in-place`"));
    }
    if let (Some(restore), Some(backup), Some(_)) =
        (&database.spec.common.restore, &database.spec.common.backup, &record_map.record)
        && restore.choice
            != (Choice { repository: Some(backup.repository.clone()), ..Choice::default() })
    {
        notes.push(format!(
            "were this manifest applied to a new cluster, spec.restore would not bring back the latest data: set it to {{repository: {}}}",
            backup.repository
        ));
    }
    let origin = record_map.record.as_ref().map(|record| &record.origin);
    let copied = origin.filter(|origin| origin.kind != OriginKind::Promoted);
    notes.extend(
        copied
            .and_then(|origin| origin.message.as_ref())
            .map(|what| format!("when it was copied, {what}")),
    );
    let is_cloned = |record: &Record| record.origin.kind == OriginKind::Cloned;
    if database.spec.clone.is_some()
        && record_map.record.as_ref().is_some_and(|record| !is_cloned(record))
    {
        notes.push("spec.clone is ignored, because the database has data".into());
    }
    if record_map.record.as_ref().is_some_and(|record| record.unanalyzed) {
        notes.push(
            "the planner's statistics are being gathered after the upgrade, so queries may be slow"
                .into(),
        );
    }
    if let Some(why) = view.instances.iter().find_map(|one| view.collation_change(one)) {
        notes.push(format!(
            "{why}. Once the primary has that image, run REINDEX DATABASE and ALTER DATABASE … REFRESH COLLATION VERSION in each"
        ));
    }
    let sizing = own.sizing(database);
    if sizing.bytes > database.spec.volume_bytes && sizing.refusal.is_none() {
        let size = own.storage(database).size.0;
        let why = match sizing.bytes > own.volumes.least_bytes {
            true => "since they have grown",
            false => "to fit the restored data",
        };
        notes.push(format!("the volumes have {size}, more than spec.storage.size, {why}"));
    }
    if *own.wanted(database).end() > *own.volumes.ordinals(database.spec.common.instances).end() {
        notes.push("it has three instances until its volumes have been replaced".into());
    }
    if own.pods.values().any(|pod| pod::image(pod, INSTALLER) != Some(&install.image)) {
        notes.push(format!(
            "some pods keep the agent of another Holdfast than the operator's. To replace them, run `holdfast restart {}`",
            database.name
        ));
    }
    let kept: Vec<_> = own.kept.values().map(ResourceExt::name_any).collect();
    if !kept.is_empty() {
        notes.push(format!(
            "a Restore has set these claims aside, and they stay until you delete them: {}",
            kept.join(", ")
        ));
    }
    notes.extend(plan::notices(view));
    notes.extend(plan::spread::notes(view));
    notes
}
