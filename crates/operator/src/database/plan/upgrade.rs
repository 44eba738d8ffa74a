//! The pod that checks a major upgrade, and the Backup that precedes it.

use holdfast_api::Backup;
use holdfast_api::backup::{BackupSpec, Manner, Target};
use holdfast_api::condition::PROGRESSING;
use holdfast_api::database::DeletionPolicy;
use holdfast_api::protocol::upgrade::UpgradeCheck;
use holdfast_plan::database::DatabaseView;
use holdfast_plan::database::upgrade_steps::{self, Step, View};
use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, Pod, PreferredSchedulingTerm,
};
use serde_json::json;

use super::Groups;
use crate::Install;
use crate::database::observe::Observed;
use crate::database::render::{config, pod::attach_keys};
use crate::kube_api::Write;
use crate::render::{pod, server_pod};
use crate::task_pod::{self, TaskPod};

pub(super) fn plan(
    install: &Install,
    observed @ Observed { database, own, work, .. }: &Observed,
    writes: &mut Groups,
) -> Step {
    let (view, live) = (observed.view(None), own.task_pods.get(&database.names().upgrade_check()));
    let backup = own
        .record_map
        .upgrade
        .as_ref()
        .map(|state| upgrade_steps::backup_name(database.names(), state));
    let scheduled =
        work.schedules.iter().find_map(|one| one.status.as_ref()?.repository.as_deref());
    let seen = View {
        database: &view,
        wanted: observed.version.upgrade.as_ref(),
        pod: live.and_then(|pod| database.owner.conflict(pod)).map_or(Ok(live), Err),
        backup: backup.and_then(|name| work.backups.get(&name)),
        repository: database.spec.common.archive().or(scheduled),
        progressing: observed.condition(PROGRESSING),
    };
    let step = upgrade_steps::next(&seen, observed.now);
    writes.each(task_pod::write(step.pod.clone(), live, |inputs| {
        check(install, observed, &view, inputs)
    }));
    writes.each(step.backup.clone().map(|(name, repository)| {
        let spec = BackupSpec {
            target: Target::new(database.kind, &database.name),
            repository: Some(repository),
            manner: Manner::default(),
            verify: false,
            deletion_policy: DeletionPolicy::Retain,
        };
        let mut backup = Backup::new(&name, spec);
        // These wake this controller whenever the backup changes.
        backup.metadata.labels = Some(database.owner.labels.clone());
        Write::create(&backup)
    }));
    step
}

fn check(
    install: &Install,
    Observed { database, version, account, .. }: &Observed,
    view: &DatabaseView,
    inputs: &str,
) -> Option<Pod> {
    let (wanted, old) = (version.upgrade.as_ref()?, view.record_map.build.as_ref()?);
    let check = UpgradeCheck {
        host: database.host(&database.names().write_service()),
        from: wanted.from,
        to: wanted.to,
        old_parameters: view.serving()?.proven_parameters.clone(),
        parameters: config::parameters(database),
        initdb: database.spec.initdb.clone(),
        allow_collation_change: database.spec.allow_collation_change,
    };
    let task = TaskPod {
        namespace: &database.namespace,
        name: &database.names().upgrade_check(),
        owner: &database.owner,
        location: None,
        account: account.as_ref(),
        command: "check-upgrade",
        argument: Some(json!(check)),
    };
    Some(task.build(install, inputs, |spec| {
        server_pod::move_onto(
            spec,
            database.kind,
            &wanted.image,
            database.spec.common.pod_template.as_ref(),
        );
        spec.init_containers
            .get_or_insert_default()
            .push(server_pod::old_server_installer(&old.resolved));
        server_pod::attach_volumes(spec, pod::scratch("data"));
        attach_keys(spec, database.names());
        // The node then has the image before the primary needs it.
        spec.affinity =
            view.primary().and_then(|primary| primary.pod.as_ref()?.node.clone()).map(preferring);
    }))
}

fn preferring(node: String) -> Affinity {
    let is_it = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node]),
    };
    let wish = PreferredSchedulingTerm {
        weight: 100,
        preference: NodeSelectorTerm { match_fields: Some(vec![is_it]), match_expressions: None },
    };
    let wishes = NodeAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(vec![wish]),
        ..NodeAffinity::default()
    };
    Affinity { node_affinity: Some(wishes), ..Affinity::default() }
}
