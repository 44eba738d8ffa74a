//! The resources that a manifest has become: making them, keeping them, and letting them go.

use holdfast_api::Repository;
use holdfast_api::condition::{self, Reason, Verdict};
use holdfast_api::names::label;
use holdfast_compat::status::{self, SERVED};
use holdfast_compat::{NAME_ANNOTATION, OlderKind, Weight};
use holdfast_plan::kubernetes::is_deleted;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use kube::core::GroupVersionKind;
use serde_json::{Value, json};

use super::observe::Observed;
use super::{Manifest, cluster_operators, report};
use crate::Install;
use crate::database::server_identity;
use crate::kube_api::{self, Write, has_code};
use crate::objects::ensure;

pub(super) struct Plan {
    pub writes: Vec<Write>,
    /// The verdict on Served, unless they fail.
    pub served: Verdict,
}

/// That of one of Holdfast's own kinds.
pub fn resource(kind: &str) -> ApiResource {
    let ApiResource { group, version, .. } = kube_api::resource::<Repository>();
    ApiResource::from_gvk(&GroupVersionKind::gvk(&group, &version, kind))
}

/// The resource and the name of an object of a translation.
pub fn address(wanted: &Value) -> (ApiResource, &str) {
    (
        resource(wanted["kind"].as_str().unwrap_or_default()),
        wanted["metadata"]["name"].as_str().unwrap_or_default(),
    )
}

pub fn kind_of(object: &DynamicObject) -> &str {
    object.types.as_ref().map_or("", |types| &types.kind)
}

fn describe(object: &DynamicObject) -> String {
    format!("the {} {}", kind_of(object), object.name_any())
}

fn served<'a>(live: impl IntoIterator<Item = &'a DynamicObject>) -> Verdict {
    let all = live.into_iter().map(describe).reduce(|all, one| all + " and " + &one);
    Verdict::yes(
        Reason::Served,
        all.map_or("Holdfast acts on it".into(), |all| format!("it runs as {all}")),
    )
}

/// Whether it is a copy of the operator's default.
pub fn is_copy(repository: &Repository) -> bool {
    repository.labels().contains_key(label::MANIFEST)
        && !repository.labels().contains_key(label::MANIFEST_KIND)
}

/// The Secret whose certificate is checked before the database is created, since Holdfast itself would go on with one of its own.
pub fn server_secret(kind: OlderKind, wanted: &Value) -> Option<&str> {
    wanted["spec"]["tls"]["serverSecret"].as_str().filter(|_| kind == OlderKind::Postgresql)
}

/// Adds to `writes` what the manifest needs and does not own.
pub(super) fn with_companions(
    install: &Install,
    observed: &Observed,
    writes: Vec<Write>,
) -> Vec<Write> {
    // A copy has the spec alone: no Secret leaves its namespace.
    let copy = observed.default_repository.as_ref().and_then(|(model, own)| {
        let mut copy = Repository::new(&model.name_any(), model.spec.clone());
        copy.labels_mut().insert(label::MANIFEST.into(), "default".into());
        ensure(own.as_ref(), copy)
    });
    // A cluster that is not OpenShift lacks the kind.
    let reportee = (observed.manifest.kind == OlderKind::CSISnapshotController
        && observed.cluster_operator.is_none())
    .then(|| {
        let empty =
            DynamicObject::new(install.settings.older.cluster_operator(), &cluster_operators())
                .data(json!({"spec": {}}));
        Write::apply(&empty, None).tolerating(404)
    });
    copy.into_iter().chain(writes).chain(reportee).collect()
}

pub(super) fn keep(
    observed @ Observed { manifest, translation, translated, .. }: &Observed,
) -> Plan {
    if manifest.kind != OlderKind::EtcdBackup
        && status::is_spent(manifest.kind, &manifest.object.data["status"])
    {
        let why =
            "it has run under the older operator, or its result is gone, and it is not run again";
        return Plan {
            writes: translated
                .iter()
                .filter_map(|live| manifest.owner.set_owns(live, true))
                .collect(),
            served: if translated.is_empty() {
                Verdict::yes(Reason::LeftAlone, why)
            } else {
                served(translated)
            },
        };
    }
    let refused =
        translation.of_weight(Weight::Refused).map(|why| Verdict::no(Reason::Refused, why));
    match refused.or_else(|| obstacle(observed)) {
        Some(served) => Plan { writes: Vec::new(), served },
        None => apply(observed),
    }
}

