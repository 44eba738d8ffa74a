//! Patroni on the lab, at the lowest timings that it accepts and with quorum commit. Its objects
//! have the names and the labels that Zalando's operator gives them.

use anyhow::ensure;
use holdfast_net::{Authority, INTERNAL_NAME};
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use xtask::lab::images::PEERS;

use crate::{Login, Sandbox, eventually};

pub const NAME: &str = "patroni";
const REPLICAS: &str = "patroni-replicas";
/// Of the users postgres and standby.
pub const PASSWORD: &str = "lab";

pub struct Patroni<'a> {
    pub sandbox: &'a Sandbox,
    /// The superuser's, through the Service.
    pub login: Login,
    instances: usize,
}

impl<'a> Patroni<'a> {
    pub async fn start(sandbox: &'a Sandbox, instances: usize, has_tls: bool) -> Self {
        sandbox
            .secret(
                "patroni-tls",
                json!(Authority::generate().unwrap().issue(&[]).unwrap().entries()),
            )
            .await;
        const RBAC: &str = "rbac.authorization.k8s.io/v1";
        let rules = json!([{"apiGroups": [""], "resources": ["pods", "endpoints", "configmaps", "services"], "verbs": ["*"]}]);
        let binding = json!({"roleRef": {"kind": "Role", "name": NAME}, "subjects": [{"kind": "ServiceAccount", "name": NAME}]});
        for (version, kind, mut object) in [
            ("v1", "ServiceAccount", json!({})),
            (RBAC, "Role", json!({"rules": rules})),
            (RBAC, "RoleBinding", binding),
            // The leader writes this Service's endpoints itself, which is Patroni's quickest way.
            ("v1", "Service", json!({"spec": {"ports": [{"name": "postgresql", "port": 5432}]}})),
            ("apps/v1", "StatefulSet", stateful_set(instances, has_tls)),
        ] {
            (object["apiVersion"], object["kind"], object["metadata"]) =
                (json!(version), json!(kind), json!({"name": NAME, "labels": labels()}));
            sandbox.apply(object).await;
        }
        let address = sandbox.database(NAME).service_address(NAME).await;
        let login = Login::plain(
            format!("host={address} user=postgres password={PASSWORD}").parse().unwrap(),
        );
        Patroni { sandbox, login, instances }
    }

    /// Three instances whose clients use TLS, as Holdfast's do. It also returns a login to the replicas.
    pub async fn with_tls(sandbox: &'a Sandbox) -> (Self, Login) {
        let patroni = Self::start(sandbox, 3, true).await;
        let spec = json!({"selector": {"spilo-role": "replica"}, "ports": [{"port": 5432}]});
        sandbox.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": REPLICAS}, "spec": spec})).await;
        let mut secret = sandbox.get("Secret", "patroni-tls").await.unwrap();
        let uri =
            format!("postgresql://postgres:{PASSWORD}@{INTERNAL_NAME}/postgres?sslmode=require");
        for (key, text) in [("type", "postgresql"), ("uri", &uri)] {
            secret["data"][key] = json!(ByteString(text.into()));
        }
        let (login, db) = (Login::from_secret(secret).unwrap(), sandbox.database(NAME));
        let replicas = login.at(&db.service_address(REPLICAS).await);
        (Patroni { login: login.at(&db.service_address(NAME).await), ..patroni }, replicas)
    }

    pub async fn in_sync(&self) {
        eventually("Patroni's replicas to be synchronous", async || {
            let query =
                self.login.query("SELECT pid FROM pg_stat_replication WHERE sync_state = 'quorum'");
            let replicas = tokio::time::timeout(std::time::Duration::from_secs(1), query).await??;
            ensure!(replicas.len() + 1 == self.instances);
            Ok(())
        })
        .await;
    }
}

fn labels() -> Value {
    json!({"application": "spilo", "cluster-name": NAME})
}

fn stateful_set(instances: usize, has_tls: bool) -> Value {
    let labels = labels();
    // Without these, an old primary that was busy does not come back.
    let rejoining = json!({"use_pg_rewind": true, "remove_data_directory_on_rewind_failure": true, "parameters": {"wal_keep_size": "2GB"}});
    let config = json!({
        "scope": NAME,
        "kubernetes": {"labels": {"application": "spilo"}, "role_label": "spilo-role", "leader_label_value": "master", "use_endpoints": true, "ports": [{"name": "postgresql", "port": 5432}], "namespace": "$(NAMESPACE)", "pod_ip": "$(ADDRESS)"},
        "name": "$(POD)",
        "restapi": {"listen": "0.0.0.0:8008", "connect_address": "$(ADDRESS):8008"},
        "bootstrap": {
            "dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 3, "synchronous_mode": "quorum", "postgresql": rejoining},
            "initdb": ["data-checksums"],
        },
        "postgresql": {
            "listen": "0.0.0.0:5432",
            "connect_address": "$(ADDRESS):5432",
            "data_dir": "/data/postgres",
            "pgpass": "/tmp/pgpass",
            "parameters": {"unix_socket_directories": "/tmp", "ssl": has_tls, "ssl_cert_file": "/tls/tls.crt", "ssl_key_file": "/tls/tls.key"},
            "pg_hba": ["local all all trust", "host all all all scram-sha-256", "host replication all all scram-sha-256"],
            "authentication": {"superuser": {"username": "postgres", "password": PASSWORD}, "replication": {"username": "standby", "password": PASSWORD}},
        },
    });
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let container = json!({
        "name": NAME,
        "image": format!("{}:{}", PEERS.0, PEERS.1),
        "command": ["sh", "-c", "printenv CONFIG >/tmp/patroni.yml; chmod 700 /data/postgres; exec patroni /tmp/patroni.yml"],
        "env": [field("POD", "metadata.name"), field("NAMESPACE", "metadata.namespace"), field("ADDRESS", "status.podIP"), {"name": "CONFIG", "value": config.to_string()}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "tls", "mountPath": "/tls"}],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let apart = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}]);
    let pod = json!({
        "serviceAccountName": NAME,
        "enableServiceLinks": false,
        "securityContext": {"runAsNonRoot": true, "runAsUser": 999, "fsGroup": 999, "fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"}},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
        "containers": [container],
        "volumes": [{"name": "tls", "secret": {"secretName": "patroni-tls", "defaultMode": 0o440}}],
    });
    let claim = json!({"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "8Gi"}}}});
    json!({"spec": {
        "replicas": instances,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
        "volumeClaimTemplates": [claim],
    }})
}
