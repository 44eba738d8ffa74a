//! What Holdfast keeps inside the server's data, and its repair when `root` or the superuser has
//! dropped or changed it: the agent's account, two roles, and the table of epochs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use super::accounts::{self, ROOT_ROLE};
use super::instance::Instance;
use super::primary::ACCOUNT_PREFIX;
use super::{SUPERUSER, sql};
use crate::files;

/// Has a row for each epoch in this server's log, with the count at which that began.
pub const EPOCHS: &str = "mysql.holdfast_epochs";
/// A session that signs in just as its account is dropped finds no role, and so has no rights.
pub const REPLICA_ROLE: &str = "holdfast_replica";
/// `REFERENCES` shows a recipient which tables the donor has, and none of their rows.
const REPLICA_PRIVILEGES: [&str; 6] = [
    "REPLICATION SLAVE",
    "REFERENCES",
    "BACKUP_ADMIN",
    "CONNECTION_ADMIN",
    "SERVICE_CONNECTION_ADMIN",
    "SYSTEM_USER",
];
/// The part of `ALTER USER` that lifts whatever could keep an account from signing in.
const UNHINDERED: &str = "IDENTIFIED WITH caching_sha2_password AS '' REQUIRE NONE WITH MAX_QUERIES_PER_HOUR 0 \
     MAX_UPDATES_PER_HOUR 0 MAX_CONNECTIONS_PER_HOUR 0 MAX_USER_CONNECTIONS 0 PASSWORD EXPIRE NEVER ACCOUNT UNLOCK";
/// True of a row of `mysql.user` that nothing but its credentials keeps from signing in.
pub const IS_USABLE: &str = "account_locked = 'N' AND password_expired = 'N' AND plugin = 'caching_sha2_password' \
     AND max_questions + max_updates + max_connections + max_user_connections = 0";

pub fn agent_account() -> Vec<String> {
    vec![
        format!(
            "CREATE USER IF NOT EXISTS {SUPERUSER}@localhost IDENTIFIED WITH caching_sha2_password AS ''"
        ),
        format!("ALTER USER {SUPERUSER}@localhost {UNHINDERED}"),
        format!("GRANT ALL ON *.* TO {SUPERUSER}@localhost WITH GRANT OPTION"),
    ]
}

pub fn replica_role() -> Vec<String> {
    vec![
        format!("CREATE ROLE IF NOT EXISTS {REPLICA_ROLE}"),
        format!("GRANT {} ON *.* TO {REPLICA_ROLE}", REPLICA_PRIVILEGES.join(", ")),
    ]
}

pub fn create_epochs() -> String {
    format!(
        "CREATE TABLE {EPOCHS} (epoch BIGINT UNSIGNED PRIMARY KEY, began BIGINT UNSIGNED NOT NULL, markers BIGINT NOT NULL) ENGINE = InnoDB"
    )
}

/// Replaces whatever has the name of the table of epochs with an empty one.
pub async fn renew_epochs(instance: &Instance) -> Result<()> {
    let view = "SELECT 1 FROM information_schema.views WHERE concat(table_schema, '.', table_name)";
    let is_view = !instance.sql.rows(&format!("{view} = '{EPOCHS}'")).await?.is_empty();
    let drop = format!("DROP {} IF EXISTS {EPOCHS}", if is_view { "VIEW" } else { "TABLE" });
    instance.sql.run_each(&[drop, create_epochs()]).await
}

pub async fn has_epochs(instance: &Instance) -> Result<bool> {
    let query = "SELECT group_concat(column_name ORDER BY ordinal_position) FROM information_schema.columns \
                 WHERE table_schema = 'mysql' AND table_name = 'holdfast_epochs'";
    Ok(instance.sql.list(query).await?.as_deref() == Some("epoch,began,markers"))
}

/// The server runs this file as it starts, so that a restart always lets the agent in.
pub fn start_file(instance: &Instance) -> Result<PathBuf> {
    let file = instance.home.run.join("start.sql");
    let statements = ["SET sql_log_bin = 0, transaction_read_only = 0".to_owned()]
        .into_iter()
        .chain(agent_account());
    files::replace(&file, statements.map(|one| one + ";\n").collect::<String>())?;
    Ok(file)
}

/// What an account or a role may do on the whole server.
pub async fn privileges(instance: &Instance, user: &str, host: &str) -> Result<BTreeSet<String>> {
    let query = format!(
        "SELECT privilege_type, is_grantable FROM information_schema.user_privileges WHERE grantee = {}",
        sql::literal(&format!("'{user}'@'{host}'"))
    );
    let rows = instance.sql.rows(&query).await?;
    let grantable = rows.iter().any(|row| row.text(1) == "YES").then(|| GRANT_OPTION.to_owned());
    Ok(rows.iter().map(|row| row.text(0)).chain(grantable).collect())
}

const GRANT_OPTION: &str = "GRANT OPTION";

