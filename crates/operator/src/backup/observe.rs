//! Reading what a Backup's next step depends on, and no more.

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::{Phase, Target};
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::etcd::External;
use holdfast_api::names::Names;
use holdfast_api::protocol::RecordMap;
use holdfast_plan::backup::{self as steps, Job, Stage, View};
use holdfast_plan::kubernetes::{is_deleted, pod, pvc};
use k8s_openapi::api::core::v1::{self as core, ConfigMap};
use kube::ResourceExt;
use serde::de::IgnoredAny;

use super::snapshot_class;
use crate::account::Account;
use crate::kube_api::Namespace;
use crate::{Context, pruning, repository, task_pod};

pub struct Observed {
    pub view: View,
    pub record: Option<ConfigMap>,
    /// That of its target, if a pod is to run as that.
    pub account: Option<Account>,
    /// While it is being deleted: its target's other Backups in the same Repository.
    pub neighbours: Vec<Backup>,
}

pub async fn observe(
    context: &Context,
    namespace: Namespace<'_>,
    backup: Backup,
) -> Result<Observed> {
    let (stage, target, status) = (
        steps::stage(&backup),
        backup.spec.target.clone(),
        backup.status.clone().unwrap_or_default(),
    );
    let (is_active, is_confined) =
        (stage != Stage::Resting, context.install.settings.is_confined());
    let own_kind = target.kind.database().filter(|_| target.external.is_none());
    let database = match own_kind {
        Some(kind) => namespace.get_in(&kind.resource(), &target.name).await?,
        None => None,
    };
    let mut view = View {
        backup,
        database,
        record_map: RecordMap::default(),
        repository: None,
        is_instance_ready: false,
        queued: None,
        external_obstacle: None,
        pods: Default::default(),
        snapshot: None,
        claim: None,
        snapshot_class: None,
        is_confined,
        is_namespace_ending: false,
        format_offset: |kind, offset| holdfast_engine::engine(kind).format_offset(offset),
    };
    for (job, may_exist) in [
        (Job::External, target.external.is_some()),
        (Job::Drill, status.drill.is_some()),
        (Job::Delete, stage == Stage::Deleting),
    ] {
        if may_exist {
            view.pods
                .extend(namespace.get(&job.pod_name(&view.backup)).await?.map(|pod| (job, pod)));
        }
    }
    let is_snapshot = view.backup.spec.manner.is_snapshot();
    if is_snapshot && (is_active || status.snapshot.is_some()) {
        view.snapshot = namespace.get(&view.backup.name_any()).await?;
    }
    let mut observed = Observed { view, record: None, account: None, neighbours: Vec::new() };
    if !is_active {
        return Ok(observed);
    }

    let view = &mut observed.view;
    context.turns.learn(context, namespace).await?;
    if let Some(name) = steps::repository_name(&view.backup, view.database.as_ref()) {
        view.repository = repository::find(namespace, name).await?;
    }
    // Before the record, so that a pod which has gone down has had its last word.
    if let Some(instance) =
        status.instance.as_ref().filter(|_| own_kind.is_some() && status.phase == Phase::Running)
    {
        view.is_instance_ready = namespace.get(instance).await?.as_ref().is_some_and(pod::is_ready);
    }
    if own_kind.is_some() {
        observed.record = namespace.get(&Names(&target.name).record()).await?;
        view.record_map = observed.record.as_ref().map(RecordMap::read).unwrap_or_default();
    }
    if let Some(name) = steps::claim_name(view).filter(|_| is_snapshot) {
        view.claim = namespace.get(&name).await?;
    }
    if let Some(claim) = view
        .claim
        .as_ref()
        .filter(|claim| status.phase == Phase::Pending && pvc::phase(claim) == "Bound")
    {
        let wanted = view.backup.spec.manner.snapshot_class_name.as_deref();
        view.snapshot_class = Some(snapshot_class::find(namespace.cluster(), claim, wanted).await?);
    }
    if let Some(external) = target.external.as_ref().filter(|_| status.phase == Phase::Pending) {
        view.external_obstacle = external_obstacle(namespace, &target, external).await?;
    }
    if let Some(kind) = target.kind.database().filter(|_| view.repository.is_some()) {
        observed.account = Account::find(namespace.cached(), kind, &target.name).await?;
    }
    if is_deleted(&view.backup) && !is_confined {
        view.is_namespace_ending = namespace
            .cluster()
            .get::<core::Namespace>(namespace.name)
            .await?
            .as_ref()
            .is_none_or(is_deleted);
    }
    if let Some(known) = view.repository.as_ref().filter(|_| stage == Stage::Deleting) {
        observed.neighbours = pruning::backups_in(namespace, &target, &known.location.name).await?;
    }
    Ok(observed)
}

/// What keeps any backup of this external target from starting.
pub async fn external_obstacle(
    namespace: Namespace<'_>,
    target: &Target,
    external: &External,
) -> Result<Option<Verdict>> {
    let why = match namespace.get_in::<IgnoredAny>(&target.kind.resource(), &target.name).await? {
        Some(_) => Some(format!(
            "Holdfast runs an {} {} here, whose backups are stored under that name: give the external one another",
            target.kind, target.name
        )),
        None => task_pod::find_secrets(namespace, external.tls_secret.clone())
            .await?
            .err()
            .map(|missing| missing.message),
    };
    Ok(why.map(|why| Verdict::no(Reason::WaitingForDatabase, why)))
}
