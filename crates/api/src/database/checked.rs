//! The spec of any kind of database, checked and in one form.

use std::time::Duration;

use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::access::client_auth::{ClientAuth, HostRule};
use super::access::mysql::User;
use super::access::{Access, Password};
use super::etcd::{EtcdSpec, Release, TlsMode};
use super::mysql::{MySQLSpec, ROOT};
use super::pooler::Pooler;
use super::postgres::{Initdb, PostgresSpec};
use super::replication::{Failover, Mode, ReplicationSpec};
use super::service::Exposure;
use super::standby::{Remote, StandbySpec};
use super::{DatabaseSpec, Kind, Resources};
use crate::backup::restore::{Choice, FirstData, IfMissing};
use crate::quantity;
use crate::scalar::Size;

/// No container starts with a lower limit.
const LEAST_MEMORY: u64 = 1 << 20;

/// What a kind has no field for is empty.
pub struct CheckedSpec {
    pub common: DatabaseSpec,
    pub memory: Option<u64>,
    pub volume_bytes: u64,
    pub grow_to: Option<u64>,
    pub mode: Mode,
    pub failover_after: Duration,
    pub unreachable_after: Option<Duration>,
    pub max_replica_lag: Option<Duration>,
    pub rebuild_after: Duration,
    pub read_service: Option<Exposure>,
    /// The Secret of the user's certificate that clients are shown in place of Holdfast's.
    pub server_secret: Option<String>,
    /// For how long an old CA stays trusted.
    pub overlap: SignedDuration,
    pub access: Access,
    pub client_auth: ClientAuth,
    pub initdb: Initdb,
    pub allow_collation_change: bool,
    /// In the order of their names.
    pub poolers: [Option<Pooler>; 2],
    pub standby: Option<StandbySpec>,
    pub clone: Option<Remote>,
    pub client_tls: Option<ClientTls>,
    pub keep_history: Option<Duration>,
}

/// How clients connect where they have certificates in place of logins.
pub struct ClientTls {
    pub mode: TlsMode,
    /// The pods mount this one.
    pub server_secret: Option<String>,
    pub client_secret: Option<String>,
}

fn decode<T: DeserializeOwned>(spec: &Value) -> Result<T, String> {
    T::deserialize(spec).map_err(|error| format!("spec: {error}"))
}

impl CheckedSpec {
    /// The API server refuses most of this already, unless its policies were not installed.
    pub fn read(kind: Kind, spec: &Value) -> Result<Self, String> {
        let checked = match kind {
            Kind::Postgres => Self::of_postgres(decode(spec)?),
            Kind::MySQL => Self::of_mysql(decode(spec)?),
            Kind::Etcd => Self::of_etcd(decode(spec)?),
        }?;
        kind.check_parameters(&checked.common.parameters).map(|()| checked)
    }

    fn of_postgres(mut spec: PostgresSpec) -> Result<Self, String> {
        // Its first data is found as that of a restore.
        if let Some(StandbySpec { repository: repository @ Some(_), source, lineage, .. }) =
            spec.standby.clone()
        {
            let choice = Choice { repository, source, lineage, ..Choice::default() };
            spec.database.restore =
                Some(FirstData { choice, if_missing: IfMissing::Fail, repeat: true });
        }
        spec.pg_hba.iter().try_for_each(HostRule::check)?;
        let poolers = [spec.pooler, spec.read_pooler];
        for (field, pooler) in ["spec.pooler", "spec.readPooler"].into_iter().zip(&poolers) {
            pooler.iter().try_for_each(|pooler| pooler.check(field))?;
        }
        Ok(CheckedSpec {
            access: spec.access.completed(poolers.iter().any(Option::is_some))?,
            client_auth: ClientAuth { rules: spec.pg_hba, tokens: None },
            initdb: spec.initdb.unwrap_or_default(),
            allow_collation_change: spec.allow_collation_change,
            poolers,
            standby: spec.standby,
            clone: spec.clone,
            ..Self::of_shared(spec.database, spec.replication)?
        })
    }

