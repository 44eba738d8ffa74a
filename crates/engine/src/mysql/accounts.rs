//! The users, databases and grants of the roster. A roster that is in effect runs no statement.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use holdfast_api::database::access::mysql::Grant;
use holdfast_api::database::access::{Login, Roster};
use holdfast_api::database::mysql::{DATABASE_PRIVILEGES, ROOT, TABLE_PRIVILEGES};

use super::instance::Instance;
use super::sql::{self, identifier, literal};
use crate::Passwords;

pub const ROOT_ROLE: &str = "holdfast_root";
/// With these, root could let a commit pass without a replica, or write on one.
pub const WITHHELD: &str = "SUPER, RELOAD, SHUTDOWN, FILE, REPLICATION SLAVE, SYSTEM_USER, SYSTEM_VARIABLES_ADMIN, SESSION_VARIABLES_ADMIN, \
     PERSIST_RO_VARIABLES_ADMIN, CONNECTION_ADMIN, SERVICE_CONNECTION_ADMIN, REPLICATION_SLAVE_ADMIN, REPLICATION_APPLIER, BINLOG_ADMIN, \
     BINLOG_ENCRYPTION_ADMIN, CLONE_ADMIN, GROUP_REPLICATION_ADMIN, INNODB_REDO_LOG_ENABLE, TRANSACTION_GTID_TAG, ROLE_ADMIN";
/// In place of its Secret's revision, in the attribute of a user that has left the roster.
const REMOVED: &str = "removed";

/// By the object as GRANT names it.
type Privileges = BTreeMap<String, BTreeSet<String>>;

pub fn first_statements() -> [String; 3] {
    [
        format!("CREATE ROLE {ROOT_ROLE}"),
        format!("GRANT ALL ON *.* TO {ROOT_ROLE} WITH GRANT OPTION"),
        format!("REVOKE {WITHHELD} ON *.* FROM {ROOT_ROLE}"),
    ]
}

pub fn empower_root() -> [String; 2] {
    [format!("GRANT {ROOT_ROLE} TO {ROOT}"), format!("SET DEFAULT ROLE {ROOT_ROLE} TO {ROOT}")]
}

pub async fn apply(
    instance: &Instance,
    roster: &Roster,
    passwords: &Passwords,
) -> Result<Vec<String>> {
    let (sql, mut steps) = (&instance.sql, Vec::new());
    for database in &roster.databases {
        let query = format!(
            "SELECT 1 FROM information_schema.schemata WHERE schema_name = {}",
            literal(&database.name)
        );
        if sql.rows(&query).await?.is_empty() {
            steps.push((
                database.name.clone(),
                format!("CREATE DATABASE {}", identifier(&database.name)),
            ));
        }
    }
    let users = sql
        .rows(
            "SELECT user, user_attributes->>'$.metadata.holdfast' FROM mysql.user WHERE host = '%'",
        )
        .await?;
    let mut revisions: BTreeMap<_, _> =
        users.iter().map(|row| (row.text(0), row.text(1))).collect();
    let folds_case = sql.value("@@lower_case_table_names").await? == "1";
    let mark = |revision: &str| {
        format!("ATTRIBUTE {}", literal(&serde_json::json!({"holdfast": revision}).to_string()))
    };
    for (login, password) in
        roster.logins.iter().filter_map(|login| Some((login, passwords.get(&login.user)?)))
    {
        let (user, known) = (literal(&login.user), revisions.remove(&login.user));
        let mut statements = Vec::new();
        if known.as_ref() != Some(&login.revision) {
            let verb = if known.is_some() { "ALTER" } else { "CREATE" };
            statements.push(format!(
                "{verb} USER {user} IDENTIFIED BY {} ACCOUNT UNLOCK {}",
                literal(password),
                mark(&login.revision)
            ));
        }
        if login.user != ROOT {
            statements.extend(changes(&user, &held(instance, &login.user).await?, &wanted(roster, login, folds_case)));
        } else if sql.rows(&format!("SELECT 1 FROM mysql.default_roles WHERE user = {user} AND default_role_user = '{ROOT_ROLE}'")).await?.is_empty() {
            statements.extend(empower_root());
        }
        steps.extend(statements.into_iter().map(|statement| (login.user.clone(), statement)));
    }
    revisions.retain(|_, revision| !revision.is_empty() && revision != REMOVED);
    steps.extend(revisions.keys().map(|user| {
        (user.clone(), format!("ALTER USER {} ACCOUNT LOCK {}", literal(user), mark(REMOVED)))
    }));

    // A session keeps the rights on the server and on its database that it began with.
    let (mut refusals, mut outdated) = (Vec::new(), revisions.into_keys().collect::<BTreeSet<_>>());
    for (subject, statement) in steps {
        match sql.run(&statement).await {
            Ok(()) => outdated.extend(statement.starts_with("REVOKE").then_some(subject)),
            Err(error) if sql::code(&error).is_some() => {
                refusals.push(format!("{subject}: {error}"))
            }
            Err(error) => return Err(error),
        }
    }
    if !outdated.is_empty() {
        sql.kill(|row| outdated.contains(&row.text("User"))).await?;
    }
    Ok(refusals)
}

