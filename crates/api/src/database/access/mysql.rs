//! MySQL's `users` and `databases`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{APP, Access, Holder, Password, Roster, default_owner, put_app_first};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AccessSpec {
    /// Logins, each with the Secret NAME-user-USER. One that is removed is locked, and its data stays.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub users: Vec<User>,
    /// Databases inside the server, beside `app`. Removing an entry drops nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub databases: Vec<Owned>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [super::password_rule()]))]
pub struct User {
    /// Its name. Listing `app` gives that login a password of your own, or more grants.
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = [
        {
            "rule": "self.matches('^[a-z]([-a-z0-9_]*[a-z0-9])?$')",
            "message": "must start with a letter and have only lower-case letters, digits, dashes and underscores",
        },
        {
            "rule": "self != 'root' && !self.startsWith('holdfast')",
            "message": "root and the names that start with holdfast are taken: choose another, or set rootPasswordSecret",
        },
    ]))]
    pub name: String,
    #[serde(flatten)]
    pub password: Password,
    /// Its privileges on the server, on databases that it does not own and on tables. Any other there is revoked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.table) || self.database != '*'",
    "message": "a table is in one database: name that, or remove table",
}]))]
pub struct Grant {
    /// The database inside the server, or `*` for the whole server.
    #[schemars(length(min = 1, max = 64))]
    pub database: String,
    /// Only this table, which must exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub table: Option<String>,
    /// Such as SELECT. ALL stands for those that apply to a database, or to a table.
    #[schemars(length(min = 1, max = 32), extend("items" = {"type": "string", "enum": crate::database::mysql::privileges()}))]
    pub privileges: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Owned {
    /// Its name.
    #[schemars(length(min = 1, max = 63), extend("x-kubernetes-validations" = [{
        "rule": "!(self.lowerAscii() in ['mysql', 'sys', 'information_schema', 'performance_schema', '*'])",
        "message": "is the server's own: choose another name",
    }]))]
    pub name: String,
    /// The user that may do everything in it.
    #[serde(default = "default_owner")]
    #[schemars(length(min = 1, max = 32))]
    pub owner: String,
}

impl AccessSpec {
    /// Adds `app`. Fails with what cannot be applied.
    pub fn completed(mut self) -> Result<Access, String> {
        let own = User { name: APP.into(), ..User::default() };
        put_app_first(&mut self.users, |user| user.name == APP, own);
        let own = Owned { name: APP.into(), owner: APP.into() };
        put_app_first(&mut self.databases, |database| database.name == APP, own);

        let is_user = |name: &String| self.users.iter().any(|user| user.name == *name);
        if let Some(Owned { name, owner }) = self.databases.iter().find(|one| !is_user(&one.owner))
        {
            return Err(format!(
                "spec.databases: {owner}, the owner of {name}, is not in spec.users: add it there"
            ));
        }
        let holder = |user: &User| Holder {
            name: user.name.clone(),
            password: user.password.clone(),
            home: self.home_of(user),
            grants: user.grants.clone(),
        };
        let holders = self.users.iter().map(holder).collect();
        Access { holders, roster: Roster { databases: self.databases, ..Roster::default() } }
            .checked()
    }

    /// The database that a user's Secret names: the first that it owns, or else that it may use.
    fn home_of(&self, user: &User) -> String {
        let owned = self.databases.iter().filter(|one| one.owner == user.name).map(|one| &one.name);
        let granted = user.grants.iter().map(|grant| &grant.database).filter(|name| *name != "*");
        owned.chain(granted).next().cloned().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn completed(spec: Value) -> Result<Access, String> {
        serde_json::from_value::<AccessSpec>(spec).unwrap().completed()
    }

    #[test]
    fn each_user_starts_in_a_database_that_it_may_use() {
        let grants = json!([{"database": "*", "privileges": ["PROCESS"]}, {"database": "shop", "privileges": ["SELECT"]}]);
        let users = json!([{"name": "reader", "grants": grants}, {"name": "app"}, {"name": "owner"}, {"name": "idle"}]);
        let spec =
            completed(json!({"users": users, "databases": [{"name": "shop", "owner": "owner"}]}))
                .unwrap();
        let homes: Vec<_> =
            spec.holders.iter().map(|one| format!("{}:{}", one.name, one.home)).collect();
        assert_eq!(homes, ["app:app", "reader:shop", "owner:shop", "idle:"]);
    }

    #[test]
    fn an_unknown_owner_and_a_shared_secret_are_refused() {
        let unknown = completed(json!({"databases": [{"name": "shop", "owner": "nobody"}]}));
        assert!(unknown.unwrap_err().contains("nobody, the owner of shop"));
        let shared = completed(json!({"users": [{"name": "a-b"}, {"name": "a_b"}]}));
        assert!(shared.unwrap_err().contains("NAME-user-a-b: rename a_b"));
    }
}
