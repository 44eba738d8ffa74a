//! PostgreSQL's `users`, `databases` and `teams`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::mysql::Owned;
use super::{APP, Access, Holder, Password, Roster, SecretKey, default_owner, put_app_first};
use crate::scalar::yes;

/// The login with which PgBouncer looks up the others' passwords.
pub const POOLER: &str = "holdfast_pooler";
/// The group whose members sign in with a token. A leaver stays in it, locked.
pub const MEMBERS: &str = "holdfast_members";
pub const SUPERUSER: &str = "postgres";
pub const MOST_MEMBERS: usize = 500;

/// The schema of a name inside the server.
#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("minLength" = 1, "maxLength" = 63, "pattern" = r"^[^\x00-\x1f\x7f]*$"))]
pub struct Identifier(pub String);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AccessSpec {
    /// Roles. Each that signs in gets the Secret NAME-user-USER. One that is removed is locked, and its data stays.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub users: Vec<User>,
    /// Databases inside the server, beside `app`. Removing an entry drops nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub databases: Vec<Database>,
    /// People, who sign in under their own names with an OAuth2 access token as the password.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub teams: Vec<Team>,
    /// Lets the superuser postgres sign in with this password. Default: it cannot, but in its own pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub superuser_password_secret: Option<SecretKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    super::password_rule(),
    {
        "rule": "self.login || self.name != 'app' && !has(self.passwordSecret) && !has(self.rotateEvery) && !has(self.connectionLimit)",
        "message": "app, and a user with a password or a connectionLimit, signs in: remove login",
    },
    {
        "rule": "!(self.name in ['postgres', 'public', 'none']) && !self.name.startsWith('holdfast') && !self.name.startsWith('pg_')",
        "fieldPath": ".name",
        "message": "postgres, public, none and the names that start with holdfast or pg_ are taken: choose another",
    },
]))]
pub struct User {
    /// Its name. Listing `app` gives that login a password of your own, or more rights.
    #[schemars(with = "Identifier")]
    pub name: String,
    /// With false it is a group, which has no Secret.
    #[serde(default = "yes")]
    pub login: bool,
    #[serde(flatten)]
    pub password: Password,
    /// It has these, and loses any other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 6))]
    pub attributes: Vec<Attribute>,
    /// The roles whose rights it has, such as pg_monitor. It is removed from any other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Identifier>", length(max = 100))]
    pub member_of: Vec<String>,
    /// How many sessions it may have on an instance. Default: any number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection_limit: Option<u16>,
    /// The schemas in which its sessions look for a name, such as ["$user", data]. Default: that is left as it is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Identifier>", length(max = 101))]
    pub search_path: Vec<String>,
}

impl User {
    pub fn named(name: &str) -> Self {
        User {
            name: name.into(),
            login: true,
            password: Password::default(),
            attributes: Vec::new(),
            member_of: Vec::new(),
            connection_limit: None,
            search_path: Vec::new(),
        }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "UPPERCASE")]
pub enum Attribute {
    Superuser,
    CreateDb,
    CreateRole,
    Replication,
    BypassRls,
    NoInherit,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Database {
    /// Its name. Listing `app` gives that database schemas, extensions or roles.
    #[schemars(with = "Identifier", extend("x-kubernetes-validations" = [{
        "rule": "!(self in ['postgres', 'template0', 'template1'])",
        "message": "is the server's own: choose another name",
    }]))]
    pub name: String,
    /// The user that may do everything in it.
    #[serde(default = "default_owner")]
    #[schemars(with = "Identifier")]
    pub owner: String,
    /// Makes the groups DATABASE_owner, DATABASE_writer and DATABASE_reader, for present and future tables.
    #[serde(default)]
    pub roles: bool,
    /// Schemas in it. Removing an entry drops nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub schemas: Vec<Schema>,
    /// Extensions that the image has. Removing an entry drops nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub extensions: Vec<Extension>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Schema {
    /// Its name.
    #[schemars(with = "Identifier")]
    pub name: String,
    /// The user that may do everything in it. Default: the database's owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Identifier>")]
    pub owner: Option<String>,
    /// Makes the groups DATABASE_SCHEMA_owner, _writer and _reader, for this schema alone.
    #[serde(default)]
    pub roles: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Extension {
    /// Its name. Those that it requires come with it.
    #[schemars(with = "Identifier")]
    pub name: String,
    /// Where its objects are. Default: public, or the schema that it insists on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Identifier>")]
    pub schema: Option<String>,
    /// The version to install or update to, in quotes. Default: the image's when it is created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Identifier>")]
    pub version: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Team {
    /// Its name in the Teams API, or with `members`, any name.
    #[schemars(with = "Identifier", extend("x-kubernetes-validations" = [{
        "rule": "self != '.' && self != '..'",
        "message": "cannot be part of a URL: correct it",
    }]))]
    pub name: String,
    /// ReadOnly and ReadWrite hold for every table in every database. Admin makes superusers.
    #[serde(default)]
    pub access: TeamAccess,
    /// The members' names. Default: those that the Teams API gives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<Identifier>>", length(max = MOST_MEMBERS))]
    pub members: Option<Vec<String>>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum TeamAccess {
    #[default]
    ReadOnly,
    ReadWrite,
    Admin,
}

