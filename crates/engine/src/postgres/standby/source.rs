//! A PostgreSQL outside the database: signing in to it, and whether it can be copied.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::standby::{Remote, SslMode};
use holdfast_api::protocol::upgrade::Needs;
use holdfast_api::quantity;
use holdfast_net::INTERNAL_NAME;
use holdfast_repo::store::Keys;
use serde::Deserialize;

use crate::postgres::config::KEEPALIVES;
use crate::postgres::instance::Instance;
use crate::postgres::{SUPERUSER, needs, sql, wal};
use crate::{Link, files, process};

/// What `initdb` would have chosen for the data. The source's other settings stay with it.
const CARRIED: &str = "'TimeZone', 'DateStyle', 'IntervalStyle', 'default_text_search_config'";

#[derive(Deserialize)]
struct Facts {
    major: u32,
    has_superuser: bool,
    has_namesake: bool,
    bytes: u64,
    settings: BTreeMap<String, String>,
}

fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
}

impl Link {
    /// Puts what the Secret has into `run`.
    pub(super) fn outside(
        run: &Path,
        remote: &Remote,
        slot: Option<&str>,
        secret: &Keys,
    ) -> Result<Self> {
        let has = |key: &str| secret.values.contains_key(key);
        // A Secret that was made from a file ends in a newline.
        let line = |key: &str| anyhow::Ok(secret.text(key)?.trim_end_matches(['\r', '\n']));
        let keep = |key: &str, content: &str| {
            let file = run.join(format!("source-{key}"));
            files::replace(&file, content).map(|()| file.to_string_lossy().into_owned())
        };
        let user = remote.user.as_deref().map_or_else(|| line("username"), Ok)?;
        let default = if has("ca.crt") { SslMode::VerifyFull } else { SslMode::Require };
        let mode = match remote.ssl_mode.unwrap_or(default) {
            SslMode::Disable => "disable",
            SslMode::Require => "require",
            SslMode::VerifyCA => "verify-ca",
            SslMode::VerifyFull => "verify-full",
        };
        let mut fields = vec![
            ("host", remote.host.clone()),
            ("port", remote.port.to_string()),
            ("user", user.into()),
            ("sslmode", mode.into()),
        ];
        let verifies = mode.starts_with("verify");
        for (field, key, is_used) in [
            ("sslrootcert", "ca.crt", verifies),
            ("sslcert", "tls.crt", has("tls.key")),
            ("sslkey", "tls.key", has("tls.key")),
        ] {
            if is_used {
                fields.push((field, keep(key, secret.text(key)?)?));
            }
        }
        if has("password") || !has("tls.key") {
            let password = line("password")?;
            ensure!(
                !password.contains(['\n', '\0']),
                "the password has a line break or a NUL: change it"
            );
            let escaped = password.replace('\\', r"\\").replace(':', r"\:");
            fields.push(("passfile", keep("password", &format!("*:*:*:*:{escaped}\n"))?));
        }
        let fields = fields.iter().map(|(field, value)| format!("{field}={} ", quoted(value)));
        let fixed = format!(
            "application_name=holdfast_standby gssencmode=disable connect_timeout=3 {KEEPALIVES}"
        );
        Ok(Link { connection: fields.chain([fixed]).collect(), slot: slot.map(str::to_owned) })
    }

    async fn command(&self, command: &str) -> Result<String> {
        let mut psql = needs::psql(&format!("{} replication=true", self.connection));
        process::run(psql.args(["--command", command]), "").await
    }

    /// The identifier of its data, and the end of its log.
    pub(super) async fn identify(&self) -> Result<(u64, u64)> {
        let answer = self.command("IDENTIFY_SYSTEM").await?;
        let fields: Vec<_> = answer.split('|').collect();
        let [identifier, _, end, ..] = fields[..] else {
            anyhow::bail!("it does not identify itself")
        };
        Ok((identifier.parse().context("it does not identify itself")?, wal::parse_lsn(end)?))
    }

    /// A failover of the source may have lost it.
    pub(super) async fn ensure_slot(&self) -> Result<()> {
        let Some(slot) = &self.slot else { return Ok(()) };
        if !self
            .command(&format!("READ_REPLICATION_SLOT \"{slot}\""))
            .await?
            .starts_with("physical")
        {
            self.command(&format!("CREATE_REPLICATION_SLOT \"{slot}\" PHYSICAL RESERVE_WAL"))
                .await?;
        }
        Ok(())
    }

