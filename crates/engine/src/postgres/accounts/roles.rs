//! The roles that the server has, and the statements that make them the wanted ones.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use holdfast_api::database::access::postgres::Attribute;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;

use super::{MEMBERS, verifier};

/// Each with its column in `pg_authid`, and the words that give it and take it away.
const ATTRIBUTES: [(Attribute, &str, [&str; 2]); 6] = [
    (Attribute::Superuser, "rolsuper", ["SUPERUSER", "NOSUPERUSER"]),
    (Attribute::CreateDb, "rolcreatedb", ["CREATEDB", "NOCREATEDB"]),
    (Attribute::CreateRole, "rolcreaterole", ["CREATEROLE", "NOCREATEROLE"]),
    (Attribute::Replication, "rolreplication", ["REPLICATION", "NOREPLICATION"]),
    (Attribute::BypassRls, "rolbypassrls", ["BYPASSRLS", "NOBYPASSRLS"]),
    (Attribute::NoInherit, "NOT rolinherit", ["NOINHERIT", "INHERIT"]),
];

/// A role's comment. It is how a leaver is known, by any primary and however long after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "holdfast", rename_all = "lowercase")]
pub enum Mark {
    User,
    Member {
        teams: BTreeSet<String>,
    },
    /// A ready-made group that owns things, and those that are in it as the owners of those.
    Owners {
        of: BTreeSet<String>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    pub login: bool,
    pub attributes: BTreeSet<Attribute>,
    pub connection_limit: Option<i32>,
    pub member_of: BTreeSet<String>,
    /// As SQL.
    pub search_path: Option<String>,
    /// Of a role that the server has: its verifier.
    pub password: Option<String>,
    pub mark: Option<Mark>,
}

#[derive(Clone, Debug, Default)]
pub struct Held {
    pub role: Role,
    pub grants: Vec<Grant>,
}

/// From PostgreSQL 16 on, a membership has options, and can be granted by several roles.
#[derive(Clone, Debug)]
pub struct Grant {
    pub group: String,
    pub grantor: Option<String>,
    pub inherits: Option<bool>,
}

pub async fn held(session: &Client) -> Result<BTreeMap<String, Held>> {
    let flags = ATTRIBUTES.map(|(_, column, _)| column).join(", ");
    let query = format!(
        "SELECT rolname::text, rolcanlogin, ARRAY[{flags}], nullif(rolconnlimit, -1), rolpassword, shobj_description(oid, 'pg_authid'),
                (SELECT option_value FROM pg_db_role_setting, pg_options_to_table(setconfig)
                 WHERE setrole = pg_authid.oid AND setdatabase = 0 AND option_name = 'search_path')
         FROM pg_authid"
    );
    let mut held = BTreeMap::new();
    for row in session.query_typed(&query, &[]).await? {
        let flags = ATTRIBUTES.iter().zip(row.try_get::<_, Vec<bool>>(2)?);
        let role = Role {
            login: row.try_get(1)?,
            attributes: flags.filter(|(_, is_set)| *is_set).map(|(known, _)| known.0).collect(),
            connection_limit: row.try_get(3)?,
            member_of: BTreeSet::new(),
            search_path: row.try_get(6)?,
            password: row.try_get(4)?,
            mark: row
                .try_get::<_, Option<&str>>(5)?
                .and_then(|text| serde_json::from_str(text).ok()),
        };
        held.insert(row.try_get::<_, String>(0)?, Held { role, grants: Vec::new() });
    }
    // Whoever creates a role is given a grant that lends none of its rights. That is left alone.
    let query = "SELECT pg_get_userbyid(member)::text, pg_get_userbyid(roleid)::text,
                        CASE WHEN options ? 'set_option' THEN pg_get_userbyid(grantor)::text END, (options->>'inherit_option')::bool
                 FROM pg_auth_members m, to_jsonb(m) options
                 WHERE NOT options @> '{\"set_option\": false, \"inherit_option\": false}'";
    for row in session.query_typed(query, &[]).await? {
        let grant =
            Grant { group: row.try_get(1)?, grantor: row.try_get(2)?, inherits: row.try_get(3)? };
        if let Some(member) = held.get_mut(row.try_get::<_, &str>(0)?) {
            member.role.member_of.insert(grant.group.clone());
            member.grants.push(grant);
        }
    }
    Ok(held)
}

#[derive(Debug)]
pub struct Change {
    pub role: String,
    /// It takes effect as a whole, or not at all.
    pub statement: String,
    pub revokes: bool,
}

/// Roles come before memberships, and those are revoked first, or two that change places would form a circle.
pub fn changes(
    wanted: &BTreeMap<String, Role>,
    held: &BTreeMap<String, Held>,
    major: u32,
) -> Vec<Change> {
    let (mut roles, mut revokes, mut grants) = (Vec::new(), Vec::new(), Vec::new());
    let mut wanted = Vec::from_iter(wanted);
    wanted.sort_by_key(|(role, _)| *role != MEMBERS);
    for (role, wanted) in wanted {
        let (name, held) = (escape_identifier(role), held.get(role));
        let change = |statement, revokes| Change { role: role.clone(), statement, revokes };
        let statements = definition(&name, wanted, held.map(|held| &held.role));
        let loses = |Held { role, .. }: &Held| {
            role.login && !wanted.login || !role.attributes.is_subset(&wanted.attributes)
        };
        roles.extend(
            (!statements.is_empty())
                .then(|| change(statements.join("; "), held.is_some_and(loses))),
        );

        let (held, inherits) = (
            held.map_or(&[][..], |held| &held.grants),
            !wanted.attributes.contains(&Attribute::NoInherit),
        );
        let fits = |grant: &Grant| {
            wanted.member_of.contains(&grant.group)
                && grant.inherits.is_none_or(|its| its == inherits)
        };
        for Grant { group, grantor, .. } in held.iter().filter(|grant| !fits(grant)) {
            let by = grantor
                .as_ref()
                .map(|grantor| format!(" GRANTED BY {} CASCADE", escape_identifier(grantor)));
            let statement = format!(
                "REVOKE {} FROM {name}{}",
                escape_identifier(group),
                by.unwrap_or_default()
            );
            revokes.push(change(statement, true));
        }
        for group in &wanted.member_of {
            if !held.iter().any(|grant| grant.group == *group && fits(grant)) {
                let options = if major >= 16 {
                    format!(" WITH INHERIT {inherits}, SET true")
                } else {
                    String::new()
                };
                grants.push(change(
                    format!("GRANT {} TO {name}{options}", escape_identifier(group)),
                    false,
                ));
            }
        }
    }
    roles.into_iter().chain(revokes).chain(grants).collect()
}

fn definition(name: &str, wanted: &Role, held: Option<&Role>) -> Vec<String> {
    let (fresh, mut options) = (Role::default(), Vec::new());
    let (is_new, held) = (held.is_none(), held.unwrap_or(&fresh));
    if wanted.login != held.login {
        options.push(if wanted.login { "LOGIN" } else { "NOLOGIN" }.to_owned());
    }
    for (attribute, _, [give, take]) in ATTRIBUTES {
        let is_wanted = wanted.attributes.contains(&attribute);
        if is_wanted != held.attributes.contains(&attribute) {
            options.push(if is_wanted { give } else { take }.into());
        }
    }
    if wanted.connection_limit != held.connection_limit {
        options.push(format!("CONNECTION LIMIT {}", wanted.connection_limit.unwrap_or(-1)));
    }
    match (&wanted.password, &held.password) {
        (Some(password), Some(stored)) if verifier::is_of(stored, password) => {}
        (Some(password), _) => {
            options.push(format!("PASSWORD {}", escape_literal(&verifier::new(password))))
        }
        (None, Some(_)) => options.push("PASSWORD NULL".into()),
        (None, None) => {}
    }
    // Without it, the role would not count as a member's.
    options.extend(
        (is_new && wanted.member_of.contains(MEMBERS)).then(|| format!("IN ROLE {MEMBERS}")),
    );
    let mut statements = Vec::new();
    if is_new || !options.is_empty() {
        let verb = if is_new { "CREATE" } else { "ALTER" };
        statements.push(format!("{verb} ROLE {name} {}", options.join(" ")));
    }
    // The server quotes a name only where it must.
    let unquoted = |role: &Role| role.search_path.as_ref().map(|path| path.replace('"', ""));
    if let Some(path) = wanted.search_path.as_ref().filter(|_| unquoted(wanted) != unquoted(held)) {
        statements.push(format!("ALTER ROLE {name} SET search_path = {path}"));
    }
    if let Some(mark) = wanted.mark.as_ref().filter(|_| wanted.mark != held.mark) {
        let text = serde_json::to_string(mark).unwrap_or_default();
        statements.push(format!("COMMENT ON ROLE {name} IS {}", escape_literal(&text)));
    }
    statements
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(wanted: &Role, held: &Held, major: u32) -> Vec<String> {
        let name = || String::from("o\"dd");
        let changes =
            changes(&[(name(), wanted.clone())].into(), &[(name(), held.clone())].into(), major);
        changes.into_iter().map(|change| change.statement).collect()
    }

    #[test]
    fn only_the_difference_is_stated_and_names_stay_text() {
        let wanted = Role {
            login: true,
            attributes: [Attribute::CreateDb].into(),
            member_of: ["a b".into()].into(),
            password: Some("secret".into()),
            mark: Some(Mark::User),
            ..Role::default()
        };
        let grant = |group: &str| Grant { group: group.into(), grantor: None, inherits: None };
        let role = Role { password: Some(verifier::new("secret")), ..wanted.clone() };
        let mut held = Held { role, grants: vec![grant("a b")] };
        assert_eq!(statements(&wanted, &held, 15), [""; 0]);

        (held.role.attributes, held.grants) = ([Attribute::Superuser].into(), vec![grant("x")]);
        assert_eq!(
            statements(&wanted, &held, 15),
            [
                r#"ALTER ROLE "o""dd" NOSUPERUSER CREATEDB"#,
                r#"REVOKE "x" FROM "o""dd""#,
                r#"GRANT "a b" TO "o""dd""#
            ]
        );
    }
}