impl AccessSpec {
    /// Adds `app`, first in each list.
    pub fn with_app(mut self) -> Self {
        put_app_first(&mut self.users, |user| user.name == APP, User::named(APP));
        let own = Database { name: APP.into(), owner: APP.into(), ..Database::default() };
        put_app_first(&mut self.databases, |database| database.name == APP, own);
        self
    }

    /// Fails with what cannot be applied. The server judges the rest, entry by entry.
    pub fn completed(self, has_pooler: bool) -> Result<Access, String> {
        let spec = self.with_app();
        let holder = |user: &User| Holder {
            name: user.name.clone(),
            password: user.password.clone(),
            home: spec.home_of(user).into(),
            grants: Vec::new(),
        };
        let mut holders: Vec<_> = spec.users.iter().filter(|user| user.login).map(holder).collect();
        let pooler = Holder { name: POOLER.into(), home: "postgres".into(), ..Holder::default() };
        holders.extend(has_pooler.then_some(pooler));
        holders.extend(spec.superuser_password_secret.clone().map(|secret| Holder {
            name: SUPERUSER.into(),
            password: Password { password_secret: Some(secret), rotate_every: None },
            home: "postgres".into(),
            grants: Vec::new(),
        }));
        let databases = vec![Owned { name: APP.into(), owner: APP.into() }];
        let roster = Roster { logins: Vec::new(), databases, postgres: Some(spec) };
        Access { holders, roster }.checked()
    }

    /// The first database that a user owns, or else has a part in.
    fn home_of(&self, user: &User) -> &str {
        let is_among = |stem: Option<String>| {
            let mut groups = stem.iter().flat_map(|stem| group_names(stem));
            groups.any(|group| group == user.name || user.member_of.contains(&group))
        };
        let has_part = |database: &&Database| {
            is_among(database.stem(None))
                || database.schemas.iter().any(|schema| {
                    schema.owner.as_ref() == Some(&user.name)
                        || is_among(database.stem(Some(schema)))
                })
        };
        let owned = self.databases.iter().find(|database| database.owner == user.name);
        owned.or(self.databases.iter().find(has_part)).map_or(APP, |database| &database.name)
    }
}

impl Database {
    /// What the names of its ready-made groups start with, or of one of its schemas', if there are any.
    pub fn stem(&self, schema: Option<&Schema>) -> Option<String> {
        match schema {
            None => self.roles.then(|| self.name.clone()),
            Some(schema) => schema.roles.then(|| format!("{}_{}", self.name, schema.name)),
        }
    }
}

/// Each has the rights of the next.
pub fn group_names(stem: &str) -> [String; 3] {
    ["owner", "writer", "reader"].map(|group| format!("{stem}_{group}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_login_has_a_secret_that_names_a_database_it_may_use() {
        let spec = json!({
            "users": [{"name": "group", "login": false}, {"name": "bi", "memberOf": ["shop_sales_reader"]}, {"name": "boss"}, {"name": "idle"}],
            "databases": [{"name": "shop", "owner": "boss", "schemas": [{"name": "sales", "roles": true}]}],
        });
        let access = serde_json::from_value::<AccessSpec>(spec).unwrap().completed(true).unwrap();
        let homes = access.holders.iter().map(|one| format!("{}:{}", one.name, one.home));
        assert_eq!(
            Vec::from_iter(homes),
            ["app:app", "bi:shop", "boss:shop", "idle:app", "holdfast_pooler:postgres"]
        );
    }
}
