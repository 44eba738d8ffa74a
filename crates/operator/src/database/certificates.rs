//! A database's authority and its instances' certificates: making, renewing and replacing them.

use anyhow::{Context, Result, anyhow};
use holdfast_api::condition::Verdict;
use holdfast_api::database::Kind;
use holdfast_api::fingerprint;
use holdfast_api::names::{Names, annotation};
use holdfast_net::{Authority, Identity, Keyring, certificate};
use holdfast_plan::certificates::{self, AUTHORITY_RENEWAL, LIFETIME, RENEWAL, Step, TrustState};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use super::secrets::{self, Entries};
use super::spec::Database;
use crate::events::{self, Event};
use crate::kube_api::{Namespace, resource};
use crate::objects::secret_entries;

pub const REFUSED: &str = "CertificateRefused";
pub const WAITING_FOR_CLIENTS: &str = "WaitingForClients";

pub struct Certificates {
    /// Or what to mend. Without one, the instances go on with the certificates that they have.
    authority: Result<Authority, String>,
    pub keys: Keyring,
    /// What a change waits for, or why the user's certificate is not used.
    pub verdict: Option<Verdict>,
    /// When the passing of time next changes anything, if that can be soon.
    pub deadline: Option<Timestamp>,
}

impl Certificates {
    pub fn authority(&self) -> Result<&Authority> {
        usable(&self.authority)
    }

    /// Another certificate of the database's: the `stored` one, or else a new one. It changes its
    /// authority when the servers do, since by then they all trust the new one.
    pub fn in_step(
        &self,
        stored: &Entries,
        issue: impl FnOnce(&Authority) -> Result<Identity>,
    ) -> Result<Identity> {
        let own = &self.keys.own;
        let present = self.authority.as_ref().ok().map(|authority| &authority.certificate);
        let signers = present
            .filter(|present| certificate::is_signed_by(&own.certificate, present))
            .unwrap_or(&own.authority);
        let will_do = |issued: &Identity| {
            let end = certificate::expiry(&issued.certificate).unwrap_or(Timestamp::UNIX_EPOCH);
            certificate::is_signed_by(&issued.certificate, signers)
                && (end.duration_since(Timestamp::now()) > RENEWAL || present.is_none())
        };
        let issued = Identity::read(|key| stored.get(key).cloned().context("it is missing"));
        let issued = issued.ok().filter(will_do).map_or_else(|| issue(self.authority()?), Ok)?;
        Ok(Identity { authority: own.authority.clone(), ..issued })
    }

    pub fn revision(&self) -> String {
        fingerprint(self.keys.text())
    }
}

fn usable(authority: &Result<Authority, String>) -> Result<&Authority> {
    authority.as_ref().map_err(|why| anyhow!("{why}"))
}