/// What keeps the database from being created.
fn obstacle(observed @ Observed { manifest, translated, .. }: &Observed) -> Option<Verdict> {
    let wanted = observed.translation.objects.first().filter(|_| manifest.kind.is_database())?;
    let (_, name) = address(wanted);
    if let Some(running) = translated.iter().find(|one| wanted["kind"] == kind_of(one)) {
        let why = format!(
            "it runs as {}, and a database cannot be renamed: put {NAME_ANNOTATION} back",
            describe(running)
        );
        return (running.name_any() != name).then(|| Verdict::no(Reason::Refused, why));
    }
    if let Some(theirs) = &observed.footprint {
        let why = format!(
            "{theirs} is the older operator's, so nothing is created: to move its data, \
             name the new database in the annotation {NAME_ANNOTATION}, and follow docs/older-operators.md"
        );
        return Some(Verdict::no(Reason::OlderOperator, why));
    }
    let checked = server_identity(
        &manifest.object.namespace()?,
        name,
        server_secret(manifest.kind, wanted)?,
        observed.server_secret.as_ref(),
    );
    checked.err().map(|why| Verdict::no(Reason::CertificateRefused, why))
}

fn apply(Observed { manifest, translation, translated, namesakes, .. }: &Observed) -> Plan {
    let (owner, mut writes) = (&manifest.owner, Vec::new());
    for (wanted, live) in translation.objects.iter().zip(namesakes) {
        if let Some(served) = owner.name_taken(live.as_ref().map(|live| live as _)) {
            return Plan { writes, served };
        }
        let (kind, name) = address(wanted);
        // The backups on a schedule's volume outlive the schedule.
        let metadata = if manifest.kind == OlderKind::MySQLBackupSchedule {
            owner.kept_metadata(name)
        } else {
            owner.metadata(name)
        };
        let object = DynamicObject {
            metadata,
            ..DynamicObject::new(name, &kind).data(json!({"spec": wanted["spec"]}))
        };
        writes.extend(
            ensure(live.as_ref(), object)
                .map(|write| write.failing_as(format!("cannot apply the {} {name}", kind.kind))),
        );
    }
    let is_dropped = |live: &&DynamicObject| {
        kind_of(live) == "BackupSchedule"
            && !is_deleted(*live)
            && !namesakes.iter().flatten().any(|one| one.uid() == live.uid())
    };
    writes.extend(translated.iter().filter(is_dropped).map(Write::delete));
    Plan { writes, served: served(namesakes.iter().flatten()) }
}

/// The verdict on Served, after a write has failed.
pub fn refusal(error: &anyhow::Error) -> Verdict {
    let why = format!("{error:#}");
    // A field that the schema lacks is told as a fault of the server's.
    let is_invalid = has_code(error, 422) || why.contains("typed patch object");
    Verdict::no(if is_invalid { Reason::Refused } else { Reason::ApplyFailed }, why)
}

/// What a manifest became goes on by itself once the selector no longer takes that, and outlives it.
pub(super) fn release(manifest: &Manifest, translated: &[DynamicObject]) -> Vec<Write> {
    let mut writes =
        Vec::from_iter(translated.iter().filter_map(|live| manifest.owner.set_owns(live, false)));
    let last = status::conditions_in(&manifest.object.data["status"]);
    if !writes.is_empty()
        || condition::find(&last, SERVED).is_some_and(|served| !Reason::NotSelected.is_in(served))
    {
        let why = "--serve-selector no longer takes it, so what it became goes on without it";
        let status = status::released(
            &json!(manifest.object),
            Verdict::no(Reason::NotSelected, why),
            manifest.now,
        );
        writes.extend(report::of_status(manifest, status));
    }
    writes
}
