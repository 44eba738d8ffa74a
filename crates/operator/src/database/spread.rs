//! Looking for nodes that could take the replicas which share one.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result};
use holdfast_api::fingerprint;
use holdfast_api::names::key;
use holdfast_api::protocol::Moves;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::database::spread::{self, Relocation, SPREADING};
use holdfast_plan::database::{Action, DatabaseView, Plan};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::json;

use super::loss;
use super::observe::Observed;
use super::spec::Database;
use crate::kube_api::{Namespace, resource};
use crate::objects::{age, condition, is_ready};
use crate::{Context, scheduling};

/// A node that has only just come back may be about to fail again.
const PROBATION: Duration = Duration::from_secs(300);
/// Each node that is looked at for room costs a list of its pods.
const NODES_TRIED: usize = 20;
/// On a volume of which its class can make another.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// For each replica that can move, a fingerprint of the nodes that could take it.
#[derive(Default)]
pub struct Offers(BTreeMap<Ordinal, String>);

pub struct Survey<'a> {
    pub context: &'a Context,
    pub database: &'a Database,
    pub observed: &'a Observed,
}

impl Survey<'_> {
    /// Notes in each crowded replica's pod what can be done about it.
    pub async fn complete(&self, view: &mut DatabaseView<'_>) -> Offers {
        let (mut offers, mut found) = (Offers::default(), BTreeMap::new());
        // A Restore's own database is about to give its volumes to other pods.
        for (replica, node) in
            view.crowded().into_iter().filter(|_| self.database.prepares.is_none())
        {
            let (ordinal, outcome) =
                (replica.ordinal, self.search(view, replica.ordinal, node).await);
            let relocation = match outcome.unwrap_or_else(|error| Err(format!("{error:#}"))) {
                Ok((relocation, offer)) if spread::is_worth_trying(self.fruitless(view), &offer) => {
                    offers.0.insert(ordinal, offer);
                    relocation
                }
                Ok(_) => Relocation::Impossible(
                    "the scheduler has put a replica back: see that spec.podTemplate and the storage class allow another node, and delete its claim".into(),
                ),
                Err(why) => Relocation::Impossible(why),
            };
            found.insert(ordinal, relocation);
        }
        for instance in &mut view.instances {
            if let Some((pod, relocation)) =
                instance.pod.as_mut().zip(found.remove(&instance.ordinal))
            {
                pod.relocation = relocation;
            }
        }
        offers
    }

    /// The inner error is why the replica on `home` has to stay.
    async fn search(
        &self,
        view: &DatabaseView<'_>,
        ordinal: Ordinal,
        home: &str,
    ) -> Result<Result<(Relocation, String), String>> {
        let Survey { context, database, observed } = self;
        let pod = observed.pods.get(&ordinal).context("the pod is gone")?;
        let claim = observed.claims.get(&ordinal).context("the claim is gone")?;
        if context.settings.is_confined() {
            return Ok(Err(
                "the operator may not look for a free node: if there is one, delete its claim"
                    .into(),
            ));
        }
        if scheduling::needs_company(pod) {
            return Ok(Err("spec.podTemplate requires it to be near other pods".into()));
        }
        let volume = loss::volume_of(context, claim).await?.context("its volume is gone")?;
        let (cluster, probation) =
            (context.cluster.namespace(""), database.rebuild_after.min(PROBATION));
        let (mut nodes, mut has_newcomer) = (Vec::new(), false);
        let note = |node: &DynamicObject| {
            if view.count_on(&node.name_any()) + 1 < view.count_on(home)
                && is_ready(node)
                && scheduling::admits(node, pod)
            {
                match age(&condition(node, "Ready")["lastTransitionTime"]) >= Some(probation) {
                    true => nodes.push((
                        scheduling::selects(scheduling::reach(&volume), node),
                        outline(node),
                    )),
                    false => has_newcomer = true,
                }
            }
            false
        };
        cluster.find_among(&resource::<Node>(), scheduling::pool_of(pod), note).await?;
        let offer =
            fingerprint(String::from_iter(nodes.iter().map(|(_, node)| node.name_any() + " ")));

        nodes.sort_by_key(|(is_in_reach, _)| !is_in_reach);
        for (is_in_reach, node) in nodes.iter().take(NODES_TRIED) {
            let running = format!(
                "spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed",
                node.name_any()
            );
            let residents =
                cluster.list(&resource::<Pod>(), &ListParams::default().fields(&running)).await?;
            if scheduling::fits(node, &residents, pod) {
                return Ok(match is_in_reach {
                    true => Ok((Relocation::Pod, offer)),
                    false if volume.annotations().contains_key(PROVISIONED_BY) => {
                        Ok((Relocation::Volume, offer))
                    }
                    false => Err(format!(
                        "its volume was made by hand: make one on a free node, such as {}, and delete its claim",
                        node.name_any()
                    )),
                });
            }
        }
        Ok(Err(match nodes.is_empty() {
            _ if has_newcomer => {
                format!("a free node has yet to be up for {}s", probation.as_secs())
            }
            true => "no node with fewer is up and allowed for its pod".into(),
            false => "no node with fewer has room for its pod".into(),
        }))
    }

    fn revision(&self) -> String {
        let class = &self.database.spec.storage.volume.class_name;
        fingerprint(json!([self.database.pod_revision(&self.database.image), class]).to_string())
    }

    fn fruitless<'a>(&self, view: &'a DatabaseView) -> Option<&'a Moves> {
        spread::fruitless(view, &self.revision())
    }

    /// Records the move that the `plan` has made, if any, and forgets those that no longer count.
    pub async fn remember(
        &self,
        namespace: Namespace<'_>,
        view: &DatabaseView<'_>,
        plan: &Plan,
        offers: Offers,
    ) -> Result<()> {
        let mut moves = self.fruitless(view).cloned();
        if let [Action::DeletePod(ordinal) | Action::DeleteClaim(ordinal), ..] = &plan.actions[..]
            && offers.0.contains_key(ordinal)
            && plan.progressing.reason == SPREADING
        {
            let mut tried = moves.map(|moves| moves.offers).unwrap_or_default();
            tried.extend(offers.0.get(ordinal).cloned());
            let crowding = view.crowding().unwrap_or_default();
            moves = Some(Moves { revision: self.revision(), crowding, offers: tried });
        }
        if moves != view.record_map.moves {
            let map = self.observed.get::<ConfigMap>(&self.database.names().record());
            let entry = moves.as_ref().map(serde_json::to_string).transpose()?;
            namespace
                .merge(map.context("the record is gone")?, json!({"data": {key::MOVES: entry}}))
                .await?;
        }
        Ok(())
    }
}

/// A node's name and room. All of a large cluster's nodes in full would take much memory.
fn outline(node: &DynamicObject) -> DynamicObject {
    let status = json!({"allocatable": node.data["status"]["allocatable"]});
    DynamicObject::new(&node.name_any(), &resource::<Node>()).data(json!({"status": status}))
}
