//! The Backup controller: it has the backup taken, then drilled, and in the end perhaps deleted.

mod deletion;
mod drill;
pub mod external;
mod running;
mod snapshot;
mod snapshot_class;
mod taking;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::{BackupStatus, Phase};
use holdfast_api::condition::{self, COMPLETED, Condition, PRUNED, VERIFIED, Verdict};
use holdfast_api::names::{Names, label};
use holdfast_api::protocol::RecordMap;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::json;

use crate::controllers::{self, Recheck, Subject};
use crate::events::{self, Event};
use crate::kube_api::{Namespace, has_code, parse, resource};
use crate::objects::Owner;
use crate::{Context, task_pod};
pub use running::Running;

const QUEUED: &str = "Queued";
/// A running one is woken by its agent. If queued ones differed, the newest would get each free place.
const STEADY_PACE: Duration = Duration::from_secs(3);

struct Run<'a> {
    context: &'a Context,
    namespace: Namespace<'a>,
    object: DynamicObject,
    backup: Backup,
    database: Option<DynamicObject>,
}

#[derive(Clone, Copy)]
enum Work {
    Backup,
    Drill,
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let depend = |topics| context.controllers.depend(Subject::Backup, namespace, name, topics);
    let namespace = context.cluster.namespace(namespace);
    let Some(object) = namespace.get(&resource::<Backup>(), name).await? else {
        depend(Vec::new());
        context.running.remove(namespace.name, name);
        return Ok(None);
    };
    let backup: Backup = parse(&object)?;
    let (target, mut status) =
        (backup.spec.target.clone(), backup.status.clone().unwrap_or_default());
    if status.phase.is_finished() {
        context.running.remove(namespace.name, name);
    }
    let database = match target.kind.database().filter(|_| target.external.is_none()) {
        Some(kind) => namespace.get(&kind.resource(), &target.name).await?,
        None => None,
    };
    let is_snapshot = backup.spec.manner.is_snapshot();
    let mut run = Run { context, namespace, object, backup, database };
    if target.external.is_some() && status.phase.is_finished() {
        run.dismiss(external::JOB).await?;
    }
    if !deletion::keep_finalizer(&mut run).await? {
        return Ok(None);
    }
    if is_snapshot && status.phase.is_finished() {
        snapshot::tidy(&run, &status).await?;
    }
    // These wake the database's controller whenever the backup changes.
    let labels = json!({label::DATABASE: target.name, label::KIND: target.kind});
    if run.database.is_some() && !run.object.labels().contains_key(label::KIND) {
        run.object = namespace.merge(&run.object, json!({"metadata": {"labels": labels}})).await?;
    }

    let deleted_at = run.object.metadata.deletion_timestamp.as_ref();
    let drills = run.backup.spec.verify && deleted_at.is_none();
    let queues = match status.phase {
        Phase::Completed => {
            drills && status.drill.as_ref().is_none_or(|drill| drill.phase == Phase::Pending)
        }
        phase => phase == Phase::Pending,
    };
    let _turn = if queues { Some(context.admitting.lock().await) } else { None };

    let mut verdicts = Vec::new();
    if !status.phase.is_finished() {
        let verdict = match &target.external {
            None if is_snapshot => snapshot::advance(&run, &mut status).await?,
            None => taking::advance(&run, &mut status).await?,
            Some(external) => external::advance(&run, external, &mut status).await?,
        };
        if status.phase.is_finished() {
            status.finished_at.get_or_insert(Time(Timestamp::now()));
        }
        verdicts.push((COMPLETED, verdict));
    } else if !drills && status.drill.is_some() {
        run.dismiss(drill::JOB).await?;
        status.drill = None;
        status.conditions.retain(|condition| condition.type_ != VERIFIED);
    } else if drills && status.phase == Phase::Completed {
        verdicts
            .extend(drill::advance(&run, &mut status).await?.map(|verdict| (VERIFIED, verdict)));
    } else if deleted_at.is_some() {
        verdicts.extend(deletion::advance(&run, &status).await?.map(|verdict| (PRUNED, verdict)));
    }

    match deletion::refusal(&run) {
        Some(refusal) => verdicts.push((PRUNED, refusal)),
        None => status.conditions.retain(|condition| condition.reason != deletion::CONFINED),
    }

    let (generation, now) = (run.object.metadata.generation, Timestamp::now());
    let open_drill = status.drill.as_ref().filter(|drill| !drill.phase.is_finished());
    for (name, verdict) in verdicts {
        let condition = match open_drill.filter(|_| name == VERIFIED) {
            Some(_) => verdict.to_unknown(name, &status.conditions, generation, now),
            None => verdict.to_condition(name, &status.conditions, generation, now),
        };
        condition::set(&mut status.conditions, condition);
    }
    // What a finished run has found holds for any later spec.
    status.conditions.iter_mut().for_each(|condition| condition.observed_generation = generation);
    status.observed_generation = generation;
    // An agent reports on a backup in its database's record.
    let record = ("ConfigMap", Names(&target.name).record());
    depend(Vec::from_iter((status.phase == Phase::Running).then_some(record)));
    if status.phase == Phase::Running {
        context.running.add(namespace.name, &run.backup);
    }
    run.announce(&status).await;
    namespace.set_status(&resource::<Backup>(), &run.object, &status).await?;

