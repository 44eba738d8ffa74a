//! The objects that a manifest is becoming, and what all kinds of them share.

use holdfast_api::database::Kind;
use holdfast_api::database::alias::Destination;
use holdfast_api::database::etcd::EtcdSpec;
use holdfast_api::database::mysql::MySQLSpec;
use holdfast_api::database::postgres::PostgresSpec;
use holdfast_api::{API_VERSION, fingerprint, quantity};
use serde_json::{Value, json};

use crate::documents;
use crate::fields::Fields;
use crate::finding::{Findings, Weight};
use crate::kinds::OlderKind;
use crate::{NAME_ANNOTATION, SPEC_ANNOTATION, Surroundings, Task, Translation};

const LONGEST_DATABASE_NAME: usize = 50;
const LONGEST_REPOSITORY_NAME: usize = 40;
const LONGEST_LABEL: usize = 63;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub struct Draft<'a> {
    pub kind: OlderKind,
    pub manifest: &'a Value,
    pub around: Surroundings<'a>,
    pub task: Option<Task>,
    findings: &'a Findings,
    objects: Vec<Value>,
    footprint: Option<String>,
}

pub fn is_dns_label(name: &str, longest: usize) -> bool {
    name.len() <= longest
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(|letter| matches!(letter, 'a'..='z' | '0'..='9' | '-'))
}

fn shortened(name: &str, longest: usize) -> String {
    if is_dns_label(name, longest) {
        return name.into();
    }
    let plain =
        name.to_ascii_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let stem = plain.trim_start_matches(|letter: char| !letter.is_ascii_lowercase());
    format!("{stem:.*}x{:.8}", longest - 9, fingerprint(name))
}

/// The name itself if it fits in a label, and otherwise one that stands for it.
pub fn short_name(name: &str) -> String {
    shortened(name, LONGEST_LABEL)
}

pub fn repository_name(name: &str) -> String {
    shortened(name, LONGEST_REPOSITORY_NAME)
}

pub fn name_of(manifest: &Value) -> &str {
    manifest["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn database_name(manifest: &Value) -> &str {
    manifest["metadata"]["annotations"][NAME_ANNOTATION].as_str().unwrap_or(name_of(manifest))
}

/// Leaves out the fields of a spec that are not set. A part that is empty may still mean something.
pub fn tidy(mut spec: Value) -> Value {
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && *value != json!([]) && *value != json!({}));
    }
    spec
}

/// As RFC 7386 has it.
fn merge(base: &mut Value, change: Value) {
    let Value::Object(change) = change else { return *base = change };
    if !base.is_object() {
        *base = json!({});
    }
    for (name, value) in change {
        match base.as_object_mut().filter(|_| value.is_null()) {
            Some(fields) => drop(fields.remove(&name)),
            None => merge(&mut base[&name], value),
        }
    }
}

/// A volume's size, raised to what Holdfast needs.
pub fn size_of_at_least(least: &str, fields: &Fields, name: &str, size: String) -> String {
    match (quantity::bytes(&size), quantity::bytes(least)) {
        (Ok(given), Ok(needed)) if given < needed => {
            fields.note(
                Weight::Changed,
                name,
                format!("is raised to {least}, the least that will do"),
            );
            least.into()
        }
        (Err(error), _) if !size.is_empty() => {
            fields.refuse(name, error.to_string());
            size
        }
        _ => size,
    }
}

impl<'a> Draft<'a> {
    pub fn new(
        kind: OlderKind,
        manifest: &'a Value,
        around: Surroundings<'a>,
        findings: &'a Findings,
    ) -> Self {
        for name in [NAME_ANNOTATION, SPEC_ANNOTATION] {
            if !matches!(manifest["metadata"]["annotations"][name], Value::Null | Value::String(_))
            {
                findings.add(
                    Weight::Refused,
                    format!("metadata.annotations.{name}"),
                    "must be a text: put it in quotes",
                );
            }
        }
        if name_of(manifest).is_empty() {
            findings.add(Weight::Refused, "metadata.name", "is missing: set it");
        }
        Draft { kind, manifest, around, task: None, findings, objects: Vec::new(), footprint: None }
    }