pub async fn ensure(
    namespace: Namespace<'_>,
    object: &DynamicObject,
    database: &Database,
    observed: &Observed,
) -> Result<Certificates> {
    let (name, now) = (database.names().tls_secret(), Timestamp::now());
    let authority = authority(namespace, database, observed).await?;
    let hosts = hosts(namespace, database);
    let issue = || usable(&authority)?.issue_as(database.engine.certified_user(), &hosts);
    let live = observed.get::<Secret>(&name);
    let stored = live.and_then(|live| Keyring::read(|key| entry(live, key)).ok());
    let mut keys = stored.map_or_else(|| issue().map(Keyring::from), Ok)?;
    let behind = behind(database, observed, &fingerprint(keys.text()));
    let changed_at =
        live.and_then(|live| live.annotations().get(annotation::CHANGED_AT)?.parse().ok());
    let present = authority.as_ref().map_or("", |authority| &authority.certificate);
    let standing = TrustState {
        trusts_it: certificate::includes(&keys.own.authority, present),
        trusts_others: !certificate::includes(present, &keys.own.authority),
        signed_by_it: certificate::is_signed_by(&keys.own.certificate, present),
        has_every_name: certificate::names_all(&keys.own.certificate, &hosts),
        expires_at: certificate::expiry(&keys.own.certificate).unwrap_or(now),
        changed_at: changed_at.unwrap_or(Timestamp::UNIX_EPOCH),
        has_spread: behind.is_none(),
    };
    let step = match authority {
        Ok(_) => certificates::next(standing, database.overlap, now),
        Err(_) => Step::Rest,
    };
    let news = match step {
        Step::Trust => {
            keys.own.authority = certificate::join(&keys.own.authority, present);
            Some("a new authority is trusted beside the old one")
        }
        Step::Issue => {
            keys.own = Identity { authority: keys.own.authority, ..issue()? };
            Some("the instances have a new certificate")
        }
        Step::DropOthers => {
            keys.own.authority = present.into();
            Some("the old authority is no longer trusted")
        }
        Step::Rest | Step::WaitForInstances | Step::WaitForClients(_) => None,
    };
    let refusal = match provided(namespace, database).await? {
        Ok(wanted) => {
            show(&mut keys, wanted, behind.is_none());
            None
        }
        Err(why) => Some(why),
    };
    let refusal = authority.as_ref().err().cloned().or(refusal);
    let refusal = refusal.map(|why| Verdict::no(REFUSED, why));
    // Replicas could not connect with one that has ended.
    let server_ends = keys.server_end();
    keys.server.take_if(|_| server_ends.is_some_and(|end| end <= now));
    let note = news.map(|_| json!({annotation::CHANGED_AT: now}));
    secrets::write(namespace, database, &name, live, keys.entries(), &Keyring::OPTIONAL, note)
        .await?;
    if let Some(message) = news {
        let news = Event {
            is_warning: false,
            reason: "Certificates",
            id: &fingerprint(keys.text()),
            message,
        };
        events::record(namespace, object, news).await;
    }

    let (waiting, read_by) = match (step, behind) {
        (Step::WaitForClients(until), _) => {
            let why = format!(
                "the authority is being replaced, and clients have until {until:.0} to read their Secret again (spec.tls.overlap)"
            );
            (Some(Verdict::no(WAITING_FOR_CLIENTS, why)), Some(until))
        }
        (_, Some(pod)) => (
            Some(Verdict::yes(
                "LoadingCertificates",
                format!("{pod} has yet to use the new certificates"),
            )),
            None,
        ),
        _ => (news.map(|news| Verdict::yes("LoadingCertificates", news)), None),
    };
    let deadline = read_by.into_iter().chain(keys.server_end()).min();
    Ok(Certificates { authority, keys, verdict: refusal.or(waiting), deadline })
}

/// A pod that does not run with this revision. One that is made later starts with it.
fn behind(database: &Database, observed: &Observed, revision: &str) -> Option<String> {
    let is_behind = |(ordinal, pod): &(_, &DynamicObject)| {
        let report = observed.record_map.reports.get(*ordinal);
        let own = report.filter(|report| pod.uid().as_ref() == Some(&report.pod_uid));
        own.is_none_or(|report| report.certificates != revision)
    };
    observed.pods.iter().find(is_behind).map(|(ordinal, _)| database.names().instance(*ordinal))
}

/// Has clients shown the user's certificate, once every replica trusts its authority.
fn show(keys: &mut Keyring, wanted: Option<Identity>, has_spread: bool) {
    let (authorities, server) =
        wanted.map(|one| (one.authority, (one.certificate, one.key))).unzip();
    let authorities = authorities.unwrap_or_default();
    let is_trusted = certificate::includes(&keys.server_authorities, &authorities);
    // Without a change of authority, a renewal must not wait for an instance that is down.
    let is_renewal = keys.server_authorities == authorities && keys.server.is_some();
    if !is_trusted {
        keys.server_authorities = certificate::join(&keys.server_authorities, &authorities);
    } else if keys.server != server && (has_spread || is_renewal) {
        keys.server = server;
    } else if keys.server == server && has_spread {
        keys.server_authorities = authorities;
    }
}

/// The inner error says what to mend.
async fn provided(
    namespace: Namespace<'_>,
    database: &Database,
) -> Result<Result<Option<Identity>, String>> {
    let Some(name) = &database.server_secret else { return Ok(Ok(None)) };
    Ok(server_identity(namespace, &database.name, name).await?.map(Some))
}

