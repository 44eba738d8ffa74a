//! The operator's own entries in the record's ConfigMap.

use anyhow::{Context, Result};
use holdfast_api::names::key;
use holdfast_api::protocol::Build;
use holdfast_api::protocol::volumes::VolumeSet;
use holdfast_plan::database::image::proven;
use holdfast_plan::storage::SIZE_STEP;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::first_data::FirstData;
use super::observe::Observed;
use super::spec::{Database, held_major};
use super::{image, standby};
use crate::kube_api::{Namespace, has_code, resource};

pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &mut Observed,
    first_data: Option<&FirstData>,
) -> Result<()> {
    let (name, mut data) = (database.names().record(), changes(database, observed, first_data)?);
    let map = match observed.get::<ConfigMap>(&name) {
        Some(_) if data.is_empty() => return Ok(()),
        Some(map) => namespace.merge(map, json!({"data": data})).await?,
        None => {
            data.insert(key::GENERATION.into(), json!("0"));
            // Where there are volumes, only their agents can tell whether they hold data.
            if observed.claims.is_empty() {
                data.insert(key::FOUNDER.into(), json!(observed.volumes.first.to_string()));
                data.insert(key::CREATED_FOR.into(), json!(database.uid));
            }
            let map =
                database.owner.kept_object(&resource::<ConfigMap>(), &name, json!({"data": data}));
            namespace.create(&map).await?
        }
    };
    observed.set_record(map)
}

/// Writes entries, unless the ConfigMap has changed since it was read. Returns whether it did.
pub async fn amend(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &mut Observed,
    data: Value,
) -> Result<bool> {
    let map =
        observed.get::<ConfigMap>(&database.names().record()).context("the record is gone")?;
    let change = json!({"metadata": {"resourceVersion": map.resource_version()}, "data": data});
    match namespace.merge(map, change).await {
        Ok(map) => observed.set_record(map).map(|()| true),
        // That change brings the controller back.
        Err(error) if has_code(&error, 409) => Ok(false),
        Err(error) => Err(error),
    }
}

fn changes(
    database: &Database,
    observed: &Observed,
    first_data: Option<&FirstData>,
) -> Result<Map<String, Value>> {
    let (record_map, mut data) = (&observed.record_map, Map::new());
    let needed =
        first_data.map(|first| first.least_bytes).filter(|bytes| *bytes > database.volume_bytes);
    let needed = needed.map_or(0, |bytes| bytes.div_ceil(SIZE_STEP).saturating_mul(SIZE_STEP));
    let volumes =
        VolumeSet { least_bytes: observed.volumes.least_bytes.max(needed), ..observed.volumes };
    if record_map.volumes != Some(volumes) {
        data.insert(key::VOLUMES.into(), serde_json::to_string(&volumes)?.into());
    }
    let decision = first_data.map(|first| &first.decision);
    let decided_anew = decision.is_some() && decision != record_map.decision.as_ref();
    if decided_anew {
        data.insert(key::DECISION.into(), serde_json::to_string(&decision)?.into());
    }
    if record_map.record.is_some()
        && !record_map.is_bootstrapped
        && !observed.awaits_shared_bootstrap()
    {
        data.insert(key::BOOTSTRAPPED.into(), "true".into());
    }
    // An upgrade's build is recorded only with the data's version.
    let may_move = database.upgrade.is_none();
    if decided_anew
        || may_move
            && record_map.build.as_ref().is_none_or(|build| build.requested != database.image)
    {
        let restored = decision.and_then(|decision| decision.image.clone());
        if let Some(build) = restored
            .filter(|build| build.requested == database.image)
            .or(resolved(database, observed))
        {
            data.insert(key::IMAGE.into(), serde_json::to_string(&build)?.into());
        }
    }
    // A report that stayed would be taken to be about the instance's next volume.
    let holders = [&observed.claims, &observed.pods, &observed.outgoing];
    let is_gone = |ordinal: &&u8| !holders.iter().any(|objects| objects.contains_key(ordinal));
    data.extend(
        record_map
            .reports
            .keys()
            .filter(is_gone)
            .map(|ordinal| (key::report(*ordinal), Value::Null)),
    );
    Ok(data)
}

/// The build that the spec's image has turned out to be.
fn resolved(database: &Database, observed: &Observed) -> Option<Build> {
    let record_map = &observed.record_map;
    let fits = held_major(record_map).is_none_or(|major| major.to_string() == database.series);
    let is_empty = record_map.record.is_none() && !standby::has_copy(record_map);
    let is_unproven = record_map.build.is_none() && fits || is_empty;
    proven(record_map, &database.image, is_unproven, &image::trials(database, observed))
}