    fn of_mysql(spec: MySQLSpec) -> Result<Self, String> {
        let MySQLSpec { database, replication, mut access, root_password_secret } = spec;
        access.users.extend(root_password_secret.map(|secret| User {
            name: ROOT.into(),
            password: Password { password_secret: Some(secret), rotate_every: None },
            grants: Vec::new(),
        }));
        Ok(CheckedSpec { access: access.completed()?, ..Self::of_shared(database, replication)? })
    }

    fn of_etcd(
        EtcdSpec { database, tls, keep_history, failover }: EtcdSpec,
    ) -> Result<Self, String> {
        database.version.0.to_string().parse::<Release>()?;
        let failover = Failover { rebuild_after: failover.rebuild_after, ..Failover::default() };
        Ok(CheckedSpec {
            overlap: tls.rotation.overlap()?,
            client_tls: Some(ClientTls {
                mode: tls.mode,
                server_secret: tls.server_secret,
                client_secret: tls.client_secret,
            }),
            keep_history: Some(keep_history.duration()?),
            unreachable_after: None,
            max_replica_lag: None,
            ..Self::of_shared(database, ReplicationSpec { failover, ..ReplicationSpec::default() })?
        })
    }

    fn of_shared(common: DatabaseSpec, replication: ReplicationSpec) -> Result<Self, String> {
        common.pod_template.iter().try_for_each(|template| template.check("spec"))?;
        for (field, exposure) in
            [("spec.service", &common.service), ("spec.readService", &replication.read_service)]
        {
            exposure.iter().try_for_each(|exposure| exposure.metadata.check(field))?;
        }
        let max_replica_lag = Some(replication.max_replica_lag()?);
        let (storage, tls) = (&common.storage, replication.tls.unwrap_or_default());
        let grow_to = storage.grow_to.as_ref().map(Size::bytes).transpose();
        Ok(CheckedSpec {
            memory: common.resources.as_ref().map(memory).transpose()?.flatten(),
            volume_bytes: storage
                .volume
                .size
                .bytes()
                .map_err(|error| format!("spec.storage.size: {error}"))?,
            grow_to: grow_to.map_err(|error| format!("spec.storage.growTo: {error}"))?,
            mode: replication.durability.mode(common.instances),
            failover_after: replication.failover.after.duration()?,
            unreachable_after: replication.failover.unreachable_after()?,
            max_replica_lag,
            rebuild_after: replication.failover.rebuild_after.duration()?,
            read_service: replication.read_service,
            overlap: tls.rotation.overlap()?,
            server_secret: tls.server_secret,
            access: Access::default(),
            client_auth: ClientAuth::default(),
            initdb: Initdb::default(),
            allow_collation_change: false,
            poolers: [None, None],
            standby: None,
            clone: None,
            client_tls: None,
            keep_history: None,
            common,
        })
    }
}

fn memory(resources: &Resources) -> Result<Option<u64>, String> {
    let Some(amount) = resources.memory() else { return Ok(None) };
    let bytes =
        quantity::bytes(&amount.to_string()).map_err(|error| format!("spec.resources: {error}"))?;
    // A limit of 0 is none.
    if resources.limits.contains_key("memory") && (1..LEAST_MEMORY).contains(&bytes) {
        return Err(format!(
            "spec.resources.limits.memory: {amount} is {}, in which nothing can run: write a unit such as Mi or Gi",
            quantity::display(bytes)
        ));
    }
    Ok(Some(bytes))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_limit_of_memory_with_a_mistaken_unit_is_refused_by_name() {
        let read = |bound: &str, amount: &str| {
            let spec = json!({"version": "17", "storage": {"size": "1Gi"}, "resources": {bound: {"memory": amount}}});
            CheckedSpec::read(Kind::Postgres, &spec).map(|spec| spec.memory)
        };
        assert_eq!(read("limits", "512Mi"), Ok(Some(512 << 20)));
        assert_eq!(read("requests", "512m"), Ok(Some(1)));
        for amount in ["512m", "512"] {
            assert!(
                read("limits", amount).unwrap_err().starts_with("spec.resources.limits.memory")
            );
        }
    }
}
