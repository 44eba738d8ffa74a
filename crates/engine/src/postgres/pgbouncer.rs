//! One PgBouncer: its process, its files and its console.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::access::postgres::POOLER;
use holdfast_api::database::pooler::{PoolMode, Pooling};
use holdfast_net::Keyring;
use nix::sys::signal::Signal;
use tokio::process::Command;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage, SimpleQueryRow};

use super::{PORT, sql};
use crate::process::{Pause, Process};
use crate::{files, keepalive};

/// Its program, and also the console's database and the user that its own account may sign in as.
const NAME: &str = "pgbouncer";
const USERS: &str = "users.txt";
const SETTINGS: &str = "pgbouncer.ini";
const LOGIN_PATIENCE: Duration = Duration::from_secs(2);
const PASSWORD_QUERY: &str = "SELECT rolname, rolpassword FROM pg_catalog.pg_authid WHERE rolname = $1 AND rolcanlogin \
                              AND rolpassword IS NOT NULL AND (rolvaliduntil IS NULL OR rolvaliduntil > pg_catalog.now())";

pub struct PgBouncer {
    run: PathBuf,
    pooling: Pooling,
    process: Process,
}

/// One of its connections to a server.
pub struct Link {
    pub address: IpAddr,
    pub is_idle: bool,
    /// It is still logging in.
    is_new: bool,
}

impl PgBouncer {
    pub const PORT: u16 = PORT;

    pub fn new(run: &Path, pooling: Pooling) -> Self {
        let is_telling = |line: &str| ["ERROR", "FATAL"].iter().any(|level| line.contains(level));
        PgBouncer { run: run.into(), pooling, process: Process::new(NAME, run, is_telling) }
    }

    /// It outlives the container, which can so start again while the API server is down.
    pub fn has_password(&self) -> bool {
        self.run.join(USERS).exists()
    }

    /// This and the keys take effect with the next [`Self::route`].
    pub fn set_password(&self, password: &str) -> Result<()> {
        files::replace(
            &self.run.join(USERS),
            format!("\"{POOLER}\" \"{}\"\n", password.replace('"', "\"\"")),
        )
    }

    pub fn set_keys(&self, keys: &Keyring) -> Result<()> {
        let mut served =
            keys.files().into_iter().filter(|(name, _)| Keyring::OPTIONAL.contains(&&**name));
        served.try_for_each(|(name, pem)| files::replace(&self.run.join(name), pem))
    }