pub fn object(database: &str, table: Option<&str>) -> String {
    match (database, table) {
        ("*", None) => "*.*".into(),
        (_, Some(table)) => format!("{}.{}", identifier(database), identifier(table)),
        // Here alone the name is a pattern.
        (_, None) => format!(
            "{}.*",
            identifier(&database.replace('\\', r"\\").replace('_', r"\_").replace('%', r"\%"))
        ),
    }
}

fn wanted(roster: &Roster, login: &Login, folds_case: bool) -> Privileges {
    let owned = roster.databases.iter().filter(|database| database.owner == login.user);
    let owned = owned.map(|database| Grant {
        database: database.name.clone(),
        table: None,
        privileges: vec!["ALL".into()],
    });
    let mut wanted = Privileges::new();
    for Grant { database, table, privileges } in owned.chain(login.grants.iter().cloned()) {
        let object = object(&database, table.as_deref());
        let set =
            wanted.entry(if folds_case { object.to_lowercase() } else { object }).or_default();
        set.extend(privileges);
        if set.remove("ALL") {
            let wider = DATABASE_PRIVILEGES.into_iter().filter(|_| table.is_none());
            set.extend(TABLE_PRIVILEGES.into_iter().chain(wider).map(str::to_owned));
        }
    }
    wanted
}

async fn held(instance: &Instance, user: &str) -> Result<Privileges> {
    let of = format!(
        "WHERE grantee = {} AND privilege_type <> 'USAGE'",
        literal(&format!("'{user}'@'%'"))
    );
    let query = format!(
        "SELECT privilege_type, is_grantable, '', '' FROM information_schema.user_privileges {of} UNION ALL \
         SELECT privilege_type, is_grantable, table_schema, '' FROM information_schema.schema_privileges {of} UNION ALL \
         SELECT privilege_type, is_grantable, table_schema, table_name FROM information_schema.table_privileges {of}"
    );
    let mut held = Privileges::new();
    for row in instance.sql.rows(&query).await? {
        let names = [2, 3].map(|at| {
            Some(row.text(at))
                .filter(|name| !name.is_empty())
                .map_or("*".into(), |name| identifier(&name))
        });
        let grantable = (row.text(1) == "YES").then(|| "GRANT OPTION".to_owned());
        held.entry(names.join(".")).or_default().extend(grantable.into_iter().chain([row.text(0)]));
    }
    Ok(held)
}

fn changes(user: &str, held: &Privileges, wanted: &Privileges) -> Vec<String> {
    let mut statements = Vec::new();
    for (verb, preposition, one, other) in
        [("REVOKE", "FROM", held, wanted), ("GRANT", "TO", wanted, held)]
    {
        for (object, privileges) in one {
            let differing = privileges
                .iter()
                .filter(|privilege| !other.get(object).is_some_and(|set| set.contains(*privilege)));
            let list = differing.map(String::as_str).collect::<Vec<_>>().join(", ");
            statements.extend(
                (!list.is_empty())
                    .then(|| format!("{verb} {list} ON {object} {preposition} {user}")),
            );
        }
    }
    statements
}

#[cfg(test)]
mod tests {
    use super::*;

    fn privileges(grants: &[(&str, Option<&str>, &[&str])]) -> Privileges {
        let grant = |(database, table, privileges): &(&str, Option<&str>, &[&str])| Grant {
            database: database.to_string(),
            table: table.map(str::to_owned),
            privileges: privileges.iter().map(|name| name.to_string()).collect(),
        };
        let login = Login {
            user: "u".into(),
            secret: String::new(),
            revision: String::new(),
            grants: grants.iter().map(grant).collect(),
        };
        wanted(&Roster::default(), &login, false)
    }

    #[test]
    fn only_the_difference_is_revoked_and_granted_and_names_stay_text() {
        let before =
            privileges(&[("my_shop", None, &["SELECT", "DELETE"]), ("*", None, &["PROCESS"])]);
        let after =
            privileges(&[("my_shop", None, &["SELECT"]), ("my_shop", Some("a`b"), &["UPDATE"])]);
        assert_eq!(
            changes("'u'", &before, &after),
            [
                "REVOKE PROCESS ON *.* FROM 'u'",
                r"REVOKE DELETE ON `my\_shop`.* FROM 'u'",
                "GRANT UPDATE ON `my_shop`.`a``b` TO 'u'"
            ]
        );
        assert_eq!(changes("'u'", &after, &after), [""; 0]);
    }
}
