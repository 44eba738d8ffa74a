//! A logical backup: the accounts, what `mysqldump` makes of the users' databases, and the grants.

use anyhow::{Context, Result, bail};
use holdfast_api::database::Kind;
use holdfast_api::protocol::record::Epoch;
use holdfast_repo::{BackupWriter, Description, Recovery};
use tokio::process::Command;

use super::instance::Instance;
use super::options::Purpose;
use super::{SUPERUSER, events, recovery, seeding, sql};
use crate::dump::{self, Script};
use crate::files;

const SERVERS_OWN: &str = "('mysql', 'sys', 'information_schema', 'performance_schema')";
const LARGEST_PACKET: u32 = 1 << 30;

fn client(instance: &Instance, program: &str) -> Command {
    let mut command = Command::new(program);
    command.arg("--no-defaults").arg(format!("--socket={}", instance.socket.display()));
    command.args([format!("--user={SUPERUSER}"), format!("--max-allowed-packet={LARGEST_PACKET}")]);
    command.args([
        "--default-character-set=utf8mb4",
        "--init-command=SET max_execution_time = 0, sql_big_selects = 1, net_write_timeout = 86400, autocommit = 1",
    ]);
    command
}

/// The statements that create the accounts that are not the server's or Holdfast's, and their grants.
async fn accounts(instance: &Instance) -> Result<[String; 2]> {
    // A role comes before those that have it by default.
    let query = "SELECT user, host FROM mysql.user u WHERE NOT regexp_like(user, '^(holdfast$|holdfast_|hf[.]|mysql[.])', 'c') \
                 ORDER BY EXISTS (SELECT 1 FROM mysql.default_roles r WHERE (r.user, r.host) = (u.user, u.host))";
    let (mut session, mut scripts) = (instance.sql.open().await?, [String::new(), String::new()]);
    session.run("SET print_identified_with_as_hex = ON").await?;
    // The server keeps the grants on a table that is dropped, and would refuse to make them again.
    let dropped = "SELECT db, table_name FROM mysql.tables_priv p WHERE NOT EXISTS (SELECT 1 FROM information_schema.tables t \
                   WHERE CAST(t.table_schema AS BINARY) = CAST(p.db AS BINARY) AND CAST(t.table_name AS BINARY) = CAST(p.table_name AS BINARY))";
    let object = |row: &sql::Row| {
        format!(" ON {} TO ", [0, 1].map(|at| sql::identifier(&row.text(at))).join("."))
    };
    let dropped: Vec<_> = session.rows(dropped).await?.iter().map(object).collect();
    // One on a dropped column shares its statement with others, which must not be left out.
    let stale = "SELECT concat(p.user, '@', p.host), concat_ws('.', p.db, p.table_name, p.column_name) FROM mysql.columns_priv p \
                 JOIN information_schema.columns c ON CAST(c.table_schema AS BINARY) = CAST(p.db AS BINARY) \
                 AND CAST(c.table_name AS BINARY) = CAST(p.table_name AS BINARY) GROUP BY 1, 2 \
                 HAVING sum(CAST(lower(c.column_name) AS BINARY) = CAST(lower(p.column_name) AS BINARY)) = 0";
    if let Some(row) = session.rows(stale).await?.first() {
        let (user, column) = (row.text(0), row.text(1));
        bail!(
            "{user} has a grant on the column {column}, which is gone, so a restore would fail: revoke it"
        );
    }
    for account in session.rows(query).await? {
        let name = [0, 1].map(|at| sql::literal(&account.text(at))).join("@");
        for (script, what) in scripts.iter_mut().zip(["CREATE USER", "GRANTS FOR"]) {
            let rows = session.rows(&format!("SHOW {what} {name}")).await?;
            let statements = rows.iter().map(|row| row.text(0) + ";\n");
            script.extend(statements.filter(|text| !dropped.iter().any(|one| text.contains(one))));
        }
    }
    Ok(scripts)
}

pub async fn take(instance: &Instance, writer: &mut BackupWriter) -> Result<Description> {
    let (sql, log_start) = (&instance.sql, instance.executed().await?.count());
    let size = format!(
        "coalesce(sum(file_size), 0) FROM information_schema.innodb_tablespaces WHERE substring_index(name, '/', 1) NOT IN {SERVERS_OWN}"
    );
    let loaded_bytes = sql.value(&size).await?.parse().context("the data's size is no number")?;
    writer.meter.expect(loaded_bytes);
    let names = format!(
        "SELECT schema_name FROM information_schema.schemata WHERE schema_name NOT IN {SERVERS_OWN}"
    );
    let databases: Vec<_> = sql.rows(&names).await?.iter().map(|row| row.text(0)).collect();
    let [users, grants] = accounts(instance).await?;

    let mut script = Script::new(writer);
    script.add(b"SET NAMES utf8mb4, sql_mode = 'NO_ENGINE_SUBSTITUTION';\n").await?;
    script.add(users.as_bytes()).await?;
    if !databases.is_empty() {
        let mut dump = client(instance, "mysqldump");
        dump.args(["--single-transaction", "--routines", "--events", "--hex-blob"]);
        dump.args(["--set-gtid-purged=OFF", "--no-tablespaces", "--databases", "--"]);
        script.add_output(dump.args(databases), |_| None).await?;
    }
    script.add(events::for_dump(instance).await?.as_bytes()).await?;
    script.add(grants.as_bytes()).await?;
    script.finish().await?;

    let note = instance.note().await?;
    let end = note.position(instance.executed().await?.count());
    Ok(Description {
        kind: Kind::MySQL.to_string(),
        version: note.series,
        epoch: end.epoch,
        log_start,
        log_end: end.offset,
        loaded_bytes: Some(loaded_bytes),
        ..Description::default()
    })
}

pub async fn load(instance: &Instance, recovery: &Recovery) -> Result<Epoch> {
    let epoch = seeding::initialize(instance).await?;
    instance.start(Purpose::Alone).await?;
    instance.sql.run(&format!("SET GLOBAL max_allowed_packet = {LARGEST_PACKET}")).await?;
    dump::play(client(instance, "mysql").arg("--binary-mode"), recovery).await?;
    recovery::stop(instance).await?;
    files::sync_volume(&instance.data).await.map(|()| epoch)
}
