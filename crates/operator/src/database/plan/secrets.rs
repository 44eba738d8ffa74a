//! A database's Secrets: its certificates, and what its clients sign in with.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::ClientTls;
use holdfast_api::database::access::{APP, Roster};
use holdfast_api::database::etcd::TlsMode;
use holdfast_api::fingerprint;
use holdfast_api::names::annotation::CHANGED_AT;
use holdfast_engine::Topology;
use holdfast_net::Identity;
use holdfast_plan::kubernetes::is_deleted;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::certificates::{self, Certificates};
use super::{Groups, Part, logins};
use crate::database::observe::Observed;
use crate::kube_api::Write;
use crate::objects::{self, Entries, secret_entries};

const TLS_KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

/// What the Secrets give the agents, as they are stored now.
pub(super) struct Secrets {
    pub certificates: Certificates,
    pub roster: Roster,
    /// Where clients have no logins: changes whenever their Secret does.
    pub revision: Option<String>,
    /// Every one that a config would name exists, and none that it would forget.
    pub are_stored: bool,
    /// Of the Secrets of users that the spec has dropped, once all the others are as they should be.
    pub removals: Vec<Write>,
    /// Why a Secret of the user's cannot be used.
    pub trouble: Option<Verdict>,
    /// When the next password is to be rotated.
    pub deadline: Option<Timestamp>,
}

pub(super) fn plan(
    observed @ Observed { database, own, .. }: &Observed,
    groups: &mut Groups,
) -> Result<Secrets> {
    let mut writes = Vec::new();
    let certificates = certificates::plan(observed, &mut writes)?;
    let former = own
        .former_secrets
        .values()
        .filter(|secret| database.owner.has(*secret) && !is_deleted(*secret));
    let removals = Vec::from_iter(former.map(Write::delete));
    let logins =
        database.spec.access.holders.iter().map(|user| database.names().login_secret(&user.name));
    let are_stored = removals.is_empty()
        && certificates.stored_revision.is_some()
        && logins
            .chain([database.names().app_secret()])
            .all(|name| own.secrets.contains_key(&name));
    let mut secrets = Secrets {
        certificates,
        roster: database.spec.access.roster.clone(),
        revision: None,
        are_stored,
        removals,
        trouble: None,
        deadline: None,
    };
    match database.engine.topology() {
        Topology::Primary(engine) => logins::plan(observed, engine, &mut secrets, &mut writes),
        Topology::Raft(_) => of_clients(observed, &mut secrets, &mut writes)?,
    }
    secrets.removals.retain(|_| writes.is_empty());
    // Each holds a certificate that an earlier one has made or replaced.
    groups.in_order(Part::Core, writes);
    Ok(secrets)
}

/// Gives one of its own Secrets the `wanted` entries, and of the `optional` keys no other.
/// If that is a change, and `is_dated`, the Secret notes its time.
pub(super) fn write(
    Observed { database, own, now, .. }: &Observed,
    name: &str,
    wanted: Entries,
    optional: &[&str],
    is_dated: bool,
) -> Option<Write> {
    let Some(live) = own.secrets.get(name) else {
        return Some(Write::create(&objects::secret(database.owner.kept_metadata(name), wanted)));
    };
    let stored = secret_entries(live);
    let outdated =
        optional.iter().filter(|key| stored.contains_key(**key) && !wanted.contains_key(**key));
    let outdated = BTreeMap::from_iter(outdated.map(|key| (key, ())));
    let is_current =
        outdated.is_empty() && wanted.iter().all(|(key, value)| stored.get(key) == Some(value));
    let annotations = BTreeMap::from_iter(is_dated.then_some((CHANGED_AT, now)));
    (!is_current).then(|| Write::amend(live, json!({"metadata": {"annotations": annotations}, "data": outdated, "stringData": wanted})))
}

/// Changes with a Secret, and tells nothing of what that holds.
pub(super) fn revision(secret: Option<&Secret>) -> String {
    fingerprint(
        json!(secret.map(|secret| [&secret.metadata.uid, &secret.metadata.resource_version]))
            .to_string(),
    )
}

/// `NAME-app`, where clients have certificates.
fn of_clients(
    observed @ Observed { database, own, .. }: &Observed,
    secrets: &mut Secrets,
    writes: &mut Vec<Write>,
) -> Result<()> {
    let (name, tls) = (
        database.names().app_secret(),
        database.spec.client_tls.as_ref().context("spec.tls is missing")?,
    );
    let live = own.secrets.get(&name);
    secrets.revision = Some(revision(live));
    match endpoints(
        observed,
        tls,
        &live.map(secret_entries).unwrap_or_default(),
        &secrets.certificates,
    ) {
        // Members that run keep their certificates, and must still be looked after.
        Err(error) if live.is_some() => {
            secrets.trouble = Some(Verdict::no(Reason::CertificateRefused, format!("{error:#}")))
        }
        wanted => writes.extend(write(observed, &name, wanted?, &TLS_KEYS, false)),
    }
    Ok(())
}

fn endpoints(
    Observed { database, own, .. }: &Observed,
    tls: &ClientTls,
    stored: &Entries,
    certificates: &Certificates,
) -> Result<Entries> {
    let provided =
        |name: &str, authority| identity_in(name, own.given_secrets.get(name), authority);
    let mut entries = match (tls.mode, &tls.server_secret) {
        (TlsMode::None, _) => Entries::new(),
        (_, Some(server)) => {
            let authority = provided(server, None)?.authority;
            match &tls.client_secret {
                Some(client) => provided(client, Some(authority))?.entries(),
                None => [("ca.crt".into(), authority)].into(),
            }
        }
        _ => certificates.in_step(stored, |authority| authority.issue_to(APP))?.entries(),
    };
    let scheme = if tls.mode == TlsMode::None { "http" } else { "https" };
    let (host, port) = (database.host(&database.names().client_service()), database.engine.port());
    entries.insert("endpoints".into(), format!("{scheme}://{host}:{port}"));
    Ok(entries)
}

/// One of the user's own certificates, checked before any pod is given it.
pub(super) fn identity_in(
    name: &str,
    secret: Option<&Secret>,
    authority: Option<String>,
) -> Result<Identity> {
    let mut entries = secret_entries(
        secret.with_context(|| format!("spec.tls: the Secret {name} does not exist: create it"))?,
    );
    entries.extend(authority.map(|pem| ("ca.crt".into(), pem)));
    let identity = Identity::read(|key| {
        entries.get(key).cloned().with_context(|| format!("it has no key {key}"))
    });
    let checked = identity.and_then(|identity| identity.client_tls().map(|_| identity));
    checked.with_context(|| format!("spec.tls: mend the Secret {name}"))
}