    /// Sends every new transaction to one of `servers`, or with none, holds it. Starts PgBouncer if need be.
    pub async fn route(&self, servers: &[IpAddr], is_alive: impl Fn(IpAddr) -> bool) -> Result<()> {
        let is_running = self.is_running();
        if !servers.is_empty() || !is_running {
            files::replace(&self.run.join(SETTINGS), settings(&self.pooling, &self.run, servers))?;
        }
        let console = if is_running { self.console().await? } else { self.start().await? };
        let (must_pause, request) =
            (servers.is_empty() && !is_paused(&console).await?, self.console().await?);
        // A login that is cut short counts as failed, and clients are then refused until the next one works.
        let logins_end = async {
            while links(&console).await?.iter().any(|link| link.is_new && is_alive(link.address)) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(LOGIN_PATIENCE, logins_end).await.unwrap_or(Ok(()))?;
        if must_pause {
            // It answers only once the last transaction has ended, which that on a dead server never does.
            let noted = async {
                let mut pause = Pause::default();
                while !is_paused(&console).await? {
                    pause.wait().await;
                }
                anyhow::Ok(())
            };
            tokio::select! { done = request.batch_execute("PAUSE") => done?, done = noted => done? }
        }
        console.batch_execute("RELOAD").await?;
        if !servers.is_empty() && is_paused(&console).await? {
            console.batch_execute("RESUME").await?;
        }
        Ok(())
    }

    pub async fn links(&self) -> Result<Vec<Link>> {
        links(&self.console().await?).await
    }

    /// Ends the sessions of these clients, and with them their transactions.
    pub async fn end_sessions(&self, clients: Vec<SocketAddr>) -> Result<()> {
        let console = self.console().await?;
        for row in rows(&console, "SHOW CLIENTS").await? {
            let column = |name| row.try_get(name).ok().flatten().unwrap_or_default();
            let client = column("addr").parse::<IpAddr>().ok().zip(column("port").parse().ok());
            if client.is_some_and(|client| clients.contains(&SocketAddr::from(client))) {
                let id: u64 = column("id").parse().context("that takes PgBouncer 1.24 or later")?;
                console.batch_execute(&format!("KILL_CLIENT {id}")).await?;
            }
        }
        Ok(())
    }

    async fn start(&self) -> Result<Client> {
        files::remove(&self.run.join(format!(".s.PGSQL.{PORT}")))?;
        self.process.spawn(Command::new(NAME).arg(SETTINGS).current_dir(&self.run))?;
        let mut pause = Pause::default();
        loop {
            ensure!(
                self.is_running(),
                "PgBouncer did not start: {}",
                self.process.log_tail().join(" ")
            );
            if let Ok(console) = self.console().await {
                return Ok(console);
            }
            pause.wait().await;
        }
    }

    async fn console(&self) -> Result<Client> {
        let mut config = tokio_postgres::Config::new();
        config.host_path(&self.run).port(PORT).user(NAME).dbname(NAME);
        let (client, connection) =
            config.connect(NoTls).await.context("cannot reach PgBouncer's console")?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub fn is_running(&self) -> bool {
        self.process.pid().is_some()
    }

    pub async fn stopped(&self) {
        self.process.stopped().await;
    }

    /// Lets the transactions that have begun end first, for as long as `patience`.
    pub async fn stop(&self, patience: Duration) {
        self.process.stop(Signal::SIGINT, patience).await;
    }

    pub async fn kill(&self) {
        self.process.kill().await;
    }
}

async fn rows(console: &Client, command: &str) -> Result<Vec<SimpleQueryRow>> {
    let row = |message| match message {
        SimpleQueryMessage::Row(row) => Some(row),
        _ => None,
    };
    Ok(console.simple_query(command).await?.into_iter().filter_map(row).collect())
}

async fn links(console: &Client) -> Result<Vec<Link>> {
    let link = |row: &SimpleQueryRow| {
        let [address, state] = ["addr", "state"].map(|column| row.try_get(column).ok().flatten());
        Some(Link {
            address: address?.parse().ok()?,
            is_idle: matches!(state?, "idle" | "used"),
            is_new: state? == "new",
        })
    };
    Ok(rows(console, "SHOW SERVERS").await?.iter().filter_map(link).collect())
}

async fn is_paused(console: &Client) -> Result<bool> {
    let says = |row: &SimpleQueryRow| {
        [0, 1].map(|at| row.try_get(at).ok().flatten()) == [Some("paused"), Some("yes")]
    };
    Ok(rows(console, "SHOW STATE").await?.iter().any(says))
}

fn settings(pooling: &Pooling, run: &Path, servers: &[IpAddr]) -> String {
    let defaults = [
        ("client_tls_sslmode", "require"),
        ("ignore_startup_parameters", "extra_float_digits"),
        ("log_connections", "0"),
        ("log_disconnections", "0"),
        ("max_client_conn", "1000"),
        ("max_prepared_statements", "200"),
        // By default, one failed connection would turn clients away for 15 s.
        ("server_login_retry", "0.1"),
        ("tcp_keepidle", &keepalive::IDLE_SECONDS.to_string()),
        ("tcp_keepintvl", &keepalive::INTERVAL_SECONDS.to_string()),
        ("tcp_keepcnt", &keepalive::PROBES.to_string()),
    ];
    let mut values =
        BTreeMap::from(defaults.map(|(name, value)| (name.to_owned(), value.to_owned())));
    for (name, value) in &pooling.parameters {
        let value = match value.to_string() {
            flag if flag == "true" || flag == "false" => u8::from(flag == "true").to_string(),
            other => other,
        };
        values.insert(name.to_ascii_lowercase(), value);
    }
    let file = |name: &str| run.join(name).display().to_string();
    let fixed = [
        (
            "pool_mode",
            if pooling.mode == PoolMode::Session { "session" } else { "transaction" }.into(),
        ),
        ("listen_addr", "*".into()),
        ("listen_port", PORT.to_string()),
        ("unix_socket_dir", run.display().to_string()),
        ("auth_type", "scram-sha-256".into()),
        ("auth_file", file(USERS)),
        ("auth_user", POOLER.into()),
        ("auth_dbname", sql::HOME.into()),
        ("auth_query", PASSWORD_QUERY.into()),
        // It would otherwise look for the system's, which an image may lack.
        ("client_tls_ca_file", file("server-ca.crt")),
        ("client_tls_cert_file", file("server.crt")),
        ("client_tls_key_file", file("server.key")),
        ("server_tls_sslmode", "verify-ca".into()),
        ("server_tls_ca_file", file("server-ca.crt")),
    ];
    values.extend(fixed.map(|(name, value)| (name.to_owned(), value)));
    // It is paused before it would use the stand-in, a socket that does not exist.
    let hosts = servers.iter().map(IpAddr::to_string).reduce(|list, one| list + "," + &one);
    let lines: String = values.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
    format!(
        "[databases]\n* = host={} port={PORT}\n[{NAME}]\n{lines}",
        hosts.unwrap_or(file("nowhere"))
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_parameter_replaces_its_default_and_a_boolean_becomes_a_number() {
        let pooling = json!({"mode": "Session", "parameters": {"Max_Client_Conn": 7, "log_connections": true}});
        let servers = ["10.0.0.1", "fd00::2"].map(|address| address.parse().unwrap());
        let text = settings(&serde_json::from_value(pooling).unwrap(), Path::new("/r"), &servers);
        for line in [
            "* = host=10.0.0.1,fd00::2 port=5432",
            "max_client_conn = 7",
            "log_connections = 1",
            "pool_mode = session",
        ] {
            assert!(text.lines().any(|found| found == line), "no `{line}` in\n{text}");
        }
    }
}