    let created_at = run.object.metadata.creation_timestamp.as_ref();
    let drill_since = open_drill.and(condition::find(&status.conditions, VERIFIED));
    let since = drill_since.map(|condition| &condition.last_transition_time).or(deleted_at);
    let since = since.or(created_at.filter(|_| !status.phase.is_finished()));
    let is_steady = status.phase == Phase::Running && !is_snapshot
        || status.conditions.iter().any(|condition| condition.reason == QUEUED);
    Ok(since.map(|since| if is_steady { STEADY_PACE } else { controllers::pace(Some(since)) }))
}

impl Run<'_> {
    /// What it has to wait for before it may begin `work`.
    async fn queued(&self, work: Work) -> Result<Option<Verdict>> {
        let caps = &self.context.settings;
        let (field, what, cap, flag) = match work {
            Work::Backup => ("status.phase", "backup", caps.max_backups, "--max-backups"),
            Work::Drill => ("status.drill.phase", "drill", caps.max_drills, "--max-drills"),
        };
        let selection = ListParams::default().fields(&format!("{field}=Running"));
        let mut running = Vec::new();
        for scope in self.context.scopes() {
            match scope.list_as::<Backup>(&selection).await {
                // A namespace that is deleted takes the operator's Role with it.
                Err(error) if has_code(&error, 403) && scope.name != self.namespace.name => {}
                listed => running.extend(listed?),
            }
        }
        let is_rival = |other: &&Backup| {
            other.namespace() == self.backup.namespace()
                && other.spec.target.is(&self.backup.spec.target)
        };
        let why = match running.iter().find(is_rival) {
            Some(rival) => format!(
                "a database has one {what} at a time, and that of {} is running",
                rival.name_any()
            ),
            None if running.len() < cap.into() => return Ok(None),
            None => format!("the cluster runs as many as `holdfast install {flag}={cap}` allows"),
        };
        Ok(Some(Verdict::no(QUEUED, why)))
    }

    /// Puts a success into the metrics, and a new failure into an Event.
    async fn announce(&self, status: &BackupStatus) {
        let (target, drill) = (&self.backup.spec.target, status.drill.as_ref());
        let is_gone = self.database.is_none()
            && target.kind.database().is_some()
            && target.external.is_none();
        if status.phase == Phase::Completed && !is_gone {
            self.context.metrics.note(self.namespace.name, target.kind, &target.name, |facts| {
                facts.backed_up(status.finished_at.as_ref());
                let passed = drill.filter(|drill| drill.phase == Phase::Completed);
                facts.drilled(passed.and_then(|drill| drill.finished_at.as_ref()));
            });
        }
        let before = self.backup.status.clone().unwrap_or_default().conditions;
        for (failed, reason) in [("Failed", "BackupFailed"), ("DrillFailed", "DrillFailed")] {
            let is_it = |one: &&Condition| one.reason == failed && one.type_ != PRUNED;
            if let Some(new) = status
                .conditions
                .iter()
                .find(is_it)
                .filter(|_| !before.iter().any(|old| is_it(&old)))
            {
                let id = &json!(drill.map(|drill| &drill.started_at)).to_string();
                let news = Event { is_warning: true, reason, id, message: &new.message };
                events::record(self.namespace, &self.object, news).await;
            }
        }
    }

    async fn dismiss(&self, job: &str) -> Result<()> {
        let live = self.namespace.get(&resource::<Pod>(), &self.pod(job).1).await?;
        task_pod::dismiss(self.namespace, live.as_ref()).await
    }

    async fn record_map(&self) -> Result<RecordMap> {
        let record = Names(&self.backup.spec.target.name).record();
        Ok(self
            .namespace
            .get_as::<ConfigMap>(&record)
            .await?
            .as_ref()
            .map(RecordMap::read)
            .unwrap_or_default())
    }

    fn owner(&self) -> Owner {
        let mut owner = Owner::new("Backup", &self.object, label::BACKUP);
        owner.labels.insert(label::BACKUP.into(), self.object.uid().unwrap_or_default());
        owner
    }

    /// The owner and the name of a pod that works for this Backup.
    fn pod(&self, job: &str) -> (Owner, String) {
        let (target, uid) =
            (self.backup.spec.target.name.replace('.', "-"), self.object.uid().unwrap_or_default());
        (self.owner(), format!("{target:.40}-{job}-{uid:.8}"))
    }
}
