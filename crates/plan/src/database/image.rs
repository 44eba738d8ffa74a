//! Which build is the database's, given that another may sort text differently.

use holdfast_api::protocol::{Activity, Build, RecordMap, RefusedImage, Report};

/// What is known of the image in one pod.
#[derive(Clone, Debug)]
pub struct Trial<'a> {
    pub build: Build,
    pub ready: bool,
    /// From the agent in that very pod.
    pub report: Option<&'a Report>,
    /// The databases that it sorts differently, unless the spec allows that.
    pub misreads: Option<&'a str>,
}

impl Trial<'_> {
    /// Whether its server has taken part, and had nothing to say against the image.
    fn has_worked(&self, record_map: &RecordMap) -> bool {
        let takes_part = |report: &Report| match &record_map.record {
            Some(record) => {
                report.epoch == record.epoch
                    && matches!(report.activity, Activity::Serving | Activity::Streaming)
            }
            None => report.standby.as_ref().is_some_and(|standby| standby.position.is_some()),
        };
        let is_up = self.ready || self.report.is_some_and(|report| report.stale);
        is_up && self.misreads.is_none() && self.report.is_some_and(takes_part)
    }
}

/// The build of `image` that the database moves on to. With `is_unproven`, there is no build or no
/// data yet, and the other pods cannot wait for one to have worked.
pub fn proven(
    record_map: &RecordMap,
    image: &str,
    is_unproven: bool,
    trials: &[Trial],
) -> Option<Build> {
    // With every instance closed for its image, a replica has nobody to prove the next one with.
    let is_closed = !trials.iter().any(|one| one.ready) && is_refuted(record_map, trials);
    let will_do = |one: &&Trial| match one.misreads {
        // Backups need a build, also those of a server that was started before it had to close.
        Some(_) => is_unproven && one.ready,
        None => is_unproven || is_closed || one.has_worked(record_map),
    };
    let tried = trials.iter().filter(|one| one.build.requested == image).filter(will_do);
    tried.min_by_key(|one| !one.has_worked(record_map)).map(|one| one.build.clone())
}

fn is_refuted(record_map: &RecordMap, trials: &[Trial]) -> bool {
    trials.iter().any(|one| Some(&one.build) == record_map.build.as_ref() && one.misreads.is_some())
}

/// The recorded build, unless that sorts differently and a pod still works with another.
pub fn last_good(record_map: &RecordMap, trials: &[Trial]) -> Option<Build> {
    let recorded = record_map.build.as_ref()?;
    let (same, others): (Vec<_>, Vec<_>) = trials
        .iter()
        .filter(|one| one.has_worked(record_map))
        .partition(|one| one.build == *recorded);
    let other = others.first().filter(|_| same.is_empty() && is_refuted(record_map, trials));
    Some(other.map_or(recorded, |one| &one.build).clone())
}

/// The spec's `image`, if a pod has found that it sorts differently and there is one to go back to.
pub fn refused(record_map: &RecordMap, image: &str, trials: &[Trial]) -> Option<RefusedImage> {
    let found = trials.iter().filter(|one| one.build.requested == image).find_map(|one| {
        Some(RefusedImage { requested: image.into(), databases: one.misreads?.into() })
    });
    let known = record_map.refused_image.clone().filter(|known| known.requested == image);
    known
        .or(found)
        .filter(|_| last_good(record_map, trials).is_some_and(|last| last.requested != image))
}
