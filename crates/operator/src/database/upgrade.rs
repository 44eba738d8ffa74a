//! A major upgrade of PostgreSQL: a pod checks it, a Backup precedes it, and then the agents convert.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::{BackupSpec, Manner, Phase, Target};
use holdfast_api::condition::{self, COMPLETED, Condition, Verdict};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::{key, label, path};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::upgrade::{Stage, Upgrade, UpgradeCheck};
use holdfast_api::protocol::{Build, RecordMap};
use holdfast_api::{Backup, BackupSchedule, fingerprint};
use holdfast_plan::database::{DatabaseView, upgrade};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::observe::Observed;
use super::spec::Database;
use super::{pod, record};
use crate::kube_api::{Namespace, erase, resource};
use crate::task_pod::{self, Outcome, TaskPod};
use crate::{Context, objects, pruning, server_pod};

const UPGRADING: &str = "Upgrading";
const REFUSED: &str = "UpgradeRefused";
pub const FAILED: &str = "UpgradeFailed";
/// One that has waited longer, as for a maintenance window, is checked and backed up again.
const CHECK_LASTS: Duration = Duration::from_secs(3600);

/// The build that this instance's new pod must bring along.
pub fn old_image(record_map: &RecordMap, ordinal: Ordinal) -> Option<&str> {
    let is_primary = record_map.record.as_ref()?.primary.ordinal == ordinal;
    record_map.upgrade.as_ref().filter(|upgrade| upgrade.is_converting() && is_primary)?;
    Some(&record_map.build.as_ref()?.resolved)
}

/// Once the record has the new version, its build is the database's. That comes before all else.
pub async fn conclude(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &mut Observed,
) -> Result<bool> {
    let major = observed.record_map.record.as_ref().and_then(|record| record.major);
    let Some(done) =
        observed.record_map.upgrade.as_ref().filter(|upgrade| Some(upgrade.major) == major)
    else {
        return Ok(true);
    };
    let data = json!({key::UPGRADE: null, key::IMAGE: serde_json::to_string(&done.build)?});
    record::amend(namespace, database, observed, data).await
}

/// One database's way through an upgrade.
pub struct Course<'a> {
    pub context: &'a Context,
    pub namespace: Namespace<'a>,
    pub database: &'a Database,
    pub view: &'a DatabaseView<'a>,
    /// The condition Progressing, as it stands.
    pub progressing: Option<&'a Condition>,
}

