//! From a database's pods, claims and record to the planner's picture of them.

use holdfast_api::names::{CONTAINER, annotation};
use holdfast_api::protocol::record::{Epoch, Ordinal};
use holdfast_api::protocol::{Build, Config};
use holdfast_plan::database::image::Trial;
use holdfast_plan::database::{self as plan, DatabaseView};
use holdfast_plan::kubernetes::{is_deleted, pod, pvc};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::Observed;

impl Observed<'_> {
    /// `config` is what the agents are told.
    pub fn view<'a>(&'a self, config: Option<&'a Config>) -> DatabaseView<'a> {
        let Observed { database, own, probes, .. } = self;
        let (spec, revision) = (&database.spec, self.pod_revision(&self.version.image));
        let instance = |ordinal| plan::Instance {
            ordinal,
            claim: own.claims.get(&ordinal).map(|claim| plan::Pvc {
                deleting: is_deleted(claim),
                outdated: own.is_outdated(database, ordinal),
                unbound: pvc::volume(claim).is_none(),
            }),
            pod: own.pods.get(&ordinal).map(|pod| self.describe(ordinal, pod, &revision)),
            lost_for: probes.losses.get(&ordinal).copied(),
        };
        DatabaseView {
            names: database.names(),
            last: *own.wanted(database).end(),
            mode: config.map_or(spec.mode, |config| config.mode),
            rebuild_after: spec.rebuild_after,
            hibernated: spec.common.hibernated && !spec.common.paused,
            can_make_pods: probes.objection.is_none(),
            allow_collation_change: spec.allow_collation_change,
            closed_until: database.closed_until,
            image: &self.version.image,
            revision: config.map_or("", |config| &config.revision),
            accounts: config.map_or("", |config| &config.accounts),
            record_map: &own.record_map,
            routed_epoch: self.routed_epoch().unwrap_or(0),
            instances: own.ordinals(database).into_iter().map(instance).collect(),
        }
    }

    fn describe(&self, ordinal: Ordinal, pod: &Pod, revision: &String) -> plan::Pod {
        let (notes, restart) = (pod.annotations(), self.database.restart.as_ref());
        // A pod stays if the API server would refuse its successor.
        let may_go = self.probes.objection.is_none();
        plan::Pod {
            uid: pod.uid().unwrap_or_default(),
            node: pod::node(pod).map(str::to_owned),
            image: notes.get(annotation::IMAGE).cloned().unwrap_or_default(),
            outdated: may_go
                && (notes.get(annotation::REVISION) != Some(revision)
                    || self.has_moved_tag(ordinal, pod)),
            restart_requested: may_go
                && restart.is_some()
                && notes.get(annotation::RESTART) != restart,
            deleting: is_deleted(pod),
            finished: matches!(pod::phase(pod), "Failed" | "Succeeded"),
            ready: pod::is_ready(pod),
            agent_runs: pod::is_running(pod, CONTAINER),
            ran_out_of_memory: pod::ran_out_of_memory(pod, CONTAINER),
            problem: pod::problem(pod),
            warning: self.probes.warnings.get(&ordinal).cloned(),
            relocation: self
                .probes
                .relocations
                .get(&ordinal)
                .map(|(relocation, _)| relocation.clone())
                .unwrap_or_default(),
        }
    }

    /// The epoch in which the write Service was last routed, if that was in the record's lineage.
    fn routed_epoch(&self) -> Option<Epoch> {
        let notes = self.own.services.get(&self.database.names().write_service())?.annotations();
        let is_own =
            *notes.get(annotation::LINEAGE)? == self.own.record_map.record.as_ref()?.lineage;
        notes.get(annotation::EPOCH)?.parse().ok().filter(|_| is_own)
    }

    fn trial(&self, ordinal: Ordinal, pod: &Pod) -> Option<Trial<'_>> {
        let (requested, report) =
            (pod.annotations().get(annotation::IMAGE)?.clone(), self.own.report(ordinal));
        let build = Build { resolved: pod::resolved_image(pod, CONTAINER, &requested)?, requested };
        let misreads = report.and_then(|report| report.sorted_otherwise.as_deref());
        let misreads = misreads.filter(|_| !self.database.spec.allow_collation_change);
        Some(Trial { build, ready: pod::is_ready(pod), report, misreads })
    }

    /// Of the pods whose node has said which build they run.
    pub fn trials(&self) -> Vec<Trial<'_>> {
        self.own.pods.iter().filter_map(|(ordinal, pod)| self.trial(*ordinal, pod)).collect()
    }

    /// Whether the pod got a build that sorts differently by a tag that has moved on from the recorded one.
    fn has_moved_tag(&self, ordinal: Ordinal, pod: &Pod) -> bool {
        let (Some(trial), Some(recorded)) = (self.trial(ordinal, pod), &self.own.record_map.build)
        else {
            return false;
        };
        // Only a digest makes the next pod differ from this one.
        let would_differ = recorded.resolved.contains('@')
            && !pod::image(pod, CONTAINER).unwrap_or_default().contains('@');
        trial.misreads.is_some() && trial.build != *recorded && would_differ
    }
}
