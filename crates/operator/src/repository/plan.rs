//! What to write for a Repository. It is tried whenever its settings or its Secrets change.

use holdfast_api::backup::repository::{RepositoryStatus, Room};
use holdfast_api::condition::{self, DISK_PRESSURE, READY, Reason, Unready, Verdict};
use holdfast_api::fingerprint;
use holdfast_plan::task_pod::{advance, dismissal, repetition};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::observe::Observed;
use super::{room, server};
use crate::Install;
use crate::kube_api::{Event, Write};
use crate::task_pod::{self, TaskPod};

#[derive(Default)]
pub struct Plan {
    /// If this fails, the repository works all the same.
    pub growth: Option<Write>,
    /// What of `spec.volume` its claim cannot follow.
    pub note: Option<String>,
    pub writes: Vec<Write>,
    /// Why it is not ready.
    obstacle: Option<Verdict>,
    /// The fingerprint of the settings that have been tried.
    checked: Option<String>,
}

pub fn plan(install: &Install, observed: &Observed) -> Plan {
    let mut plan = Plan::default();
    plan.obstacle = server::keep(install, observed, &mut plan)
        .and_then(|()| check(install, observed, &mut plan))
        .err();
    plan
}

/// Each database then signs in as itself.
fn uses_workload_identity(observed: &Observed) -> bool {
    observed.location.credentials_secret().is_none()
}

fn check(
    install: &Install,
    observed @ Observed { location, owner, previous, now, .. }: &Observed,
    plan: &mut Plan,
) -> Result<(), Verdict> {
    let secrets = observed
        .secrets
        .as_ref()
        .map_err(Clone::clone)?
        .iter()
        .map(|secret| json!([secret.uid(), secret.resource_version()]));
    let settings =
        fingerprint(Value::from_iter([json!(location)].into_iter().chain(secrets)).to_string());
    let known = condition::find(&previous.conditions, READY)
        .filter(|_| previous.checked.as_ref() == Some(&settings));
    let (name, live) = (&observed.server.check_pod(), observed.check.as_ref());
    owner.name_taken(live.map(|pod| pod as _)).map_or(Ok(()), Err)?;

    let trying = Verdict::no(Reason::Checking, format!("the pod {name} is trying the store"));
    let (action, outcome) = match advance(live, &settings, trying, *now) {
        _ if uses_workload_identity(observed)
            || known.is_some_and(|ready| ready.status == "True") =>
        {
            (dismissal(live, *now), Ok(()))
        }
        (_, Ok(_)) => (None, Ok(())),
        (_, Err(Unready::Failed(why))) => {
            (repetition(live, known, *now), Err(Verdict::no(Reason::CheckFailed, why)))
        }
        (action, Err(Unready::Waiting(trying))) => {
            (action, Err(condition::standing(known, &[Reason::CheckFailed]).unwrap_or(trying)))
        }
    };
    let task = TaskPod {
        namespace: &observed.namespace,
        name,
        owner,
        location: Some(location),
        account: None,
        command: "check-repository",
        argument: None,
    };
    plan.writes
        .extend(task_pod::write(action, live, |inputs| Some(task.build(install, inputs, |_| {}))));
    plan.checked = Some(settings)
        .filter(|_| outcome.as_ref().err().is_none_or(|why| why.reason != Reason::Checking));
    outcome
}

fn works(observed @ Observed { location, .. }: &Observed, note: Option<String>) -> Verdict {
    let (reason, done) = match location.spec.read_only {
        _ if uses_workload_identity(observed) => (
            Reason::NotChecked,
            "each database signs in as its own ServiceAccount, so only their use can try it",
        ),
        true => (Reason::Checked, "it was listed"),
        false => (Reason::Checked, "a test object was written, read and deleted"),
    };
    let warning = location.encryption_secret().map_or(String::new(), |secret| {
        format!(". Keep a copy of the Secret {secret} outside the cluster: without it, nothing can be restored")
    });
    Verdict::yes(reason, note.unwrap_or(done.into()) + &warning)
}

/// The writes of its status, and whether that says Ready.
pub fn report(
    observed @ Observed { repository, previous, disk, now, .. }: &Observed,
    plan: Plan,
    failure: Option<Verdict>,
) -> (Vec<Write>, bool) {
    let (generation, earlier, checked) = (
        repository.metadata.generation,
        &previous.conditions,
        plan.checked.filter(|_| failure.is_none()),
    );
    let ready = failure.or(plan.obstacle).unwrap_or_else(|| works(observed, plan.note));
    let (mut conditions, mut writes) =
        (vec![ready.to_condition(READY, earlier, generation, *now)], Vec::new());
    if let Some(disk) = disk {
        let pressure = room::verdict(disk);
        if pressure.holds && !condition::is_true(earlier, DISK_PRESSURE) {
            let id = &repository.resource_version().unwrap_or_default();
            writes.push(Write::event(
                repository,
                Event {
                    is_warning: true,
                    reason: Reason::DiskPressure,
                    id,
                    message: &pressure.message,
                },
                *now,
            ));
        }
        let convert = if disk.is_ok() { Verdict::to_condition } else { Verdict::to_unknown };
        conditions.push(convert(&pressure, DISK_PRESSURE, earlier, generation, *now));
    }
    let room = disk
        .iter()
        .flatten()
        .map(|disk| Room { capacity_bytes: disk.capacity, used_bytes: disk.needed })
        .next();
    let status = RepositoryStatus { observed_generation: generation, conditions, room, checked };
    writes.extend(Write::status(repository, &repository.status, &status));
    (writes, ready.holds)
}