/// The statements that repair what the agent and the replicas need in order to sign in.
pub async fn repairs_for_signing_in(instance: &Instance) -> Result<Vec<String>> {
    let mut statements = Vec::new();
    let all = instance.state.lock().all_privileges.clone();
    let query = format!(
        "SELECT 1 FROM mysql.user WHERE user = '{SUPERUSER}' AND host = 'localhost' AND {IS_USABLE} \
         AND authentication_string = '' AND ssl_type = ''"
    );
    if instance.sql.rows(&query).await?.is_empty()
        || !privileges(instance, SUPERUSER, "localhost").await?.is_superset(&all)
    {
        statements.extend(agent_account());
    }
    let held = privileges(instance, REPLICA_ROLE, "%").await?;
    if !REPLICA_PRIVILEGES.iter().all(|needed| held.contains(*needed)) {
        statements.extend(replica_role());
    }
    Ok(statements)
}

/// The statements that give `root` its rights back. What the superuser has added to them stays.
pub async fn repairs_for_root(instance: &Instance) -> Result<Vec<String>> {
    let held = privileges(instance, ROOT_ROLE, "%").await?;
    let mut wanted = instance.state.lock().all_privileges.clone();
    wanted.retain(|name| !accounts::WITHHELD.split(", ").any(|withheld| withheld == name));
    let mut statements = Vec::new();
    if !held.is_superset(&wanted) {
        wanted.remove(GRANT_OPTION);
        let list = Vec::from_iter(wanted).join(", ");
        statements.push(format!("CREATE ROLE IF NOT EXISTS {ROOT_ROLE}"));
        statements.push(format!("GRANT {list} ON *.* TO {ROOT_ROLE} WITH GRANT OPTION"));
    }
    // A role that is dropped is taken from its users.
    let query = format!(
        "SELECT 1 FROM mysql.user u WHERE user = 'root' AND host = '%' AND account_locked = 'N' \
         AND user_attributes->>'$.metadata.holdfast' IS NOT NULL AND NOT EXISTS \
         (SELECT 1 FROM mysql.role_edges WHERE to_user = 'root' AND from_user = '{ROOT_ROLE}')"
    );
    if !instance.sql.rows(&query).await?.is_empty() {
        statements.extend(accounts::empower_root());
    }
    Ok(statements)
}

/// Restarts a server that has locked the agent out for longer than a primary's repair takes.
pub async fn watch_account(instance: &Instance) -> Result<()> {
    const ROUNDS: u32 = 5;
    // Signing in hangs while a statement on accounts waits for a replica.
    let opening = tokio::time::timeout(Duration::from_secs(1), instance.sql.open());
    let Ok(opened) = opening.await else { return Ok(()) };
    let is_refused = match opened {
        Ok(mut session) => session
            .run("SELECT 1 FROM mysql.user LIMIT 0")
            .await
            .is_err_and(|error| sql::is_refusal(&error)),
        Err(error) => sql::locks_out(&error),
    };
    let rounds = {
        let rounds = &mut instance.state.lock().refused_rounds;
        *rounds = if is_refused { *rounds + 1 } else { 0 };
        *rounds
    };
    if rounds >= ROUNDS {
        instance.process.kill().await;
        bail!("the server is restarted, because it refuses the account {SUPERUSER}");
    }
    Ok(())
}

/// The replicas' accounts that a server's errors name.
fn accounts_in(errors: &[String]) -> BTreeSet<String> {
    let is_account = |word: &&str| {
        word.strip_prefix(ACCOUNT_PREFIX).is_some_and(|rest| {
            !rest.is_empty() && rest.chars().all(|one| one.is_ascii_alphanumeric() || one == '.')
        })
    };
    errors
        .iter()
        .flat_map(|line| line.split(['\'', '`']))
        .filter(is_account)
        .map(Into::into)
        .collect()
}

/// The replicas' accounts exist only on the primary, so a statement of the superuser's on one of them
/// stops every applier. This creates those, locked. Returns whether the applier can now go on.
pub async fn stand_in_for_accounts(instance: &Instance) -> Result<bool> {
    let (sql, mut created) = (&instance.sql, false);
    for name in accounts_in(&instance.process.log_tail()) {
        if !sql.rows(&format!("SELECT 1 FROM mysql.user WHERE user = '{name}'")).await?.is_empty() {
            continue;
        }
        // `read_only` stays on, and keeps the clients from writing.
        let guard = sql.value("@@global.super_read_only").await?;
        let statements = format!(
            "SET GLOBAL super_read_only = OFF; CREATE USER '{name}' IDENTIFIED WITH caching_sha2_password AS '' ACCOUNT LOCK"
        );
        let outcome = sql.run_unlogged(&statements).await;
        sql.run(&format!("SET GLOBAL super_read_only = {guard}")).await.and(outcome)?;
        created = true;
    }
    Ok(created)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_name_of_a_replicas_account_is_taken_from_an_error() {
        let error = "Error 'Operation DROP USER failed for 'hf.1f.3'@'%','hf.learner.3'@'%'' on query. \
                     Query: 'DROP USER `hf.1f.3`, 'app', 'hf.x\\', 'hf.a b', 'hf.''";
        let found = super::accounts_in(&[error.into()]);
        assert_eq!(Vec::from_iter(found), ["hf.1f.3", "hf.learner.3"]);
    }
}
