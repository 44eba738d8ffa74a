//! The Secret of each of a database's users, and the roster that follows from them.

use anyhow::Result;
use holdfast_api::condition::Verdict;
use holdfast_api::database::access::{Holder, Login, Roster, SecretKey};
use holdfast_api::fingerprint;
use holdfast_api::names::{annotation, label};
use holdfast_engine::{Account, Relational};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::DynamicObject;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;

use super::observe::Observed;
use super::secrets::{self, Accounts};
use super::spec::Database;
use crate::kube_api::{Namespace, resource};
use crate::objects::secret_entries;

pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    engine: &dyn Relational,
    authority: &str,
) -> Result<Accounts> {
    let (names, access) = (database.names(), &database.access);
    let host = format!("{}.{}.svc", names.write_service(), namespace.name);
    let (mut roster, mut trouble, mut rotations) = (access.roster.clone(), None, Vec::new());
    for user in &access.holders {
        let secret = names.login_secret(&user.name);
        let live = observed.get::<Secret>(&secret);
        let now = Timestamp::now();
        // A Restore's own database must keep the passwords of its target, and a standby its source's.
        let may_rotate = database.prepares.is_none() && database.standby.is_none();
        let rotation = live.filter(|_| may_rotate).and_then(|live| next_rotation(user, live));
        let is_due = rotation.is_some_and(|time| time <= now);
        let supplied = match &user.password.password_secret {
            Some(source) => supplied(namespace, database, user, source, is_due)
                .await?
                .map_err(|why| {
                    trouble = Some(Verdict::no("PasswordMissing", format!("{}: {why}", user.name)))
                })
                .ok(),
            None => None,
        };
        // Until its own password can be read, a user keeps the last one, or has one that is generated.
        let password = match supplied {
            Some(password) => password,
            None if is_due => generate(),
            None => own_password(namespace, database, user, live).await?,
        };
        // The write to a Secret that is new or due brings another round, which finds its next time.
        rotations.extend(rotation.filter(|_| !is_due));
        let note = is_due.then(|| json!({annotation::CHANGED_AT: now}));
        let account = Account { user: user.name.clone(), password, database: user.home.clone() };
        let entries = [
            ("type", engine.scheme().to_owned()),
            ("uri", engine.uri(&host, &account)),
            ("host", host.clone()),
            ("port", engine.port().to_string()),
            ("username", account.user),
            ("password", account.password),
            ("database", account.database),
            ("ca.crt", authority.into()),
        ];
        let entries = entries.map(|(key, value)| (key.to_owned(), value)).into();
        let revision =
            secrets::write(namespace, database, &secret, live, entries, &[], note).await?;
        roster.logins.push(Login {
            user: user.name.clone(),
            secret,
            revision,
            grants: user.grants.clone(),
        });
    }
    remove_leavers(namespace, database, observed, &roster).await?;
    let (revision, deadline) =
        (fingerprint(json!(roster).to_string()), rotations.into_iter().min());
    Ok(Accounts { revision, roster, trouble, deadline })
}

fn next_rotation(user: &Holder, secret: &DynamicObject) -> Option<Timestamp> {
    let rotated =
        secret.annotations().get(annotation::CHANGED_AT).and_then(|time| time.parse().ok());
    let since = rotated.or(secret.creation_timestamp().map(|time| time.0))?;
    since.checked_add(user.password.rotate_every.as_ref()?.duration().ok()?).ok()
}

fn generate() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), 32)
}

/// A password that was put there from a file may start with a byte order mark and end in a
/// newline, which nobody would type.
fn password_in(secret: &DynamicObject, key: &str) -> Result<Option<String>> {
    let password = secret_entries(secret)?.remove(key).unwrap_or_default();
    Ok(Some(password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
        .filter(|password| !password.is_empty()))
}

async fn supplied(
    namespace: Namespace<'_>,
    database: &Database,
    user: &Holder,
    SecretKey { name, key, generate: may_write }: &SecretKey,
    is_due: bool,
) -> Result<Result<String, String>> {
    let (owner, mut live) = (&database.owner, namespace.get(&resource::<Secret>(), name).await?);
    if *may_write && database.prepares.is_none() {
        let holder = live.as_ref().and_then(|live| live.labels().get(label::DATABASE));
        if let Some(other) =
            holder.filter(|one| **one != database.name && user.password.rotate_every.is_some())
        {
            return Ok(Err(format!(
                "the Secret {name} belongs to the database {other}: name another, or remove rotateEvery"
            )));
        }
        let entries = json!({"username": user.name, key: generate()});
        let secret = match live {
            None => {
                let body = json!({"stringData": entries});
                namespace.create(&owner.kept_object(&resource::<Secret>(), name, body)).await?
            }
            Some(live) if is_due => namespace.merge(&live, json!({"stringData": entries})).await?,
            Some(live) => live,
        };
        if owner.conflict(&secret).is_none() {
            owner.set_owns(namespace, &secret, database.deletes_data()).await?;
        }
        live = Some(secret);
    }
    Ok(match live {
        Some(secret) => password_in(&secret, key)?
            .ok_or(format!("the Secret {name} has no text under the key {key}: add it")),
        None => Err(format!("the Secret {name} does not exist: create it")),
    })
}

async fn own_password(
    namespace: Namespace<'_>,
    database: &Database,
    user: &Holder,
    live: Option<&DynamicObject>,
) -> Result<String> {
    // Volumes that another database will switch to must already take its passwords.
    let inherited = match (live, &database.prepares) {
        (None, Some(_)) => {
            namespace
                .get(&resource::<Secret>(), &database.claim_names().login_secret(&user.name))
                .await?
        }
        _ => None,
    };
    let stored =
        live.or(inherited.as_ref()).map(|secret| password_in(secret, "password")).transpose()?;
    Ok(stored.flatten().unwrap_or_else(generate))
}

/// Deletes the Secrets of the users that the agents were last told of, and that the spec has dropped.
async fn remove_leavers(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    roster: &Roster,
) -> Result<()> {
    let last = observed.last_config(database);
    for login in last.iter().flat_map(|config| &config.roster.logins) {
        if !roster.logins.iter().any(|stays| stays.secret == login.secret)
            && let Some(secret) = namespace.get(&resource::<Secret>(), &login.secret).await?
            && database.owner.conflict(&secret).is_none()
        {
            namespace.delete(&secret, false).await?;
        }
    }
    Ok(())
}
