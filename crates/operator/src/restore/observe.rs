//! Reading a Restore's target, and its staging database.

use anyhow::Result;
use holdfast_api::Restore;
use holdfast_api::backup::Phase;
use holdfast_api::database::AnyDatabase;
use holdfast_api::names::{Names, label};
use holdfast_api::protocol::RecordMap;
use holdfast_plan::kubernetes::is_deleted;
use holdfast_plan::restore::{Staging, View};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};

use crate::kube_api::{Namespace, parse};
use crate::objects::{self, Owner};

pub struct Observed {
    pub view: View,
    /// The target with every field of its kind.
    pub target: Option<DynamicObject>,
    pub record: Option<ConfigMap>,
    pub staging: StagingDatabase,
}

/// The database that prepares a Restore's volumes, and what it has made.
pub struct StagingDatabase {
    pub name: String,
    pub object: Option<DynamicObject>,
    pub claims: Vec<PersistentVolumeClaim>,
    /// These two only once the Restore has finished.
    pub secrets: Vec<Secret>,
    pub maps: Vec<ConfigMap>,
}

pub async fn observe(namespace: Namespace<'_>, restore: Restore) -> Result<Observed> {
    let (target, status) =
        (restore.spec.target.clone(), restore.status.clone().unwrap_or_default());
    let name = format!("{:.42}-r{:.6}", target.name, restore.uid().unwrap_or_default());
    let labels =
        objects::labels([(label::KIND, &*target.kind.to_string()), (label::DATABASE, &name)]);
    let its = ListParams::default().labels(&objects::selector(&labels));
    let object = namespace.get_in(&target.kind.resource(), &name).await?;
    let staging = StagingDatabase {
        name,
        object,
        claims: namespace.list(&its).await?,
        secrets: Vec::new(),
        maps: Vec::new(),
    };
    let view = View {
        restore,
        database: None,
        record_map: RecordMap::default(),
        rivals: Vec::new(),
        claims: Default::default(),
        taken: Vec::new(),
        staging: Staging::default(),
    };
    let mut observed = Observed { view, target: None, record: None, staging };
    let (view, staging) = (&mut observed.view, &mut observed.staging);
    if status.phase.is_finished() {
        (staging.secrets, staging.maps) =
            futures::try_join!(namespace.list(&its), namespace.list(&its))?;
        return Ok(observed);
    }

    // In this order: only once it and its pods are gone is its record final.
    view.staging.status = staging
        .object
        .as_ref()
        .map(|live| serde_json::from_value(live.data["status"].clone()).unwrap_or_default());
    if status.origin.is_some() && status.switched_at.is_none() {
        let pods: Vec<Pod> = namespace.list(&its).await?;
        view.staging.remnant =
            (staging.object.as_ref().map(|_| format!("the {} {}", target.kind, staging.name)))
                .or(pods.first().map(|pod| format!("the pod {}", pod.name_any())))
                .or(staging
                    .claims
                    .first()
                    .map(|claim| format!("its label on the claim {}", claim.name_any())));
        view.staging.record_map = namespace
            .get(&Names(&staging.name).record())
            .await?
            .as_ref()
            .map(RecordMap::read)
            .unwrap_or_default();
    }
    observed.target = namespace.get_in(&target.kind.resource(), &target.name).await?;
    view.database = observed.target.as_ref().map(parse::<AnyDatabase>).transpose()?;
    let Some(database) = &view.database else { return Ok(observed) };
    let (owner, names) = (Owner::of_database(target.kind, &database.metadata), Names(&target.name));
    observed.record = namespace.get(&names.record()).await?.filter(|map| owner.has(map));
    view.record_map = observed.record.as_ref().map(RecordMap::read).unwrap_or_default();

    let selection =
        if status.phase == Phase::Pending { ListParams::default() } else { owner.selection() };
    for claim in namespace.list::<PersistentVolumeClaim>(&selection).await? {
        let Some(ordinal) = names.ordinal(&claim.name_any()) else { continue };
        view.taken.push(ordinal);
        view.claims.extend(
            claim
                .uid()
                .filter(|_| owner.has(&claim) && !is_deleted(&claim))
                .map(|uid| (ordinal, uid)),
        );
    }
    if status.phase == Phase::Pending {
        view.rivals = namespace
            .list_valid(&ListParams::default().fields(&format!("spec.target.name={}", names.0)))
            .await?;
    }
    Ok(observed)
}
