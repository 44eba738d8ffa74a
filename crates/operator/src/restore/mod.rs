//! The Restore controller.
//!
//! A database of the Restore's own, the stand-in, restores the new volumes and replicates between
//! them. Then one write to the target's record switches to them, and the target's controller does
//! the rest. Until that write, deleting the Restore leaves the target as it was.

mod staging;
mod switch;

use anyhow::Result;
use holdfast_api::Restore;
use holdfast_api::backup::Phase;
use holdfast_api::backup::restore::RestoreStatus;
use holdfast_api::condition::{self, COMPLETED, READY, Verdict};
use holdfast_api::database::DatabaseStatus;
use holdfast_api::names::{Names, label};
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::Record;
use holdfast_api::protocol::upgrade::Upgrade;
use holdfast_api::protocol::volumes::VolumeSet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};

use crate::controllers::{self, Recheck};
use crate::kube_api::{Namespace, parse, resource};
use crate::objects::Owner;
use crate::{Context, database};
use staging::StagingDatabase;

/// The database to restore, which has data.
struct Target {
    object: DynamicObject,
    owner: Owner,
    map: DynamicObject,
    record_map: RecordMap,
    record: Record,
    volumes: VolumeSet,
}

/// What a step came to.
enum Step {
    Going(&'static str, String),
    Failed(String),
    Completed(String),
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&resource::<Restore>(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        return Ok(None);
    };
    let restore: Restore = parse(&object)?;
    let mut status = restore.status.clone().unwrap_or_default();
    let staging = StagingDatabase::of(namespace, &restore, &object);
    if status.phase.is_finished() {
        return staging.remove().await.map(|()| None);
    }

    status.progress = None;
    let step = advance(namespace, &restore, &staging, &mut status).await;
    let verdict =
        match step.unwrap_or_else(|error| Step::Going("ApplyFailed", format!("{error:#}"))) {
            Step::Going(reason, message) => Verdict::no(reason, message),
            Step::Failed(why) => {
                status.phase = Phase::Failed;
                Verdict::no("Failed", why)
            }
            Step::Completed(message) => {
                status.phase = Phase::Completed;
                Verdict::yes("Switched", message)
            }
        };
    let (generation, now) = (object.metadata.generation, Timestamp::now());
    status.finished_at = status.phase.is_finished().then_some(Time(now));
    status.observed_generation = generation;
    status.conditions = vec![verdict.to_condition(COMPLETED, &status.conditions, generation, now)];
    namespace.set_status(&resource::<Restore>(), &object, &status).await?;
    Ok(Some(controllers::pace(object.metadata.creation_timestamp.as_ref())))
}

/// Acts only on a status that has been stored, so that any step can be repeated.
async fn advance(
    namespace: Namespace<'_>,
    restore: &Restore,
    staging: &StagingDatabase<'_>,
    status: &mut RestoreStatus,
) -> Result<Step> {
    let (kind, name) = (restore.spec.target.kind, &restore.spec.target.name);
    let target = match observe(namespace, restore).await? {
        Ok(target) => target,
        Err(why) => {
            return Ok(Step::Going("WaitingForDatabase", format!("the {kind} {name} {why}")));
        }
    };
    if target.record_map.switched_by == restore.uid() {
        status.switched_at.get_or_insert(Time(Timestamp::now()));
        return Ok(arrival(restore, &target));
    }
    if status.switched_at.is_some() {
        return Ok(Step::Failed(format!("{name} was switched again before it took writes")));
    }
    let Some(first) = status.first_instance.as_ref().and_then(|first| Names(name).ordinal(first))
    else {
        return begin(namespace, restore, &target, status).await;
    };

    let (volumes, record) = if restore.spec.undo.is_some() {
        match switch::undone(namespace, restore, &target).await? {
            Ok(kept) => (kept.volumes, kept.record),
            Err(why) => return Ok(Step::Failed(why)),
        }
    } else if status.origin.is_none() {
        return staging.prepare(restore, &target, first, status).await;
    } else {
        let record_map = match staging.hand_over(&target).await? {
            Ok(record_map) => record_map,
            Err(object) => {
                return Ok(Step::Going("Switching", format!("waiting for {object} to go")));
            }
        };
        match record_map.volumes.zip(record_map.record) {
            Some((volumes, record))
                if switch::is_whole(namespace, restore, &target, volumes, &record).await? =>
            {
                (volumes, record)
            }
            _ => {
                return Ok(Step::Failed(
                    "a new claim, or the record of them, was deleted before the switch".into(),
                ));
            }
        }
    };
    if record.major != target.record.major {
        let why = "those volumes hold another major version than the database: restore into a new database";
        return Ok(Step::Failed(why.into()));
    }
    switch::commit(namespace, restore, &target, volumes, record).await?;
    Ok(Step::Going("Switching", format!("{name} is moving to the other volumes")))
}

async fn observe(
    namespace: Namespace<'_>,
    restore: &Restore,
) -> Result<Result<Target, &'static str>> {
    let (kind, name) = (restore.spec.target.kind, &restore.spec.target.name);
    let Some(object) = namespace.get(&kind.resource(), name).await? else {
        return Ok(Err("does not exist"));
    };
    if let Some(state) = database::suspension(&object) {
        return Ok(Err(state));
    }
    let owner = Owner::new(&kind.to_string(), &object, label::DATABASE);
    let map = namespace.get(&resource::<ConfigMap>(), &Names(name).record()).await?;
    let map = map.filter(|map| owner.conflict(map).is_none());
    let record_map =
        map.as_ref().map(parse).transpose()?.as_ref().map(RecordMap::read).unwrap_or_default();
    Ok(match (map, record_map.record.clone(), record_map.volumes) {
        _ if record_map.upgrade.as_ref().is_some_and(Upgrade::is_converting) => {
            Err("is being upgraded")
        }
        (Some(map), Some(record), Some(volumes)) => {
            Ok(Target { object, owner, map, record_map, record, volumes })
        }
        _ => Err("has no data to replace: give a new database its data with spec.restore"),
    })
}

