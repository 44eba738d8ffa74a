//! A database as its spec asks for it, and as far as its data can follow that.

use holdfast_api::backup::restore::Address;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::alias::{Destination, RoleLabels};
use holdfast_api::database::{CheckedSpec, DeletionPolicy, Kind};
use holdfast_api::fingerprint;
use holdfast_api::names::{Names, annotation};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::{RecordMap, RefusedImage};
use holdfast_engine::{Backends, Engine, VersionChange};
use holdfast_plan::database::upgrade_steps::Wanted;
use holdfast_plan::maintenance;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::account::Account;
use crate::controllers::{ANY, Topic};
use crate::objects::Owner;

pub struct Database {
    pub kind: Kind,
    pub engine: &'static dyn Engine,
    pub namespace: String,
    pub name: String,
    pub owner: Owner,
    /// For a Restore's staging database: whose volumes it makes, and the number of the first.
    pub prepares: Option<(String, Ordinal)>,
    pub spec: CheckedSpec,
    /// When the next maintenance window opens, unless restarts are allowed now.
    pub closed_until: Option<Timestamp>,
    /// Why a window cannot be read. None opens then, and all else goes on.
    pub bad_window: Option<String>,
    /// Names the last request for a restart.
    pub restart: Option<String>,
}

/// What the pods are to run.
pub struct Version {
    /// As a spec named it, before its tag is resolved.
    pub image: String,
    /// The part of the version that decides the format of the data.
    pub series: String,
    /// Until it is being converted, `image` and `series` stay the data's.
    pub upgrade: Option<Wanted>,
    /// Why it is not the spec's.
    pub refusal: Option<Verdict>,
}

impl Database {
    pub fn validate(kind: Kind, object: &DynamicObject, now: Timestamp) -> Result<Self, String> {
        let spec = CheckedSpec::read(kind, &object.data["spec"])?;
        let created = object.creation_timestamp().map_or(now, |time| time.0);
        let closed_until =
            maintenance::closed_until(&spec.common.maintenance_windows, created, now);
        let prepares = object.annotations().get(annotation::PREPARES).and_then(|claim| {
            let (database, first) = claim.rsplit_once('-')?;
            Some((database.to_owned(), first.parse().ok()?))
        });
        let heir = prepares.as_ref().and(object.owner_references().first().cloned());
        let database = Database {
            kind,
            engine: holdfast_engine::engine(kind),
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            owner: Owner { heir, ..Owner::of_database(kind, &object.metadata) },
            prepares,
            spec,
            closed_until: closed_until.clone().unwrap_or(Some(Timestamp::MAX)),
            bad_window: closed_until.err(),
            restart: object.annotations().get(annotation::RESTART).cloned(),
        };
        database.check_aliases().map(|()| database)
    }

    fn check_aliases(&self) -> Result<(), String> {
        let (mut offered, mut own) = (vec![Destination::Instances], Vec::new());
        for (name, backends) in self.services() {
            own.push(name);
            offered.extend(match backends {
                Backends::Primary => Some(Destination::Primary),
                Backends::Replicas => Some(Destination::Replicas),
                Backends::Members | Backends::Peers { .. } => None,
            });
        }
        let poolers = self.names().poolers().into_iter().zip(&self.spec.poolers);
        for ((name, pooler), to) in poolers.zip([Destination::Pooler, Destination::ReadPooler]) {
            offered.extend(pooler.as_ref().map(|_| to));
            own.extend(pooler.as_ref().map(|_| name));
        }
        self.spec.common.aliases.iter().try_for_each(|alias| alias.check(&offered, &own))?;
        self.spec.common.role_labels.iter().try_for_each(RoleLabels::check)
    }

    pub fn asked_version(&self) -> String {
        self.spec.common.version.0.to_string()
    }

    pub fn asked_image(&self) -> String {
        self.spec
            .common
            .image
            .clone()
            .unwrap_or_else(|| self.engine.official_image(&self.asked_version()))
    }

    pub fn version(&self, record_map: &RecordMap) -> Version {
        let (asked, common) = (self.asked_version(), &self.spec.common);
        let mut version = Version {
            image: self.asked_image(),
            series: self.kind.series(&asked),
            upgrade: None,
            refusal: None,
        };
        let Some(last) = record_map.build.as_ref().map(|build| build.requested.clone()) else {
            return version;
        };
        match self.engine.version_change(record_map, &asked) {
            VersionChange::Refused { running, series, why } => {
                let why = format!("spec.version is not applied, and it stays on {running}: {why}");
                version = Version {
                    image: last,
                    series,
                    upgrade: None,
                    refusal: Some(Verdict::no(Reason::VersionRefused, why)),
                };
            }
            VersionChange::Major { held, wanted } => {
                let inputs = fingerprint(
                    json!([
                        wanted,
                        version.image,
                        common.parameters,
                        self.spec.allow_collation_change
                    ])
                    .to_string(),
                );
                let upgrade = Some(Wanted { from: held, to: wanted, image: version.image, inputs });
                version = Version { image: last, series: held.to_string(), upgrade, refusal: None };
            }
            VersionChange::Rolling => {
                if let Some(RefusedImage { requested, databases }) =
                    record_map.refused_image.as_ref().filter(|one| one.requested == version.image)
                {
                    let why = format!(
                        "it stays on {last}, since {requested} may sort text in another order than the indexes of {databases} have: \
                         name a tag of the data's distribution, such as 17-bookworm, or set spec.allowCollationChange and rebuild them"
                    );
                    (version.image, version.refusal) =
                        (last, Some(Verdict::no(Reason::CollationChanged, why)));
                }
            }
        }
        if let Some(upgrade) = record_map.converting().filter(|_| !common.paused) {
            (version.image, version.series) =
                (upgrade.build.requested.clone(), upgrade.major.to_string());
        }
        version
    }

