//! A database's spec, checked and in the form that the controller uses.

use std::cmp::Ordering;
use std::time::Duration;

use holdfast_api::backup::restore::{Choice, FirstData, IfMissing};
use holdfast_api::condition::Verdict;
use holdfast_api::database::access::client_auth::{ClientAuth, HostRule};
use holdfast_api::database::access::mysql::User;
use holdfast_api::database::access::{Access, Password};
use holdfast_api::database::alias::{Destination, RoleLabels};
use holdfast_api::database::etcd::{EtcdSpec, Release, Tls};
use holdfast_api::database::mysql::{MySQLSpec, ROOT};
use holdfast_api::database::pooler::Pooler;
use holdfast_api::database::postgres::{Initdb, PostgresSpec};
use holdfast_api::database::replication::{Failover, Mode, ReplicationSpec};
use holdfast_api::database::service::Exposure;
use holdfast_api::database::standby::{Remote, StandbySpec};
use holdfast_api::database::{DatabaseSpec, DeletionPolicy, Kind};
use holdfast_api::names::{Names, annotation, label};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::{RecordMap, RefusedImage};
use holdfast_api::scalar::Size;
use holdfast_api::{fingerprint, quantity};
use holdfast_engine::Engine;
use holdfast_plan::database::COLLATION_CHANGED;
use holdfast_plan::maintenance;
use holdfast_plan::raft::check_upgrade;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::account::Account;
use crate::controllers::{ANY, Topic};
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
    /// The part of the version that decides the format of the data.
    pub series: String,
    pub access: Access,
    pub client_auth: ClientAuth,
    pub initdb: Initdb,
    pub allow_collation_change: bool,
    /// In the order of their names.
    pub poolers: [Option<Pooler>; 2],
    pub etcd: Option<Etcd>,
    pub grow_to: Option<u64>,
    pub read_service: Option<Exposure>,
    /// The user's certificate for PostgreSQL or MySQL.
    pub server_secret: Option<String>,
    pub overlap: SignedDuration,
    /// When the next maintenance window opens, unless restarts are allowed now.
    pub closed_until: Option<Timestamp>,
    /// Why a window cannot be read. None opens then, and all else goes on.
    pub bad_window: Option<String>,
    /// Names the last request for a restart.
    pub restart: Option<String>,
    pub standby: Option<StandbySpec>,
    pub clone: Option<Remote>,
    /// The major version that PostgreSQL is to be upgraded to, and its image. Until it is being
    /// converted, `image` and `series` stay the data's.
    pub upgrade: Option<(u32, String)>,
}

pub struct Etcd {
    release: Release,
    pub tls: Tls,
    pub keep_history: Duration,
}

/// The major version of PostgreSQL's data, once there is some.
pub fn held_major(record_map: &RecordMap) -> Option<u32> {
    match &record_map.record {
        Some(record) => record.major,
        None => record_map
            .standby
            .as_ref()
            .filter(|_| super::standby::has_copy(record_map))
            .map(|task| task.major),
    }
}

fn decode<T: DeserializeOwned>(object: &DynamicObject) -> Result<T, String> {
    serde_json::from_value(object.data["spec"].clone()).map_err(|error| format!("spec: {error}"))
}

