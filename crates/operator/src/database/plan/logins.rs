//! The Secret of each of a database's users, and the roster that follows from them.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::access::{Holder, Login, Roster, SecretKey};
use holdfast_api::fingerprint;
use holdfast_api::names::{annotation, label};
use holdfast_engine::{Account, Relational};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;

use super::secrets::{self, Secrets};
use crate::database::observe::Observed;
use crate::kube_api::Write;
use crate::objects::{self, secret_entries};

const POOLER_URI: &str = "pooler-uri";

pub(super) fn plan(
    observed @ Observed { database, own, now, .. }: &Observed,
    engine: &dyn Relational,
    secrets: &mut Secrets,
    writes: &mut Vec<Write>,
) {
    let (host, authority) = (
        database.host(&database.names().write_service()),
        secrets.certificates.keys.served().authority,
    );
    // A staging database must keep the passwords of its target, and a standby its source's.
    let may_rotate = database.prepares.is_none() && database.spec.standby.is_none();
    for user in &database.spec.access.holders {
        let secret = database.names().login_secret(&user.name);
        let live = own.secrets.get(&secret);
        let rotation = live.filter(|_| may_rotate).and_then(|live| next_rotation(user, live));
        let is_due = rotation.is_some_and(|time| time <= *now);
        let supplied = user
            .password
            .password_secret
            .as_ref()
            .map(|source| supplied(observed, user, source, is_due, writes));
        if let Some(Err(why)) = &supplied {
            secrets.trouble =
                Some(Verdict::no(Reason::PasswordMissing, format!("{}: {why}", user.name)));
        }
        // Until its own password can be read, a user keeps the last one, or has one that is generated.
        // Volumes that another database will switch to must already take its passwords.
        let inherited = database
            .prepares
            .as_ref()
            .and(own.given_secrets.get(&database.claim_names().login_secret(&user.name)));
        let last = live
            .or(inherited)
            .filter(|_| !is_due)
            .and_then(|secret| password_in(secret, "password"));
        let password = supplied.and_then(Result::ok).or(last).unwrap_or_else(generate);
        // The write to a Secret that is new or due brings another look, which finds its next time.
        secrets.deadline = secrets.deadline.into_iter().chain(rotation.filter(|_| !is_due)).min();

        let account = Account { user: user.name.clone(), password, database: user.home.clone() };
        let entries = [
            ("type", engine.scheme()),
            ("uri", &engine.uri(&host, &account)),
            ("jdbc-uri", &engine.jdbc_uri(&host, &account)),
            ("read-uri", &engine.uri(&database.host(&database.names().read_service()), &account)),
            ("host", &host),
            ("port", &engine.port().to_string()),
            ("username", &account.user),
            ("password", &account.password),
            ("database", &account.database),
            ("ca.crt", &authority),
        ];
        let mut entries = objects::labels(entries);
        if let [Some(_), _] = database.spec.poolers {
            let [pooler, _] = database.names().poolers();
            entries.insert(POOLER_URI.into(), engine.uri(&database.host(&pooler), &account));
        }
        writes.extend(secrets::write(observed, &secret, entries, &[POOLER_URI], is_due));
        secrets.roster.logins.push(Login {
            user: user.name.clone(),
            secret,
            revision: secrets::revision(live),
            grants: user.grants.clone(),
        });
    }
}

/// Changes whenever the roster or a password may have.
pub(super) fn revision(roster: &Roster) -> String {
    fingerprint(json!(roster).to_string())
}

fn next_rotation(user: &Holder, secret: &Secret) -> Option<Timestamp> {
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
fn password_in(secret: &Secret, key: &str) -> Option<String> {
    let password = secret_entries(secret).remove(key)?;
    Some(password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
        .filter(|password| !password.is_empty())
}

/// The error says what to mend.
fn supplied(
    Observed { database, own, .. }: &Observed,
    user: &Holder,
    source: &SecretKey,
    is_due: bool,
    writes: &mut Vec<Write>,
) -> Result<String, String> {
    let (SecretKey { name, key, .. }, live) = (source, own.given_secrets.get(&source.name));
    if source.generate && database.prepares.is_none() {
        let holder = live.and_then(|live| live.labels().get(label::DATABASE));
        if let Some(other) =
            holder.filter(|one| **one != database.name && user.password.rotate_every.is_some())
        {
            return Err(format!(
                "the Secret {name} belongs to the database {other}: name another, or remove rotateEvery"
            ));
        }
        if live.is_none() || is_due {
            let password = generate();
            let entries = objects::labels([("username", &*user.name), (key, &password)]);
            writes.push(match live {
                None => {
                    Write::create(&objects::secret(database.owner.kept_metadata(name), entries))
                }
                Some(live) => Write::amend(live, json!({"stringData": entries})),
            });
            return Ok(password);
        }
    }
    let live = live.ok_or(format!("the Secret {name} does not exist: create it"))?;
    password_in(live, key)
        .ok_or(format!("the Secret {name} has no text under the key {key}: add it"))
}
