//! `users`, `databases` and `preparedDatabases`.

use std::collections::BTreeMap;

use holdfast_api::database::access::APP;
use holdfast_api::database::access::postgres::{SUPERUSER, group_names};
use serde_json::{Value, json};

use super::{REPLICATOR, secret_name};
use crate::draft::{Draft, tidy};
use crate::fields::Fields;
use crate::finding::Weight;

const ATTRIBUTES: [&str; 5] = ["SUPERUSER", "CREATEDB", "CREATEROLE", "REPLICATION", "BYPASSRLS"];
const ROTATION: &str = "90d";

/// By their names.
type Entries = BTreeMap<String, Value>;

pub fn add(draft: &Draft, spec: &mut Fields, native: &mut Value) {
    let mut users = users(spec.within("users"));
    users.insert(REPLICATOR.into(), json!({"attributes": ["REPLICATION"]}));
    let mut databases = Entries::new();
    for (name, owner) in spec.texts("databases") {
        databases.insert(name, json!({"owner": owner}));
    }
    let is_listed = spec.has("preparedDatabases");
    let mut prepared = spec.within("preparedDatabases");
    let mut names = prepared.names();
    names.extend((is_listed && names.is_empty()).then(|| draft.name().replace('-', "_")));
    for name in names {
        let database =
            databases.entry(name.clone()).or_insert(json!({"owner": format!("{name}_owner")}));
        prepare(&name, prepared.within(&name), database, &mut users);
    }
    databases.retain(|name, _| {
        let is_own = ["postgres", "template0", "template1"].contains(&&**name);
        if is_own {
            spec.note(
                Weight::LeftOut,
                &format!("databases.{name}"),
                "is the server's own: remove it",
            );
        }
        !is_own
    });

    let secret = |user: &str| json!({"name": secret_name(user, draft.name()), "generate": true});
    let (rotated, mut holders) = (rotated(spec), BTreeMap::new());
    for name in
        rotated.iter().filter(|name| users.get(*name).is_none_or(|user| user["login"] == false))
    {
        spec.note(
            Weight::LeftOut,
            "usersWithInPlaceSecretRotation",
            format!("{name} is no listed user that signs in: remove it"),
        );
    }
    for (name, user) in users.iter_mut().filter(|(_, user)| user["login"] != false) {
        let field = format!("users.{name}");
        if let Some(other) = holders.insert(secret_name(name, ""), name) {
            spec.refuse(&field, format!("would share its Secret with {other}: rename one"));
        } else if !fits_a_secret(name) {
            spec.refuse(
                &field,
                "no Secret can be named after it: use lower-case letters, digits and underscores",
            );
        }
        user["passwordSecret"] = secret(name);
        user["rotateEvery"] = json!(rotated.contains(name).then_some(ROTATION));
    }
    native["superuserPasswordSecret"] = secret(SUPERUSER);
    (native["users"], native["databases"]) = (listed(users), listed(databases));
}

fn fits_a_secret(user: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let fits = |part: &str| {
        part.starts_with(is_plain)
            && part.ends_with(is_plain)
            && part.chars().all(|one| is_plain(one) || "-_".contains(one))
    };
    user.len() <= 63 && user.split('.').all(fits)
}

fn listed(entries: Entries) -> Value {
    let named = |(name, mut entry): (String, Value)| {
        entry["name"] = name.into();
        tidy(entry)
    };
    entries.into_iter().map(named).collect()
}

fn users(mut given: Fields) -> Entries {
    let mut users = Entries::new();
    for name in given.names() {
        let (mut attributes, mut login) = (Vec::new(), None);
        for flag in given.words(&name).iter().map(|flag| flag.to_uppercase()) {
            match &*flag {
                "NOLOGIN" if name == APP => {
                    given.refuse(&name, "Holdfast's own user of this name signs in: rename it")
                }
                "NOLOGIN" => login = Some(false),
                "LOGIN" | "INHERIT" => {}
                _ if flag == "NOINHERIT" || ATTRIBUTES.contains(&&*flag) => attributes.push(flag),
                _ if flag.strip_prefix("NO").is_some_and(|rest| ATTRIBUTES.contains(&rest)) => {}
                _ => given.refuse(
                    &name,
                    format!(
                        "{flag} is no flag: choose among LOGIN, INHERIT, {} and their opposites",
                        ATTRIBUTES.join(", ")
                    ),
                ),
            }
        }
        attributes.sort();
        attributes.dedup();
        if [SUPERUSER, REPLICATOR].contains(&&*name) {
            given.note(
                Weight::LeftOut,
                &name,
                "is always there, with rights of its own: remove it",
            );
        } else if ["public", "none"].contains(&&*name)
            || name.starts_with("pg_")
            || name.starts_with("holdfast")
        {
            given.refuse(&name, "the name is the server's or Holdfast's: choose another");
        } else {
            users.insert(name, json!({"login": login, "attributes": attributes}));
        }
    }
    users
}

fn rotated(spec: &mut Fields) -> Vec<String> {
    let why = "Holdfast makes no new role for each password, so these keep theirs: list them in usersWithInPlaceSecretRotation";
    spec.dismiss(Weight::LeftOut, &["usersWithSecretRotation"], why);
    let (mut rotated, spared) =
        (spec.words("usersWithInPlaceSecretRotation"), spec.words("usersIgnoringSecretRotation"));
    rotated.retain(|name| !spared.contains(name));
    rotated
}

fn prepare(name: &str, mut given: Fields, database: &mut Value, users: &mut Entries) {
    // A login beside each of the groups.
    let mut add_twins = |stem: &str, schemas: &[String]| {
        let path = Vec::from_iter(["$user"].into_iter().chain(schemas.iter().map(String::as_str)));
        for group in group_names(stem) {
            let twin = users.entry(format!("{group}_user")).or_default();
            (twin["memberOf"], twin["searchPath"]) = (json!([group]), json!(path));
        }
    };
    let (mut listed_schemas, mut schemas) = (given.within("schemas"), Entries::new());
    let mut names = listed_schemas.names();
    names.extend(names.is_empty().then(|| "data".into()));
    for schema in &names {
        let mut its = listed_schemas.within(schema);
        let has_roles = its.flag("defaultRoles") != Some(false);
        match its.flag("defaultUsers") {
            Some(true) if has_roles => {
                add_twins(&format!("{name}_{schema}"), std::slice::from_ref(schema))
            }
            Some(true) => {
                its.note(Weight::LeftOut, "defaultUsers", "needs defaultRoles: turn that on")
            }
            _ => {}
        }
        schemas.insert(schema.clone(), json!({"roles": has_roles}));
    }
    if given.flag("defaultUsers") == Some(true) {
        add_twins(name, &names);
    }
    let why = "a database writes to no other namespace, so the Secrets are in its own: copy them from there";
    given.dismiss(Weight::LeftOut, &["secretNamespace"], why);
    let extensions = given.texts("extensions").into_iter();
    let extensions = extensions
        .map(|(name, schema)| (name, json!({"schema": (!schema.is_empty()).then_some(schema)})));
    (database["roles"], database["schemas"], database["extensions"]) =
        (json!(true), listed(schemas), listed(extensions.collect()));
}