impl Database {
    /// The API server refuses most of this already, unless its policies were not installed.
    pub fn validate(kind: Kind, object: &DynamicObject) -> Result<Self, String> {
        let (mut client_auth, mut initdb, mut poolers) =
            (ClientAuth::default(), None, [None, None]);
        let (mut standby, mut clone, mut allow_collation_change) = (None, None, false);
        let (mut spec, replication, access, etcd) = match kind {
            Kind::Postgres => {
                let spec: PostgresSpec = decode(object)?;
                (client_auth.rules, initdb, poolers) =
                    (spec.pg_hba, spec.initdb, [spec.pooler, spec.read_pooler]);
                (standby, clone) = (spec.standby, spec.clone);
                allow_collation_change = spec.allow_collation_change;
                let access = spec.access.completed(poolers.iter().any(Option::is_some))?;
                (spec.database, spec.replication, access, None)
            }
            Kind::MySQL => {
                let MySQLSpec { database, replication, mut access, root_password_secret } =
                    decode(object)?;
                let root = |secret| User {
                    name: ROOT.into(),
                    password: Password { password_secret: Some(secret), rotate_every: None },
                    grants: Vec::new(),
                };
                access.users.extend(root_password_secret.map(root));
                (database, replication, access.completed()?, None)
            }
            Kind::Etcd => {
                let EtcdSpec { database, tls, keep_history, failover } = decode(object)?;
                let failover =
                    Failover { rebuild_after: failover.rebuild_after, ..Failover::default() };
                let release = database.version.0.to_string().parse()?;
                let etcd = Etcd { release, tls, keep_history: keep_history.duration()? };
                (
                    database,
                    ReplicationSpec { failover, ..ReplicationSpec::default() },
                    Access::default(),
                    Some(etcd),
                )
            }
        };
        // Its first data is found as that of a restore.
        if let Some(StandbySpec { repository: repository @ Some(_), source, lineage, .. }) =
            standby.clone()
        {
            let choice = Choice { repository, source, lineage, ..Choice::default() };
            spec.restore = Some(FirstData { choice, if_missing: IfMissing::Fail, repeat: true });
        }
        kind.check_parameters(&spec.parameters)?;
        spec.pod_template.iter().try_for_each(|template| template.check("spec"))?;
        client_auth.rules.iter().try_for_each(HostRule::check)?;
        for (field, pooler) in ["spec.pooler", "spec.readPooler"].into_iter().zip(&poolers) {
            pooler.iter().try_for_each(|pooler| pooler.check(field))?;
        }
        for (field, exposure) in
            [("spec.service", &spec.service), ("spec.readService", &replication.read_service)]
        {
            exposure.iter().try_for_each(|exposure| exposure.metadata.check(field))?;
        }
        let (now, tls) = (Timestamp::now(), replication.tls.unwrap_or_default());
        let created = object.creation_timestamp().map_or(now, |time| time.0);
        let closed_until = maintenance::closed_until(&spec.maintenance_windows, created, now);
        let engine = holdfast_engine::engine(kind);
        let memory = spec.resources.as_ref().and_then(|resources| resources.memory());
        let memory = memory.map(|amount| quantity::bytes(&amount.to_string())).transpose();
        let prepares = object.annotations().get(annotation::PREPARES).and_then(|claim| {
            let (database, first) = claim.rsplit_once('-')?;
            Some((database.to_owned(), first.parse().ok()?))
        });
        let mut owner = Owner::new(&kind.to_string(), object, label::DATABASE);
        owner.heir = prepares.as_ref().and(object.owner_references().first().cloned());
        let database = Database {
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
            grow_to: (spec.storage.grow_to.as_ref().map(Size::bytes).transpose())
                .map_err(|error| format!("spec.storage.growTo: {error}"))?,
            read_service: replication.read_service,
            overlap: etcd.as_ref().map_or(&tls.rotation, |etcd| &etcd.tls.rotation).overlap()?,
            server_secret: tls.server_secret,
            closed_until: closed_until.clone().unwrap_or(Some(Timestamp::MAX)),
            bad_window: closed_until.err(),
            restart: object.annotations().get(annotation::RESTART).cloned(),
            volume_bytes: spec
                .storage
                .volume
                .size
                .bytes()
                .map_err(|error| format!("spec.storage.size: {error}"))?,
            mode: replication.durability.mode(spec.instances),
            failover_after: replication.failover.after.duration()?,
            rebuild_after: replication.failover.rebuild_after.duration()?,
            series: kind.series(&spec.version.0.to_string()),
            access,
            client_auth,
            initdb: initdb.unwrap_or_default(),
            allow_collation_change,
            poolers,
            etcd,
            spec,
            standby,
            clone,
            upgrade: None,
        };
        database.check_aliases().map(|()| database)
    }

    fn check_aliases(&self) -> Result<(), String> {
        let (mut offered, mut own) = (vec![Destination::Instances], self.service_names());
        if self.etcd.is_none() {
            offered.extend([Destination::Primary, Destination::Replicas]);
        }
        let poolers = self.names().poolers().into_iter().zip(&self.poolers);
        for ((name, pooler), to) in poolers.zip([Destination::Pooler, Destination::ReadPooler]) {
            offered.extend(pooler.as_ref().map(|_| to));
            own.extend(pooler.as_ref().map(|_| name));
        }
        self.spec.aliases.iter().try_for_each(|alias| alias.check(&offered, &own))?;
        self.spec.role_labels.iter().try_for_each(RoleLabels::check)
    }