/// Waits for the database's earlier Restores, and chooses the volumes.
async fn begin(
    namespace: Namespace<'_>,
    restore: &Restore,
    target: &Target,
    status: &mut RestoreStatus,
) -> Result<Step> {
    let names = Names(&restore.spec.target.name);
    let same_target = ListParams::default().fields(&format!("spec.target.name={}", names.0));
    let others = namespace.list(&resource::<Restore>(), &same_target).await?;
    let turn = |one: &Restore| {
        let RestoreStatus { phase, switched_at, .. } = one.status.clone().unwrap_or_default();
        // One whose database does not come up must not stand in the way of its own undoing.
        (!phase.is_finished() && switched_at.is_none())
            .then(|| (phase == Phase::Pending, one.creation_timestamp(), one.name_any()))
    };
    let first = others.iter().filter_map(|one| turn(&parse(one).ok()?)).min();
    if let Some((.., earlier)) = first.filter(|(.., name)| *name != restore.name_any()) {
        return Ok(Step::Going("WaitingForRestore", format!("the Restore {earlier} comes first")));
    }

    let volumes = match restore.spec.undo {
        Some(_) => switch::undone(namespace, restore, target).await?.map(|kept| {
            status.origin = Some(kept.record.origin);
            kept.volumes
        }),
        None => {
            let claims = namespace
                .list(&resource::<PersistentVolumeClaim>(), &ListParams::default())
                .await?;
            let claimed = claims.iter().filter_map(|claim| names.ordinal(&claim.name_any()));
            let taken: Vec<_> = claimed.chain([target.volumes.first]).collect();
            VolumeSet::vacant(target.volumes.first, &taken).ok_or(
                "every number is taken by the claims of earlier restores: delete some".into(),
            )
        }
    };
    Ok(volumes.map_or_else(Step::Failed, |volumes| {
        (status.phase, status.first_instance) =
            (Phase::Running, Some(names.instance(volumes.first)));
        Step::Going("Restoring", "it is starting".into())
    }))
}

/// After the switch: whether the database takes writes again.
fn arrival(restore: &Restore, target: &Target) -> Step {
    let status: DatabaseStatus =
        serde_json::from_value(target.object.data["status"].clone()).unwrap_or_default();
    let (name, own) = (&restore.spec.target.name, restore.name_any());
    let current = status.lineage.as_deref() == Some(target.record.archive_lineage());
    match condition::find(&status.conditions, READY).filter(|_| current) {
        Some(ready) if ready.status == "True" => Step::Completed(format!(
            "{name} runs on the other volumes. To go back: holdfast restore {name} --undo {own}"
        )),
        ready => Step::Going(
            "Switching",
            ready.map_or(format!("{name} is starting"), |ready| ready.message.clone()),
        ),
    }
}