    pub fn name(&self) -> &'a str {
        name_of(self.manifest)
    }

    pub fn database(&self) -> &'a str {
        database_name(self.manifest)
    }

    pub fn is_renamed(&self) -> bool {
        self.database() != self.name()
    }

    pub fn note(&self, weight: Weight, field: &str, message: impl Into<String>) {
        self.findings.add(weight, field, message);
    }

    /// The manifests of a kind in its namespace. One that names none may be applied to any.
    pub fn neighbours(&self, kind: OlderKind) -> impl Iterator<Item = &'a Value> {
        let own = &self.manifest["metadata"]["namespace"];
        self.around.manifests.iter().filter(move |other| {
            let its = &other["metadata"]["namespace"];
            OlderKind::of(other) == Some(kind) && (its == own || its.is_null() || own.is_null())
        })
    }

    pub fn neighbour(&self, kind: OlderKind, name: &str) -> Option<&'a Value> {
        self.neighbours(kind).filter(|other| name_of(other) == name).last()
    }

    /// The native name of the database whose manifest has this kind and name.
    pub fn database_of(&self, kind: OlderKind, name: &str) -> String {
        self.neighbour(kind, name).map_or(name, database_name).into()
    }

    /// A spec with what the annotation adds.
    pub fn amended(&self, spec: Value) -> Value {
        let mut spec = tidy(spec);
        if let Some(text) = self.manifest["metadata"]["annotations"][SPEC_ANNOTATION].as_str() {
            let field = format!("metadata.annotations.{SPEC_ANNOTATION}");
            match documents::parse(text) {
                Ok(change @ Value::Object(_)) => merge(&mut spec, change),
                Ok(_) => {
                    self.note(Weight::Refused, &field, "must be a map, such as {paused: true}")
                }
                Err(why) => self.note(Weight::Refused, &field, why),
            }
        }
        spec
    }

    pub fn add(&mut self, kind: &str, name: &str, spec: Value) {
        let own = &self.manifest["metadata"];
        let mut metadata = json!({"name": name, "namespace": own["namespace"]});
        // A tool that tracks the manifest by its labels would prune what the operator made.
        if !self.around.is_served {
            let mut annotations = own["annotations"].as_object().cloned().unwrap_or_default();
            annotations.retain(|name, _| {
                ![LAST_APPLIED, NAME_ANNOTATION, SPEC_ANNOTATION].contains(&&**name)
            });
            (metadata["labels"], metadata["annotations"]) =
                (own["labels"].clone(), annotations.into());
        }
        let object = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": tidy(metadata), "spec": tidy(spec)});
        self.objects.push(object);
    }

    /// `suffix` tells it from the manifest's other schedules.
    pub fn add_schedule(&mut self, kind: Kind, suffix: &str, mut spec: Value) {
        spec["target"] = json!({"kind": kind, "name": self.database()});
        self.add("BackupSchedule", &format!("{}-{suffix}", self.database()), spec);
    }

    /// `footprint` is the labels of the older operator's pods. `has_backups` tells of others than its archive.
    pub fn add_database(
        &mut self,
        kind: Kind,
        mut spec: Value,
        footprint: String,
        has_backups: bool,
    ) {
        let (name, default) = (self.database(), self.around.default_repository);
        if !name.is_empty() && !is_dns_label(name, LONGEST_DATABASE_NAME) {
            let why = format!(
                "a database's name starts with a letter and has at most {LONGEST_DATABASE_NAME} lower-case letters, \
                 digits and dashes: give it such a one in the annotation {NAME_ANNOTATION}"
            );
            self.note(Weight::Refused, "metadata.name", why);
        }
        spec["backup"] = json!(default.map(|name| json!({"repository": name})));
        let spec = self.amended(spec);
        self.check(kind, &spec);
        let archive = spec["backup"]["repository"].as_str().map(str::to_owned);
        self.add(&kind.to_string(), name, spec);
        self.footprint = Some(footprint).filter(|_| !self.is_renamed());

        if archive.is_some() && archive.as_deref() == default {
            let nightly = json!({"schedule": "0 1 * * *", "retention": {"count": 5}});
            self.add_schedule(kind, "nightly", nightly);
        } else if archive.is_none() && !has_backups {
            let why = format!(
                "nothing backs this database up: create a Repository, and name it in --default-repository, \
                 or in the annotation {SPEC_ANNOTATION}: '{{backup: {{repository: NAME}}}}'"
            );
            self.note(Weight::Unprotected, "spec", why);
        }
    }

    /// What Holdfast would otherwise refuse only once the result is applied.
    fn check(&self, kind: Kind, spec: &Value) {
        let decoded = match kind {
            Kind::Postgres => {
                serde_json::from_value(spec.clone()).map(|spec: PostgresSpec| spec.database)
            }
            Kind::MySQL => {
                serde_json::from_value(spec.clone()).map(|spec: MySQLSpec| spec.database)
            }
            Kind::Etcd => serde_json::from_value(spec.clone()).map(|spec: EtcdSpec| spec.database),
        };
        let spec = match decoded {
            Ok(spec) => spec,
            // The field that is at fault has been named already.
            Err(_) if self.findings.has_refusal() => return,
            Err(why) => {
                return self.note(
                    Weight::Refused,
                    "spec",
                    format!("it makes no {kind} ({why}): correct {SPEC_ANNOTATION}"),
                );
            }
        };
        let long = spec
            .aliases
            .iter()
            .find(|alias| !self.name().is_empty() && !is_dns_label(&alias.name, LONGEST_LABEL));
        let checks = [
            spec.pod_template.iter().try_for_each(|template| template.check("spec")),
            long.map_or(Ok(()), |alias| Err(format!("no Service can be named {}", alias.name))),
        ];
        for why in checks.into_iter().filter_map(Result::err) {
            self.note(
                Weight::Refused,
                "spec",
                format!("the {kind} that it becomes cannot run: {why}"),
            );
        }
    }

    /// A Service whose name is the manifest's and `suffix`.
    pub fn alias(&self, suffix: &str, to: Destination, mut fields: Value) -> Value {
        (fields["name"], fields["to"]) = (json!(format!("{}{suffix}", self.name())), json!(to));
        tidy(fields)
    }

    pub fn finish(self) -> Translation {
        let (is_refused, findings) = (self.findings.has_refusal(), self.findings.take());
        match is_refused {
            true => Translation { findings, ..Translation::default() },
            false => Translation {
                objects: self.objects,
                findings,
                task: self.task,
                footprint: self.footprint,
            },
        }
    }
}

pub fn pod_template(labels: Value, annotations: Value, spec: Value) -> Value {
    let metadata = tidy(json!({"labels": labels, "annotations": annotations}));
    tidy(json!({"metadata": metadata, "spec": tidy(spec)}))
}

/// Whether the server of a `kind` may be given this. Otherwise it says why not.
pub fn takes_parameter(kind: Kind, name: &str, value: &str) -> Result<(), String> {
    let one = [(name.to_owned(), holdfast_api::scalar::Scalar::Text(value.into()))].into();
    let within = format!("spec.parameters.{name} ");
    kind.check_parameters(&one).map_err(|why| why.replace(&within, "it "))
}
