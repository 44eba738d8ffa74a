//! The Secret of each of a database's users, and the roster that follows from them.

use anyhow::Result;
use holdfast_api::access::{Login, Roster, SecretKey, User};
use holdfast_api::condition::Verdict;
use holdfast_api::fingerprint;
use holdfast_engine::{Account, Relational};
use k8s_openapi::api::core::v1::Secret;
use kube::api::DynamicObject;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;

use super::observe::Observed;
use super::secrets::{self, Accounts};
use super::spec::Database;
use crate::cluster::{Namespace, resource};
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
    let (mut roster, mut trouble) =
        (Roster { logins: Vec::new(), databases: access.databases.clone() }, None);
    for user in &access.users {
        let secret = names.login_secret(&user.name);
        let live = observed.get::<Secret>(&secret);
        let supplied = match &user.password_secret {
            Some(source) => supplied(namespace, source)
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
            None => own_password(namespace, database, user, live).await?,
        };
        let account = Account { user: user.name.clone(), password, database: access.home_of(user) };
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
            secrets::write(namespace, database, &secret, live, entries, &[], None).await?;
        roster.logins.push(Login {
            user: user.name.clone(),
            secret,
            revision,
            grants: user.grants.clone(),
        });
    }
    remove_leavers(namespace, database, observed, &roster).await?;
    Ok(Accounts { revision: fingerprint(json!(roster).to_string()), roster, trouble })
}

/// A password that was put there from a file ends in a newline, which nobody would type.
fn password_in(secret: &DynamicObject, key: &str) -> Result<Option<String>> {
    let password = secret_entries(secret)?.remove(key).unwrap_or_default();
    Ok(Some(password.trim_end_matches(['\r', '\n']).to_owned())
        .filter(|password| !password.is_empty()))
}

async fn supplied(
    namespace: Namespace<'_>,
    SecretKey { name, key }: &SecretKey,
) -> Result<Result<String, String>> {
    Ok(match namespace.get(&resource::<Secret>(), name).await? {
        Some(secret) => password_in(&secret, key)?
            .ok_or(format!("the Secret {name} has no text under the key {key}: add it")),
        None => Err(format!("the Secret {name} does not exist: create it")),
    })
}

async fn own_password(
    namespace: Namespace<'_>,
    database: &Database,
    user: &User,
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
    Ok(stored.flatten().unwrap_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), 32)))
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
