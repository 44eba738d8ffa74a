//! A PostgreSQL that Holdfast does not run, set up as CloudNativePG sets up its own: a replication
//! user with a certificate, no checksums, and a configuration that works only in its own pod.

use anyhow::ensure;
use holdfast_net::Authority;
use serde_json::{Value, json};

use crate::{Database, Judge, Login, Sandbox, eventually};

const PASSWORD: &str = "the old one";
const SCRIPT: &str = r#"
    mkdir /data/controller && install -m 600 /certificates/tls.* /certificates/ca.crt /data/controller
    initdb --auth=reject --encoding=UTF8
    cd $PGDATA
    echo "include 'custom.conf'" >>postgresql.conf
    cat >custom.conf <<END
listen_addresses = '*'
archive_mode = on
archive_command = 'test -d /data/controller'
ssl = on
ssl_ca_file = '/data/controller/ca.crt'
ssl_cert_file = '/data/controller/tls.crt'
ssl_key_file = '/data/controller/tls.key'
unix_socket_directories = '/data/controller'
max_worker_processes = 32
timezone = 'Europe/Berlin'
wal_log_hints = on
END
    cat >pg_hba.conf <<END
local all all trust
hostssl postgres streaming_replica all cert
hostssl replication streaming_replica all cert
host all all all scram-sha-256
END
    pg_ctl start
    psql -c "CREATE ROLE streaming_replica LOGIN REPLICATION" -c "CREATE ROLE app LOGIN PASSWORD '$PASSWORD'" -c "CREATE DATABASE app OWNER app"
    exec sleep infinity"#;

/// The pod `old`, its Service `old-rw`, and the Service `shop` that the application uses.
pub struct Legacy<'a>(&'a Sandbox);

impl<'a> Legacy<'a> {
    pub async fn start(sandbox: &'a Sandbox, version: &str) -> Self {
        let authority = Authority::generate().unwrap();
        let [server, client] =
            [("old-rw", vec!["old-rw".to_owned()]), ("streaming_replica", Vec::new())]
                .map(|(name, hosts)| json!(authority.issue_as(name, &hosts).unwrap().entries()));
        sandbox.secret("old-server", server).await;
        sandbox.secret("old-replication", client).await;
        sandbox.secret("old-app", json!({"password": PASSWORD})).await;
        let variables =
            [("PGDATA", "/data/pgdata"), ("PGHOST", "/data/controller"), ("PASSWORD", PASSWORD)];
        let container = json!({
            "name": "postgres",
            "image": format!("docker.io/library/postgres:{version}"),
            "command": ["sh", "-ec", SCRIPT],
            "env": variables.map(|(name, value)| json!({"name": name, "value": value})),
            "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "tls", "mountPath": "/certificates"}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let spec = json!({
            "containers": [container],
            "terminationGracePeriodSeconds": 0,
            "volumes": [{"name": "data", "emptyDir": {}}, {"name": "tls", "secret": {"secretName": "old-server"}}],
            "securityContext": {"runAsUser": 999, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        });
        let metadata = json!({"name": "old", "labels": {"old": "primary"}});
        sandbox
            .apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
            .await;
        for name in ["old-rw", "shop"] {
            let spec = json!({"selector": {"old": "primary"}, "ports": [{"port": 5432}], "publishNotReadyAddresses": true});
            sandbox.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})).await;
        }
        let legacy = Legacy(sandbox);
        let login = legacy.login().await;
        eventually("the old server", async || login.query("SELECT 1").await).await;
        legacy
    }

    /// The application's, through the Service `shop`.
    pub async fn login(&self) -> Login {
        let mut config = tokio_postgres::Config::new();
        config.host(self.0.database("").service_address("shop").await);
        config.user("app").password(PASSWORD).dbname("app");
        Login::plain(config)
    }

    /// What `spec.standby.server` or `spec.clone` says to reach it.
    pub fn remote() -> Value {
        json!({"host": "old-rw", "secret": "old-replication", "user": "streaming_replica"})
    }

    /// The fields of a standby of it, on which the application's login stays as it is.
    pub fn standby() -> Value {
        json!({
            "standby": {"server": Self::remote(), "slot": "holdfast"},
            "users": [{"name": "app", "passwordSecret": {"name": "old-app", "key": "password"}}],
            "pgHba": [{"users": ["app"], "plaintext": true}],
        })
    }

    pub async fn sql(&self, database: &str, statement: &str) -> String {
        let command = ["exec", "old", "--", "psql", "-XAtc", statement, database];
        self.0.kubectl(&command).await.unwrap().trim().into()
    }

    /// As fencing does it.
    pub async fn shut_down(&self) {
        self.0.kubectl(&["exec", "old", "--", "pg_ctl", "stop", "--mode=fast"]).await.unwrap();
    }

    /// The documented move to `standby`, while `judge` writes through `shop`.
    pub async fn move_to(&self, standby: &Database<'_>, judge: &Judge) {
        self.shut_down().await;
        standby.edit(json!({"standby": null})).await;
        let selector = eventually("the write Service to have a primary", async || {
            let selector =
                self.0.get("Service", &standby.names().write_service()).await?["spec"]["selector"]
                    .take();
            ensure!(selector.is_object());
            Ok(selector)
        });
        let mut selector = selector.await;
        selector["old"] = Value::Null;
        self.0.patch("Service", "shop", json!({"spec": {"selector": selector}})).await;
        judge.writes_flow().await;
    }
}