    /// The names of the users' own Secrets that it reads.
    pub fn given_secrets(&self) -> impl Iterator<Item = &String> {
        let passwords =
            self.spec.access.holders.iter().flat_map(|user| &user.password.password_secret);
        let of_clients =
            self.spec.client_tls.iter().flat_map(|tls| [&tls.server_secret, &tls.client_secret]);
        passwords
            .map(|secret| &secret.name)
            .chain(of_clients.chain([&self.spec.server_secret]).flatten())
    }

    /// The objects that it reads, and that are not its own.
    pub fn dependencies(&self) -> Vec<Topic> {
        let repositories = self
            .spec
            .common
            .archive()
            .into_iter()
            .chain(self.spec.common.restore.as_ref().map(|_| ANY));
        let repositories = repositories.map(|name| ("Repository", name.to_owned()));
        self.given_secrets().map(|name| ("Secret", name.clone())).chain(repositories).collect()
    }

    /// The teams that the Teams API is asked for, if it has any teams at all.
    pub fn teams(&self) -> Option<Vec<String>> {
        let teams = &self.spec.access.roster.postgres.as_ref()?.teams;
        let asked =
            teams.iter().filter(|team| team.members.is_none()).map(|team| team.name.clone());
        (!teams.is_empty()).then(|| asked.collect())
    }

    /// Whether its members know each other by names in DNS, which go with their volumes.
    pub fn has_named_peers(&self) -> bool {
        self.engine
            .topology()
            .services(self.names())
            .iter()
            .any(|(_, backends)| matches!(backends, Backends::Peers { .. }))
    }

    /// A staging database with such peers is reached through its target's.
    pub fn services(&self) -> Vec<(String, Backends)> {
        match self.prepares.is_some() && self.has_named_peers() {
            true => Vec::new(),
            false => self.engine.topology().services(self.names()).into(),
        }
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.name)
    }

    /// Those of its claims and of its ServiceAccount. A staging database has its target's, which a cloud trusts.
    pub fn claim_names(&self) -> Names<'_> {
        self.prepares.as_ref().map_or(self.names(), |(database, _)| Names(database))
    }

    pub fn address(&self) -> Address {
        Address::new(&self.namespace, self.kind, &self.name)
    }

    /// A Service's name in DNS.
    pub fn host(&self, service: &str) -> String {
        format!("{service}.{}.svc", self.namespace)
    }

    /// Differs for each resource of this name, and each `spec.restore` of it.
    pub fn restore_request(&self) -> String {
        fingerprint(json!([self.owner.reference.uid, self.spec.common.restore]).to_string())
    }

    pub fn deletes_data(&self) -> bool {
        self.spec.common.deletion_policy == DeletionPolicy::Delete
    }

    /// Covers only what the user asked for, so that a new operator finds no pod outdated.
    pub fn pod_revision(&self, image: &str, series: &str, account: &Account) -> String {
        let resources = self.spec.common.resources.clone().unwrap_or_default();
        let tls = self.spec.client_tls.as_ref().map(|tls| json!([tls.mode, tls.server_secret]));
        let template =
            self.spec.common.pod_template.as_ref().filter(|one| **one != Default::default());
        let mut asked = json!([image, series, resources, tls]).to_string();
        asked.extend(template.map(|template| json!(template).to_string()));
        fingerprint(asked + &account.revision().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Were it to change, installing this build would restart every database.
    #[test]
    fn the_revision_of_a_pod_is_the_same_in_every_release() {
        let revision = |template: serde_json::Value| {
            let spec =
                json!({"version": "17", "storage": {"size": "1Gi"}, "podTemplate": template});
            let object =
                DynamicObject::new("db", &Kind::Postgres.resource()).data(json!({"spec": spec}));
            let database =
                Database::validate(Kind::Postgres, &object, Timestamp::UNIX_EPOCH).unwrap();
            database.pod_revision("postgres:17", "17", &Account::default())
        };
        let templates = [json!(null), json!({}), json!({"spec": {"nodeSelector": {"a": "b"}}})];
        assert_eq!(
            templates.map(revision),
            ["f062b6cd3824a1ef", "f062b6cd3824a1ef", "518097b4fb9f69b8"]
        );
    }
}
