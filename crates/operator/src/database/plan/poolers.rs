//! Keeping the poolers that the spec asks for, and removing the others.

use anyhow::Result;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::access::postgres::POOLER;
use holdfast_api::names::{Names, annotation};
use holdfast_net::{Keyring, certificate};
use holdfast_plan::kubernetes::{deployment_problem, is_rolled_out};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;

use super::certificates::Certificates;
use super::{Groups, Part};
use crate::Install;
use crate::database::observe::{self, Observed};
use crate::database::render::pooler::Pooler;
use crate::database::render::rights;
use crate::kube_api::Write;
use crate::objects::{self, apply_failed, ensure, secret_entries};

/// Where `kubectl rollout restart` leaves its mark.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

#[derive(Default)]
pub(super) struct Poolers {
    /// Those that are wanted, or not yet removed.
    pub names: Vec<String>,
    /// What one of them waits for.
    pub verdict: Option<Verdict>,
}

pub(super) fn plan(
    install: &Install,
    Observed { database, own, .. }: &Observed,
    certificates: &Certificates,
    writes: &mut Groups,
) -> Poolers {
    let mut found = Poolers::default();
    for ((name, spec), is_for_reads) in
        database.names().poolers().into_iter().zip(&database.spec.poolers).zip([false, true])
    {
        let Some(live) = own.poolers.get(&name) else { continue };
        let Some(spec) = spec else {
            let remaining = live.objects().filter(|one| {
                database.owner.has(*one) && one.metadata().deletion_timestamp.is_none()
            });
            let removal = Vec::from_iter(remaining.map(Write::delete));
            found.names.extend((!removal.is_empty()).then_some(name));
            writes.in_order(Part::Core, removal);
            continue;
        };
        let pooler = Pooler { database, name: &name, spec, is_for_reads };
        let verdict = match database.owner.name_taken(live.objects()) {
            None if certificates.is_stored => keep(install, &pooler, live, certificates, writes)
                .unwrap_or_else(|error| Some(apply_failed(&error))),
            taken => taken,
        };
        found.verdict = found.verdict.or(verdict);
        found.names.push(name);
    }
    found
}

fn keep(
    install: &Install,
    pooler: &Pooler,
    live: &observe::Pooler,
    certificates: &Certificates,
    writes: &mut Groups,
) -> Result<Option<Verdict>> {
    let (Pooler { database, name, .. }, (role, binding)) = (pooler, pooler.rights());
    let rollout = rollout(install, pooler, live);
    let starting = Verdict::yes(Reason::StartingPooler, format!("waiting for the pods of {name}"));
    let verdict = match live.deployment.as_ref().filter(|_| rollout.is_none()) {
        None => Some(starting),
        Some(deployment) if !is_rolled_out(deployment) => {
            let problem = deployment_problem(deployment, &live.pods);
            Some(problem.map_or(starting, |why| {
                Verdict::no(Reason::PoolerFailing, format!("a pod of {name} does not run: {why}"))
            }))
        }
        Some(deployment) => {
            let is_outdated =
                deployment.annotations().get(annotation::REVISION) != Some(&pooler.revision());
            database.closed_until.filter(|_| is_outdated).map(|opening| {
                Verdict::no(Reason::WaitingForWindow, format!("a change to {name} waits for the maintenance window that opens at {opening}"))
            })
        }
    };
    let all = [
        ensure(live.keys.as_ref(), keys(pooler, certificates, live.keys.as_ref())?),
        ensure(live.account.as_ref(), rights::account(database, name)),
        ensure(live.role.as_ref(), role),
        ensure(live.binding.as_ref(), binding),
        ensure(live.service.as_ref(), pooler.service()),
        ensure(live.budget.as_ref(), pooler.budget()),
        rollout,
    ];
    writes.in_order(Part::Poolers, all.into_iter().flatten());
    Ok(verdict)
}

/// A new pod ends its clients' connections, so a new operator leaves the template as it is.
fn rollout(install: &Install, pooler: &Pooler, live: &observe::Pooler) -> Option<Write> {
    let spec = live.deployment.as_ref().and_then(|live| live.spec.as_ref());
    let restart = spec
        .and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref()?.get(RESTARTED_AT));
    let current = live.deployment.as_ref().filter(|live| {
        let may_restart = pooler.database.closed_until.is_none()
            || !is_rolled_out(live)
            || pooler.replicas() == 0;
        let is_outdated = live.annotations().get(annotation::REVISION) != Some(&pooler.revision());
        live.annotations().get(annotation::RESTART) == restart && !(may_restart && is_outdated)
    });
    match current {
        None => Some(Write::apply(&pooler.deployment(install, restart), None)),
        Some(_) if spec?.replicas == Some(pooler.replicas()) => None,
        Some(live) => Some(Write::merge(live, json!({"spec": {"replicas": pooler.replicas()}}))),
    }
}

fn keys(pooler: &Pooler, certificates: &Certificates, live: Option<&Secret>) -> Result<Secret> {
    let hosts = pooler.hosts();
    let stored = live
        .map(secret_entries)
        .filter(|all| all.get("tls.crt").is_some_and(|pem| certificate::names_all(pem, &hosts)));
    let own = certificates.in_step(&stored.unwrap_or_default(), |authority| {
        authority.issue_only_for(POOLER, &hosts)
    })?;
    let metadata = pooler.database.owner.metadata(&Names(pooler.name).tls_secret());
    Ok(objects::secret(metadata, Keyring { own, ..certificates.keys.clone() }.entries()))
}
