//! Who may sign in to a database: what the engines' fields share, and the roster that an agent applies.

pub mod client_auth;
pub mod mysql;
pub mod postgres;

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::Names;
use crate::scalar::{Age, ObjectName};

/// The login that every database has, and the database inside the server that it owns.
pub const APP: &str = "app";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Password {
    /// Where its password is. Default: one is generated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_secret: Option<SecretKey>,
    /// Generates a new password this often, such as 30d. Open sessions go on. Default: never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotate_every: Option<Age>,
}

/// The rule of a [`Password`], for the struct that it is part of.
fn password_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "!has(self.passwordSecret) || self.passwordSecret.generate || !has(self.rotateEvery)",
        "message": "only a generated password is rotated: remove rotateEvery, and change your Secret instead",
    })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// The name of a Secret in this namespace.
    #[schemars(with = "ObjectName")]
    pub name: String,
    /// The key in it.
    #[serde(default = "default_key")]
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
    /// If the Secret does not exist, it is created, with a new password and the key `username`. rotateEvery then changes it.
    #[serde(default)]
    pub generate: bool,
}

fn default_key() -> String {
    "password".into()
}

fn default_owner() -> String {
    APP.into()
}

/// Moves the entry that `is_app` to the front, or puts `missing` there.
fn put_app_first<T>(list: &mut Vec<T>, is_app: impl Fn(&T) -> bool, missing: T) {
    let listed = list.extract_if(.., |entry| is_app(entry)).next();
    list.insert(0, listed.unwrap_or(missing));
}

/// What a spec asks for, in the form that is the same for every engine.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// Those that get a Secret, `app` first.
    pub holders: Vec<Holder>,
    /// Without its logins, which follow from the Secrets.
    pub roster: Roster,
}

#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub name: String,
    pub password: Password,
    /// The database that its Secret names.
    pub home: String,
    pub grants: Vec<mysql::Grant>,
}

impl Access {
    fn checked(self) -> Result<Self, String> {
        let mut secrets = BTreeSet::new();
        for Holder { name, password, .. } in &self.holders {
            let secret = Names("NAME").login_secret(name);
            if !secrets.insert(secret.clone()) {
                return Err(format!(
                    "spec.users: two users would share the Secret {secret}: rename {name}"
                ));
            }
            let age = password.rotate_every.as_ref().map(Age::duration).transpose();
            age.map_err(|why| format!("spec.users: {name}: rotateEvery: {why}"))?;
        }
        Ok(self)
    }
}

/// What the primary's agent makes true in the server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub logins: Vec<Login>,
    /// MySQL's. An agent that does not know `postgres` creates PostgreSQL's from these too.
    pub databases: Vec<mysql::Owned>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub postgres: Option<postgres::AccessSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    /// The Secret with its password, and a text that changes whenever that does.
    pub secret: String,
    pub revision: String,
    pub grants: Vec<mysql::Grant>,
}