    /// Goes on with the last image if the data cannot follow the spec's version, and says why.
    pub fn hold_back(&mut self, record_map: &RecordMap) -> Option<Verdict> {
        let build = record_map.build.as_ref()?;
        let (running, series, why) = match &self.etcd {
            Some(etcd) => {
                let running = record_map.record.as_ref()?.cluster?.version?;
                (running.to_string(), running.series(), check_upgrade(running, etcd.release).err()?)
            }
            None => {
                let (held, wanted) = (held_major(record_map)?, self.series.parse::<u32>().ok()?);
                let why = match wanted.cmp(&held) {
                    Ordering::Equal => return None,
                    Ordering::Less => "data cannot go back to an earlier major version",
                    Ordering::Greater if record_map.record.is_none() => {
                        "a standby has its source's major version until it is promoted"
                    }
                    Ordering::Greater => {
                        self.upgrade = Some((wanted, self.image.clone()));
                        (self.image, self.series) = (build.requested.clone(), held.to_string());
                        return None;
                    }
                };
                (held.to_string(), held.to_string(), why.to_owned())
            }
        };
        (self.image, self.series) = (build.requested.clone(), series);
        Some(Verdict::no(
            "VersionRefused",
            format!("spec.version is not applied, and it stays on {running}: {why}"),
        ))
    }

    /// Goes on with the last image if the spec's sorts text differently, and says so.
    pub fn go_back(&mut self, record_map: &RecordMap) -> Option<Verdict> {
        let RefusedImage { requested, databases } = record_map.refused_image.as_ref()?;
        let last = record_map.build.as_ref().filter(|_| *requested == self.image)?;
        self.image = last.requested.clone();
        let why = format!(
            "it stays on {}, since {requested} may sort text in another order than the indexes of {databases} have: \
             name a tag of the data's distribution, such as 17-bookworm, or set spec.allowCollationChange and rebuild them",
            last.requested
        );
        Some(Verdict::no(COLLATION_CHANGED, why))
    }

    /// The objects that it reads, and that are not its own.
    pub fn dependencies(&self) -> Vec<Topic> {
        let passwords = self.access.holders.iter().flat_map(|user| &user.password.password_secret);
        let of_etcd =
            self.etcd.iter().flat_map(|etcd| [&etcd.tls.server_secret, &etcd.tls.client_secret]);
        let certificates = of_etcd.chain([&self.server_secret]).flatten();
        let secrets = passwords.map(|secret| &secret.name).chain(certificates);
        let archive = self.spec.backup.iter().map(|backup| &*backup.repository);
        let repositories = archive.chain(self.spec.restore.as_ref().map(|_| ANY));
        let repositories = repositories.map(|name| ("Repository", name.to_owned()));
        secrets.map(|name| ("Secret", name.clone())).chain(repositories).collect()
    }

    /// Those of a Restore's own etcd are reached through its target's.
    pub fn service_names(&self) -> Vec<String> {
        let names = self.names();
        match (&self.etcd, &self.prepares) {
            (None, _) => vec![names.write_service(), names.read_service()],
            (Some(_), None) => vec![names.client_service(), names.peer_service()],
            (Some(_), Some(_)) => Vec::new(),
        }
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
        let tls = self.etcd.as_ref().map(|etcd| json!([etcd.tls.mode, etcd.tls.server_secret]));
        let template = self.spec.pod_template.as_ref().filter(|one| **one != Default::default());
        let mut asked = json!([image, self.series, resources, tls]).to_string();
        asked.extend(template.map(|template| json!(template).to_string()));
        fingerprint(asked + &self.account.revision().unwrap_or_default())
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
            Database::validate(Kind::Postgres, &object).unwrap().pod_revision("postgres:17")
        };
        let templates = [json!(null), json!({}), json!({"spec": {"nodeSelector": {"a": "b"}}})];
        assert_eq!(
            templates.map(revision),
            ["f062b6cd3824a1ef", "f062b6cd3824a1ef", "518097b4fb9f69b8"]
        );
    }
}