/// The certificate in the Secret `name`, if it will do for a PostgreSQL or a MySQL.
pub async fn server_identity(
    namespace: Namespace<'_>,
    database: &str,
    name: &str,
) -> Result<Result<Identity, String>> {
    let host = format!("{}.{}.svc", Names(database).write_service(), namespace.name);
    let secret = namespace.get(&resource::<Secret>(), name).await?;
    let checked = secrets::identity_in(name, secret.as_ref(), None).and_then(|identity| {
        identity
            .check_serves(&host)
            .with_context(|| format!("spec.tls: mend the Secret {name}"))?;
        Ok(identity)
    });
    Ok(checked.map_err(|error| format!("{error:#}")))
}

/// The names that the servers are reached by.
fn hosts(namespace: Namespace, database: &Database) -> Vec<String> {
    let names = database.names();
    let mut stems = match database.kind {
        Kind::Postgres => [[names.write_service(), names.read_service()], names.poolers()].concat(),
        Kind::MySQL => vec![names.write_service(), names.read_service()],
        Kind::Etcd => {
            vec![names.client_service(), format!("*.{}", database.claim_names().peer_service())]
        }
    };
    for alias in &database.spec.aliases {
        stems.push(alias.name.clone());
        stems.extend(alias.hostname.as_ref().map(|host| format!("{host}.{}", alias.name)));
    }
    names_in_dns(namespace, stems)
}

/// Each way to write the name of each of these Services.
pub(super) fn names_in_dns(
    namespace: Namespace,
    stems: impl IntoIterator<Item = String>,
) -> Vec<String> {
    let suffixes = ["", ".{}", ".{}.svc", ".{}.svc.cluster.local"]
        .map(|suffix| suffix.replace("{}", namespace.name));
    stems
        .into_iter()
        .flat_map(|stem| suffixes.iter().map(move |suffix| format!("{stem}{suffix}")))
        .collect()
}

/// The one in `NAME-ca`, which is made anew if it is missing or near its end.
async fn authority(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<Result<Authority, String>> {
    let name = database.names().authority_secret();
    let live = observed.get::<Secret>(&name);
    match live.map(stored_authority) {
        Some(Err(error)) => return Ok(Err(format!("mend or delete the Secret {name}: {error:#}"))),
        Some(Ok((stored, end)))
            if end.duration_since(Timestamp::now()) > AUTHORITY_RENEWAL
                || !stored.is_generated() =>
        {
            return Ok(Ok(stored));
        }
        _ => {}
    }
    let new = Authority { lifetime: LIFETIME, ..Authority::generate()? };
    let entries = Entries::from([
        ("ca.crt".into(), new.certificate.clone()),
        ("ca.key".into(), new.key.clone()),
    ]);
    secrets::write(namespace, database, &name, live, entries, &[], None).await.map(|_| Ok(new))
}

/// With its end. One that cannot sign must not come to be trusted.
fn stored_authority(secret: &DynamicObject) -> Result<(Authority, Timestamp)> {
    let (certificate, key) = (entry(secret, "ca.crt")?, entry(secret, "ca.key")?);
    let end = certificate::expiry(&certificate)?;
    let stored = Authority { certificate, key, lifetime: LIFETIME };
    stored.issue(&[])?;
    Ok((stored, end))
}

fn entry(secret: &DynamicObject, key: &str) -> Result<String> {
    secret_entries(secret)?.remove(key).with_context(|| {
        format!("the Secret {} has lost its key {key}: put it back", secret.name_any())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_certificate_is_shown_only_while_its_authority_is_trusted_everywhere() {
        let [own, first, second] = [(); 3].map(|()| Authority::generate().unwrap());
        let mut keys = Keyring::from(own.issue(&[]).unwrap());
        for wanted in [Some(&first), Some(&first), Some(&second), None] {
            let wanted = wanted.map(|authority| authority.issue(&[]).unwrap());
            for _ in 0..3 {
                // Any instance may still run with the last keys that had spread.
                let spread = keys.clone();
                for has_spread in [true, false, false] {
                    show(&mut keys, wanted.clone(), has_spread);
                    for (server, replica) in [(&keys, &spread), (&spread, &keys)] {
                        let (shown, trusted) =
                            (server.served().certificate, replica.served().authority);
                        assert!(certificate::is_signed_by(&shown, &trusted));
                    }
                }
            }
            let expected = wanted.map(|one| (one.authority, (one.certificate, one.key))).unzip();
            assert_eq!(
                (&keys.server_authorities, &keys.server),
                (&expected.0.unwrap_or_default(), &expected.1)
            );
        }
    }
}
