//! Keeping a database off an image that sorts text differently than its indexes.

use anyhow::Result;
use holdfast_api::names::{CONTAINER, annotation, key};
use holdfast_api::protocol::Build;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::database::image::{self, Trial};
use kube::ResourceExt;
use serde_json::json;

use super::observe::Observed;
use super::spec::Database;
use super::{pod, record};
use crate::kube_api::Namespace;
use crate::{objects, pod_state};

fn trial<'a>(database: &Database, observed: &'a Observed, ordinal: Ordinal) -> Option<Trial<'a>> {
    let pod = observed.pods.get(&ordinal)?;
    let requested = pod.annotations().get(annotation::IMAGE)?.clone();
    let build = Build { resolved: pod::resolved_image(pod, CONTAINER, &requested)?, requested };
    let report = observed.record_map.reports.get(&ordinal);
    let report = report.filter(|report| pod.uid().as_ref() == Some(&report.pod_uid));
    let misreads = report.and_then(|report| report.sorted_otherwise.as_deref());
    let misreads = misreads.filter(|_| !database.allow_collation_change);
    Some(Trial { build, ready: objects::is_ready(pod), report, misreads })
}

/// Of the pods whose node has said which build they run.
pub fn trials<'a>(database: &Database, observed: &'a Observed) -> Vec<Trial<'a>> {
    observed.pods.keys().filter_map(|ordinal| trial(database, observed, *ordinal)).collect()
}

/// Whether the pod got a build that sorts differently by a tag that has moved on from the recorded one.
pub fn has_moved_tag(database: &Database, observed: &Observed, ordinal: Ordinal) -> bool {
    let (Some(trial), Some(recorded)) =
        (trial(database, observed, ordinal), &observed.record_map.build)
    else {
        return false;
    };
    let containers = &observed.pods[&ordinal].data["spec"]["containers"];
    let pulled = pod_state::named(containers, CONTAINER)["image"].as_str().unwrap_or_default();
    // Only a digest makes the next pod differ from this one.
    let would_differ = recorded.resolved.contains('@') && !pulled.contains('@');
    trial.misreads.is_some() && trial.build != *recorded && would_differ
}

/// Records a refusal, since the pod that shows the reason is about to go. Returns whether the
/// record is as it should be. The `database` must still have the spec's own image.
pub async fn note_refusal(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &mut Observed,
) -> Result<bool> {
    let (record_map, trials) = (&observed.record_map, trials(database, observed));
    if database.spec.paused || record_map.upgrade.as_ref().is_some_and(|one| one.is_converting()) {
        return Ok(true);
    }
    let refused = image::refused(record_map, &database.image, &trials);
    let refused = refused.filter(|_| !database.allow_collation_change);
    let build = image::last_good(record_map, &trials);
    if refused == record_map.refused_image && build == record_map.build {
        return Ok(true);
    }
    let data = json!({
        key::REFUSED_IMAGE: refused.as_ref().map(serde_json::to_string).transpose()?,
        key::IMAGE: build.as_ref().map(serde_json::to_string).transpose()?,
    });
    record::amend(namespace, database, observed, data).await
}
