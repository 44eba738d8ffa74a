//! A database's authority and its instances' certificates: making, renewing and replacing them.

use anyhow::{Context, Result, anyhow};
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::fingerprint;
use holdfast_api::names::{Names, annotation};
use holdfast_net::{Authority, Identity, Keyring, certificate};
use holdfast_plan::certificates::{self, AUTHORITY_RENEWAL, LIFETIME, RENEWAL, Step, TrustState};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::secrets;
use crate::database::observe::Observed;
use crate::database::render::services::names_in_dns;
use crate::database::spec::Database;
use crate::kube_api::{Event, Write};
use crate::objects::{Entries, secret_entries};

pub(super) struct Certificates {
    /// Or what to mend. Without one, the instances go on with the certificates that they have.
    authority: Result<Authority, String>,
    /// As they are to be, and whether the Secrets have them so already.
    pub keys: Keyring,
    pub is_stored: bool,
    /// A fingerprint of what `NAME-tls` holds now.
    pub stored_revision: Option<String>,
    now: Timestamp,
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
                && (end.duration_since(self.now) > RENEWAL || present.is_none())
        };
        let issued = Identity::read(|key| stored.get(key).cloned().context("it is missing"));
        let issued = issued.ok().filter(will_do).map_or_else(|| issue(self.authority()?), Ok)?;
        Ok(Identity { authority: own.authority.clone(), ..issued })
    }
}

fn usable(authority: &Result<Authority, String>) -> Result<&Authority> {
    authority.as_ref().map_err(|why| anyhow!("{why}"))
}

pub(super) fn plan(
    observed @ Observed { database, own, .. }: &Observed,
    writes: &mut Vec<Write>,
) -> Result<Certificates> {
    let (name, now, hosts) = (database.names().tls_secret(), observed.now, hosts(database));
    let authority = match own
        .secrets
        .get(&database.names().authority_secret())
        .map(|live| stored_authority(live, now))
    {
        Some(Ok(None)) | None => Ok(new_authority(observed, writes)?),
        Some(Ok(Some(stored))) => Ok(stored),
        Some(Err(error)) => Err(format!(
            "mend or delete the Secret {}: {error:#}",
            database.names().authority_secret()
        )),
    };
    let issue = || usable(&authority)?.issue_as(database.engine.certified_user(), &hosts);
    let live = own.secrets.get(&name);
    let stored = live.and_then(|live| Keyring::read(|key| entry(live, key)).ok());
    let stored_revision = stored.as_ref().map(|keys| fingerprint(keys.text()));
    let mut keys = stored.map_or_else(|| issue().map(Keyring::from), Ok)?;
    // A pod that is made later starts with them.
    let behind = own.pods.keys().find(|ordinal| {
        own.report(**ordinal)
            .is_none_or(|report| Some(&report.certificates) != stored_revision.as_ref())
    });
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
        Ok(_) => certificates::next(standing, database.spec.overlap, now),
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
    let provided = database.spec.server_secret.as_ref().map(|name| {
        server_identity(&database.namespace, &database.name, name, own.given_secrets.get(name))
    });
    let refusal =
        provided.transpose().map(|wanted| show(&mut keys, wanted, behind.is_none())).err();
    let refusal = authority
        .as_ref()
        .err()
        .cloned()
        .or(refusal)
        .map(|why| Verdict::no(Reason::CertificateRefused, why));
    // Replicas could not connect with one that has ended.
    let server_ends = keys.server_end();
    keys.server.take_if(|_| server_ends.is_some_and(|end| end <= now));
    writes.extend(secrets::write(
        observed,
        &name,
        keys.entries(),
        &Keyring::OPTIONAL,
        news.is_some(),
    ));
    writes.extend(news.map(|message| {
        let event = Event {
            is_warning: false,
            reason: Reason::Certificates,
            id: &fingerprint(keys.text()),
            message,
        };
        Write::event(observed.object, event, now)
    }));

    let (waiting, read_by) = match step {
        Step::WaitForClients(until) => {
            let why = format!(
                "the authority is being replaced, and clients have until {until:.0} to read their Secret again (spec.tls.overlap)"
            );
            (Some(Verdict::no(Reason::WaitingForClients, why)), Some(until))
        }
        _ => {
            let why = behind.map(|ordinal| {
                format!(
                    "{} has yet to use the new certificates",
                    database.names().instance(*ordinal)
                )
            });
            (why.map(|why| Verdict::yes(Reason::LoadingCertificates, why)), None)
        }
    };
    let deadline = read_by.into_iter().chain(keys.server_end()).min();
    Ok(Certificates {
        authority,
        keys,
        is_stored: writes.is_empty(),
        stored_revision,
        now,
        verdict: refusal.or(waiting),
        deadline,
    })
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

/// The certificate in the Secret `name`, if it will do for a database that has one primary. The error says what to mend.
pub fn server_identity(
    namespace: &str,
    database: &str,
    name: &str,
    secret: Option<&Secret>,
) -> Result<Identity, String> {
    let host = format!("{}.{namespace}.svc", Names(database).write_service());
    let checked = secrets::identity_in(name, secret, None).and_then(|identity| {
        identity
            .check_serves(&host)
            .with_context(|| format!("spec.tls: mend the Secret {name}"))?;
        Ok(identity)
    });
    checked.map_err(|error| format!("{error:#}"))
}

/// The names that the servers are reached by.
fn hosts(database: &Database) -> Vec<String> {
    let mut services = database.engine.certified_services(database.names(), database.claim_names());
    for alias in &database.spec.common.aliases {
        services.push(alias.name.clone());
        services.extend(alias.hostname.as_ref().map(|host| format!("{host}.{}", alias.name)));
    }
    names_in_dns(database, services)
}

fn new_authority(observed: &Observed, writes: &mut Vec<Write>) -> Result<Authority> {
    let new = Authority { lifetime: LIFETIME, ..Authority::generate()? };
    let entries = Entries::from([
        ("ca.crt".into(), new.certificate.clone()),
        ("ca.key".into(), new.key.clone()),
    ]);
    writes.extend(secrets::write(
        observed,
        &observed.database.names().authority_secret(),
        entries,
        &[],
        false,
    ));
    Ok(new)
}

/// `None` if it is Holdfast's own, and near its end. One that cannot sign must not come to be trusted.
fn stored_authority(secret: &Secret, now: Timestamp) -> Result<Option<Authority>> {
    let (certificate, key) = (entry(secret, "ca.crt")?, entry(secret, "ca.key")?);
    let end = certificate::expiry(&certificate)?;
    let stored = Authority { certificate, key, lifetime: LIFETIME };
    stored.issue(&[])?;
    Ok((end.duration_since(now) > AUTHORITY_RENEWAL || !stored.is_generated()).then_some(stored))
}

fn entry(secret: &Secret, key: &str) -> Result<String> {
    secret_entries(secret).remove(key).with_context(|| {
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