    pub(super) async fn drop_slot(&self) -> Result<()> {
        let Some(slot) = &self.slot else { return Ok(()) };
        self.command(&format!("DROP_REPLICATION_SLOT \"{slot}\"")).await.map(drop)
    }

    /// Fails unless `instance` can run a copy of it. Returns the settings that go with the data.
    pub(super) async fn check(&self, instance: &Instance) -> Result<BTreeMap<String, String>> {
        self.identify().await?;
        let query = format!(
            "SELECT json_build_object(
                 'major', current_setting('server_version_num')::int / 10000,
                 'has_superuser', EXISTS (SELECT FROM pg_roles WHERE rolname = '{SUPERUSER}' AND rolsuper AND rolcanlogin),
                 'has_namesake', EXISTS (SELECT FROM pg_roles WHERE rolname = '{INTERNAL_NAME}' AND NOT rolsuper),
                 'bytes', (SELECT coalesce(sum(pg_database_size(oid)), 0) FROM pg_database WHERE has_database_privilege(oid, 'CONNECT')),
                 'settings', (SELECT json_object_agg(name, setting) FROM pg_settings WHERE name IN ({CARRIED})))"
        );
        let facts = needs::ask(&self.connection, sql::HOME, &query).await;
        let Facts { major, has_superuser, has_namesake, bytes, settings } = facts
            .context("the user must also be let into the database postgres, for the checks")?;
        ensure!(
            major == instance.major,
            "it runs PostgreSQL {major}, and spec.version says {}: set that to {major}, and upgrade afterwards",
            instance.major
        );
        ensure!(has_superuser, "it has no superuser {SUPERUSER} that may log in: create that role");
        ensure!(
            !has_namesake,
            "it has a role {INTERNAL_NAME}, which Holdfast needs for itself: rename that"
        );
        let capacity = files::room(&instance.home.volume)?.capacity;
        let [size, room] = [bytes, capacity].map(quantity::display);
        ensure!(
            bytes < capacity,
            "it holds {size}, and the volume {room}: raise spec.storage.size"
        );
        let time_zone = settings.get("TimeZone").cloned();
        let needs = Needs { time_zone, ..needs::of(&self.connection).await? };
        needs::check(instance, &needs).await.map(|()| settings)
    }
}

#[cfg(test)]
mod tests {
    use holdfast_repo::store::KeySource;

    use super::*;

    fn link(run: &Path, entries: &[(&str, &str)]) -> Result<Link> {
        let remote = Remote {
            host: "old".into(),
            port: 5432,
            secret: "s".into(),
            user: None,
            ssl_mode: None,
        };
        let values = entries.iter().map(|(key, value)| (key.to_string(), value.as_bytes().into()));
        Link::outside(
            run,
            &remote,
            None,
            &Keys { source: KeySource::Secret("s".into()), values: values.collect() },
        )
    }

    #[test]
    fn a_secret_stays_text_and_out_of_the_connection_string() {
        let run = tempfile::tempdir().unwrap();
        let entries = [("username", "a' host='b\\\n"), ("password", "p:w\\d \r\n")];
        let connection = link(run.path(), &entries).unwrap().connection;
        assert!(connection.contains(r"user='a\' host=\'b\\' sslmode='require'"), "{connection}");
        assert!(!connection.contains("p:w"));
        let stored = std::fs::read_to_string(run.path().join("source-password")).unwrap();
        assert_eq!(stored, "*:*:*:*:p\\:w\\\\d \n");
    }

    #[test]
    fn an_authority_is_used_and_a_missing_key_is_named() {
        let run = tempfile::tempdir().unwrap();
        let entries = [("username", "u"), ("ca.crt", "a"), ("tls.crt", "c"), ("tls.key", "k")];
        assert!(link(run.path(), &entries).unwrap().connection.contains("verify-full"));
        let error = link(run.path(), &entries[..2]).unwrap_err().to_string();
        assert_eq!(error, "the Secret s has no key password: add it");
    }
}