impl Course<'_> {
    /// The state to keep, and what to say of it unless the plan does.
    pub async fn advance(&self) -> Result<(Option<Upgrade>, Option<Verdict>)> {
        let Course { database, view, .. } = *self;
        let Some((major, image)) = database.upgrade.as_ref().filter(|_| !view.hibernated) else {
            return self.dismiss_pod().await.map(|()| (None, None));
        };
        let inputs = fingerprint(
            json!([major, image, database.spec.parameters, database.allow_collation_change])
                .to_string(),
        );
        let Some(state) = view.record_map.upgrade.clone().filter(|state| state.inputs == inputs)
        else {
            return self.check(*major, image, inputs).await;
        };
        let at = |stage| Some(Upgrade { stage, ..state.clone() });
        Ok(match &state.stage {
            Stage::Checked => {
                self.dismiss_pod().await?;
                if let Some(waiting) = upgrade::obstacle(view) {
                    return Ok((Some(state), Some(waiting)));
                }
                let (name, epoch) =
                    (backup_name(database, &state), view.record().map_or(0, |one| one.epoch));
                let backup = self.namespace.get_as::<Backup>(&name).await?;
                let since =
                    match backup.as_ref().map(|backup| backup.status.clone().unwrap_or_default()) {
                        Some(status) => {
                            json!(status.finished_at.filter(|_| status.phase == Phase::Completed))
                        }
                        None => json!(state.checked_at),
                    };
                if objects::age(&since) > Some(CHECK_LASTS) {
                    return Ok((None, Some(Verdict::yes(UPGRADING, "it is checked again"))));
                }
                match self.back_up(&name, backup).await? {
                    Some(waiting) => (Some(state), Some(waiting)),
                    None => (at(Stage::Converting { since: Timestamp::now(), epoch }), None),
                }
            }
            Stage::Converting { since, epoch } => {
                match upgrade::failure(
                    view,
                    *epoch,
                    objects::age(&json!(since)).unwrap_or_default(),
                ) {
                    Some(why) => (at(Stage::Failed(why.clone())), Some(failed(database, &why))),
                    None => (Some(state), None),
                }
            }
            Stage::Failed(why) => (Some(state.clone()), Some(failed(database, why))),
        })
    }

    async fn dismiss_pod(&self) -> Result<()> {
        let live =
            self.namespace.get(&resource::<Pod>(), &self.database.names().upgrade_check()).await?;
        task_pod::dismiss(
            self.namespace,
            live.as_ref().filter(|live| self.database.owner.conflict(live).is_none()),
        )
        .await
    }

    async fn check(
        &self,
        major: u32,
        image: &str,
        inputs: String,
    ) -> Result<(Option<Upgrade>, Option<Verdict>)> {
        let Course { context, namespace, database, view, .. } = *self;
        let refuse = |why: &str| {
            Verdict::no(
                REFUSED,
                format!(
                    "it stays on PostgreSQL {}, since {major} fails its check: {why}",
                    database.series
                ),
            )
        };
        let (name, parameters) =
            (database.names().upgrade_check(), database.spec.parameters.iter());
        let Some((primary, old)) = view.serving().zip(view.record_map.build.as_ref()) else {
            return Ok((
                None,
                Some(Verdict::yes(UPGRADING, "the upgrade's check waits for a primary")),
            ));
        };
        let live = namespace.get(&resource::<Pod>(), &name).await?;
        if let Some(conflict) = live.as_ref().and_then(|live| database.owner.conflict(live)) {
            return Ok((None, Some(refuse(&conflict))));
        }
        let task = UpgradeCheck {
            host: format!("{}.{}.svc", database.names().write_service(), namespace.name),
            from: database.series.parse()?,
            to: major,
            old_parameters: primary.proven_parameters.clone(),
            parameters: parameters.map(|(name, value)| (name.clone(), value.to_string())).collect(),
            initdb: database.initdb.clone(),
            allow_collation_change: database.allow_collation_change,
        };
        let task_pod = TaskPod {
            name: &name,
            owner: &database.owner,
            location: None,
            account: Some((database.kind, &database.account.name)),
            command: "check-upgrade",
            argument: Some(serde_json::to_string(&task)?),
            inputs: &inputs,
        };
        let adapt = |spec: &mut Value| self.add_servers(spec, &old.resolved, image);
        let stands = self.progressing.filter(|one| one.reason == REFUSED);
        let verdict = match task_pod.advance_with(context, namespace, live.as_ref(), adapt).await? {
            Outcome::Succeeded(_) => {
                let resolved = live
                    .as_ref()
                    .and_then(|live| pod::resolved_image(live, task_pod::CONTAINER, image));
                let build =
                    Build { requested: image.into(), resolved: resolved.unwrap_or(image.into()) };
                let state = Upgrade {
                    inputs,
                    checked_at: Timestamp::now(),
                    major,
                    build,
                    stage: Stage::Checked,
                };
                return Ok((
                    Some(state),
                    Some(Verdict::yes(
                        UPGRADING,
                        format!("PostgreSQL {major} has passed its check"),
                    )),
                ));
            }
            Outcome::Failed(why) => {
                task_pod::repeat_later(namespace, live.as_ref(), stands).await?;
                refuse(&why)
            }
            // The last answer stands while it is asked for again.
            Outcome::Pending(_) if let Some(last) = stands => Verdict::no(REFUSED, &last.message),
            Outcome::Pending(problem) => Verdict::yes(
                UPGRADING,
                format!("the pod {name} is checking PostgreSQL {major}{problem}"),
            ),
        };
        Ok((None, Some(verdict)))
    }

    fn add_servers(&self, spec: &mut Value, old: &str, new: &str) {
        let Course { database, view, .. } = *self;
        let template = json!(database.spec.pod_template.as_ref().map(|template| &template.spec));
        server_pod::move_onto(spec, database.kind, new, &template);
        objects::append(&mut spec["initContainers"], [server_pod::old_server_installer(old)]);
        let volumes = server_pod::volumes(json!({"emptyDir": {}}));
        objects::append(
            &mut spec["volumes"],
            volumes.into_iter().chain([pod::tls_volume(database.names())]),
        );
        let mounts = server_pod::mounts()
            .into_iter()
            .chain([json!({"name": "tls", "mountPath": path::TLS})]);
        objects::append(&mut spec["containers"][0]["volumeMounts"], mounts);
        // The node then has the image before the primary needs it.
        if let Some(node) = view.primary().and_then(|primary| primary.pod.as_ref()?.node.as_ref()) {
            let preference = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            spec["affinity"] = json!({"nodeAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}],
            }});
        }
    }

    /// What the upgrade waits for, unless its Backup is complete or there is nowhere to put one.
    async fn back_up(&self, name: &str, live: Option<Backup>) -> Result<Option<Verdict>> {
        let Course { namespace, database, .. } = *self;
        let waiting = |state: &str| {
            Some(Verdict::yes(
                UPGRADING,
                format!("the upgrade waits for the Backup {name}: {state}"),
            ))
        };
        if let Some(status) = live.map(|backup| backup.status.unwrap_or_default()) {
            let state = condition::find(&status.conditions, COMPLETED)
                .map_or("it is starting", |one| &one.message);
            return Ok(match status.phase {
                Phase::Completed => None,
                Phase::Failed => Some(Verdict::no(
                    REFUSED,
                    format!(
                        "the Backup {name} failed ({state}): mend that, and delete it to try again"
                    ),
                )),
                Phase::Pending | Phase::Running => waiting(state),
            });
        }
        let target = Target::new(database.kind, &database.name);
        let schedules = namespace.list_as::<BackupSchedule>(&pruning::of_target(&target)).await?;
        let scheduled = schedules
            .into_iter()
            .filter(|one| one.spec.target.is(&target))
            .find_map(|one| one.status?.repository);
        let Some(repository) =
            database.spec.backup.clone().map(|backup| backup.repository).or(scheduled)
        else {
            return Ok(None);
        };
        let spec = BackupSpec {
            target,
            repository: Some(repository),
            manner: Manner::default(),
            verify: false,
            deletion_policy: DeletionPolicy::Retain,
        };
        let mut backup = Backup::new(name, spec);
        // These wake this controller whenever the backup changes.
        backup.labels_mut().extend([
            (label::DATABASE.into(), database.name.clone()),
            (label::KIND.into(), database.kind.to_string()),
        ]);
        namespace.create(&erase(&backup)?).await.map(|_| waiting("it is starting"))
    }
}

fn backup_name(database: &Database, state: &Upgrade) -> String {
    format!(
        "{}-before-{}-{}",
        database.name,
        state.major,
        state.checked_at.strftime("%Y%m%d-%H%M%S")
    )
}

fn failed(database: &Database, why: &str) -> Verdict {
    let old = &database.series;
    let message = format!(
        "the upgrade failed, and it stays on PostgreSQL {old}. To try again, set spec.version to {old} and then back. {why}"
    );
    Verdict::no(FAILED, message)
}
