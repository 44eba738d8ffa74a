//! A database's spec, checked and in the form that the controller uses.

use std::time::Duration;

use holdfast_api::database::{DatabaseSpec, DeletionPolicy, Kind};
use holdfast_api::names::{Names, annotation, label};
use holdfast_api::postgres::PostgresSpec;
use holdfast_api::record::Ordinal;
use holdfast_api::replication::Mode;
use holdfast_api::{fingerprint, quantity};
use holdfast_engine::Engine;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::account::Account;
use crate::objects::Owner;

pub struct Database {
    pub kind: Kind,
    pub engine: &'static dyn Engine,
    pub name: String,
    pub uid: String,
    pub owner: Owner,
    /// For a Restore's own database: whose volumes it makes, and the number of the first.
    pub prepares: Option<(String, Ordinal)>,
    /// A Restore's own database uses its target's, which is the one that a cloud trusts.
    pub account: Account,
    pub spec: DatabaseSpec,
    /// As the spec names it, before its tag is resolved.
    pub image: String,
    pub memory: Option<u64>,
    pub volume_bytes: u64,
    pub mode: Mode,
    pub failover_after: Duration,
    pub rebuild_after: Duration,
}

impl Database {
    /// The API server refuses most of this already, unless its policies were not installed.
    pub fn validate(kind: Kind, object: &DynamicObject) -> Result<Self, String> {
        let (spec, replication) = match kind {
            Kind::Postgres => {
                let spec = serde_json::from_value::<PostgresSpec>(object.data["spec"].clone());
                spec.map(|spec| (spec.database, spec.replication))
                    .map_err(|error| format!("spec: {error}"))?
            }
        };
        kind.check_parameters(&spec.parameters)?;
        let engine = holdfast_engine::engine(kind);
        let memory = spec.resources.as_ref().and_then(|resources| resources.memory());
        let memory = memory.map(|amount| quantity::bytes(&amount.to_string())).transpose();
        let prepares = object.annotations().get(annotation::PREPARES).and_then(|claim| {
            let (database, first) = claim.rsplit_once('-')?;
            Some((database.to_owned(), first.parse().ok()?))
        });
        let mut owner = Owner::new(&kind.to_string(), object, label::DATABASE);
        owner.heir = prepares.as_ref().and(object.owner_references().first().cloned());
        Ok(Database {
            kind,
            engine,
            name: object.name_any(),
            uid: object.uid().unwrap_or_default(),
            owner,
            account: Account::named(
                prepares.as_ref().map_or(&object.name_any(), |(target, _)| target),
            ),
            prepares,
            image: spec
                .image
                .clone()
                .unwrap_or_else(|| engine.official_image(&spec.version.0.to_string())),
            memory: memory.map_err(|error| format!("spec.resources: {error}"))?,
            volume_bytes: spec
                .storage
                .size
                .bytes()
                .map_err(|error| format!("spec.storage.size: {error}"))?,
            mode: replication.durability.mode(spec.instances),
            failover_after: replication.failover.after.duration()?,
            rebuild_after: replication.failover.rebuild_after.duration()?,
            spec,
        })
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.name)
    }

    pub fn claim_names(&self) -> Names<'_> {
        self.prepares.as_ref().map_or(self.names(), |(database, _)| Names(database))
    }

    /// Differs for each resource of this name, and each `spec.restore` of it.
    pub fn restore_request(&self) -> String {
        fingerprint(json!([self.uid, self.spec.restore]).to_string())
    }

    pub fn deletes_data(&self) -> bool {
        self.spec.deletion_policy == DeletionPolicy::Delete
    }

    /// Covers only what the user asked for, so that a new operator finds no pod outdated.
    pub fn pod_revision(&self, image: &str) -> String {
        let resources = self.spec.resources.clone().unwrap_or_default();
        let asked = json!([image, self.spec.version.major(), resources]).to_string();
        fingerprint(asked + &self.account.revision().unwrap_or_default())
    }
}
