//! The controller of the older operators' kinds. It keeps the resources that a manifest translates
//! to, which their own controllers then run, and writes their status back in the older shape.

pub mod definitions;
mod export;
mod instances;
mod observe;
mod openshift;
mod report;
mod settings;
mod translated;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::Reason;
use holdfast_api::names::label;
use holdfast_compat::{OlderKind, short_name};
use holdfast_plan::kubernetes::is_deleted;
use jiff::Timestamp;
use kube::api::DynamicObject;

use crate::controllers::{ANY, Round, Subject, Topic};
use crate::kube_api::is_race;
use crate::objects::{self, Owner};
use crate::{Context, Install};
pub use openshift::cluster_operators;
pub use settings::OlderSettings;

/// For what may go away unwatched, such as an older operator's pods.
const RETRY: Duration = Duration::from_secs(10);

struct Manifest {
    kind: OlderKind,
    object: DynamicObject,
    owner: Owner,
    now: Timestamp,
}

pub async fn reconcile(
    context: &Context,
    kind: OlderKind,
    namespace: &str,
    name: &str,
) -> Result<Round> {
    let depend = |topics| context.controllers.depend(Subject::Older(kind), namespace, name, topics);
    let (namespace, install) = (context.api.namespace(namespace), &context.install);
    let Some(object) = namespace
        .get_in::<DynamicObject>(&kind.resource(), name)
        .await?
        .filter(|object| !is_deleted(object))
    else {
        depend(Vec::new());
        return Ok(Round::default());
    };
    // Only this kind makes pods. On a Backup, that label is the kind of its target.
    let (of_pods, short) =
        ((kind == OlderKind::EtcdBackup).then_some((label::KIND, kind.name())), short_name(name));
    let labels = objects::labels(
        [(label::MANIFEST_KIND, kind.name()), (label::MANIFEST, &short)].into_iter().chain(of_pods),
    );
    let owner = Owner {
        labels,
        reference: objects::reference_to(&kind.resource(), &object.metadata),
        heir: None,
    };
    let manifest = Manifest { kind, object, owner, now: Timestamp::now() };
    depend(topics(install, kind));
    if !manifest.is_selected(install, namespace).await? {
        let writes = translated::release(&manifest, &manifest.translated(namespace).await?);
        return Ok(Round::default().after(namespace.apply(&writes).await));
    }
    let observed = observe::observe(context, namespace, manifest).await?;
    let (plan, mut has_changed) = (translated::keep(&observed), false);
    let writes = translated::with_companions(install, &observed, plan.writes);
    let kept = namespace.apply_noting(&writes, &mut has_changed).await;
    // The status is that of the resources as they are now.
    if has_changed && kept.is_ok() || kept.as_ref().is_err_and(is_race) {
        return Ok(Round::default().due_in(Duration::ZERO));
    }
    let served = kept.as_ref().err().map_or(plan.served, translated::refusal);
    // A manifest that is refused waits for an edit.
    let kept = if served.reason == Reason::Refused { Ok(()) } else { kept };
    let (writes, round) = report::plan(install, &observed, served);
    Ok(round.after(kept).after(namespace.apply(&writes).await))
}

/// Beside what it owns.
fn topics(install: &Install, kind: OlderKind) -> Vec<Topic> {
    let related = kind.related().iter().map(|kind| (kind.name(), ANY.into()));
    let default = install.settings.older.default_repository.clone().filter(|_| kind.is_database());
    let of_schedule = (kind == OlderKind::MySQLBackupSchedule).then(|| ("Repository", ANY.into()));
    related.chain(default.map(|name| ("Repository", name))).chain(of_schedule).collect()
}
