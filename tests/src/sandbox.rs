//! A namespace of one's own, and the programs that a user would run in it.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::Kind;
use holdfast_compat::OlderKind;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DynamicObject;
use kube::core::{ApiResource, GroupVersionKind};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::{self, Node};
use xtask::shell::Run;

use crate::turn::Turn;
use crate::{Database, blocking, eventually};

type Undo = Box<dyn FnOnce() -> Result<()> + Send>;

pub struct Sandbox {
    pub namespace: String,
    /// Of the databases that it starts, unless another is named.
    pub kind: Kind,
    client: Client,
    turn: Turn,
    undo: Mutex<Vec<Undo>>,
}

impl Sandbox {
    /// For a test that touches only its own namespace.
    pub async fn shared() -> Self {
        Self::create(Self::fresh_name(), Turn::shared().await).await
    }

    /// For a test that has the lab to itself. The lab is made whole again afterwards.
    pub async fn alone() -> Self {
        Self::create(Self::fresh_name(), Turn::alone().await).await
    }

    /// Replaces the namespace `name`, and leaves it behind.
    pub async fn kept(name: &'static str) -> Self {
        blocking(move || cmd!("kubectl", "delete", "namespace", name, "--ignore-not-found").run())
            .await
            .unwrap();
        Self::create(name.into(), Turn::Kept).await
    }

    pub fn of(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    pub async fn neighbour(&self) -> Self {
        Self::create(Self::fresh_name(), Turn::Neighbour).await.of(self.kind)
    }

    /// Deletes the namespace with all that is in it, and makes it again.
    pub async fn wipe(&self) {
        self.delete("namespace", &self.namespace).await;
        self.make_namespace().await;
    }

    fn fresh_name() -> String {
        format!("test-{:08x}", rand::random::<u32>())
    }

    async fn create(namespace: String, turn: Turn) -> Self {
        // Without this, a plain `cargo test` would find the cluster in the caller's own kubeconfig.
        let on_lab = std::env::var_os("KUBECONFIG").is_some_and(|path| path == lab::kubeconfig());
        assert!(on_lab, "this needs the lab: run it through `cargo xtask`");
        holdfast_net::install_crypto();
        let mut config = kube::Config::infer().await.unwrap();
        config.default_retry = false;
        let sandbox = Sandbox {
            namespace,
            kind: Kind::Postgres,
            client: config.try_into().unwrap(),
            turn,
            undo: Mutex::default(),
        };
        sandbox.make_namespace().await;
        sandbox
    }

    async fn make_namespace(&self) {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        self.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace, "labels": labels}})).await;
    }

    /// Runs `undo` when the test ends, however it does.
    pub fn afterwards(&self, undo: impl FnOnce() -> Result<()> + Send + 'static) {
        self.undo.lock().push(Box::new(undo));
    }

    /// Undoes the faults so far, as the end of the test does.
    pub fn mend(&self) {
        self.undo.lock().drain(..).rev().for_each(|undo| undo().unwrap());
    }

    pub fn is_alone(&self) -> bool {
        !matches!(self.turn, Turn::Shared { .. } | Turn::Neighbour)
    }

    pub fn assert_alone(&self) {
        assert!(self.is_alone(), "this fault would hit other tests: use Sandbox::alone");
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = cmd!(program, "--namespace", self.namespace);
        command.args(arguments);
        command
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = self.command("kubectl", arguments);
        blocking(move || command.read()).await
    }

    pub async fn holdfast(&self, arguments: &[&str]) -> Result<String> {
        let mut command = self.command("holdfast", arguments);
        blocking(move || command.read()).await
    }

    /// A page of the agent or the operator in a pod.
    pub async fn page(&self, namespace: &str, pod: &str, path: &str) -> Result<String> {
        let url = format!("/api/v1/namespaces/{namespace}/pods/{pod}:8471/proxy/{path}");
        self.kubectl(&["get", "--raw", &url]).await
    }

    /// The pod that holds the Lease.
    pub async fn leading_operator(&self) -> Result<String> {
        let holder = "--output=jsonpath={.spec.holderIdentity}";
        self.kubectl(&["get", "--namespace=holdfast-system", "lease", "holdfast", holder]).await
    }

    pub async fn operator_log(&self) -> Result<String> {
        self.kubectl(&["logs", "--namespace=holdfast-system", "deployment/holdfast"]).await
    }

    pub async fn try_apply(&self, manifest: Value, options: &[&str]) -> Result<String> {
        let mut command = self.command("kubectl", &[&["apply", "--filename=-"], options].concat());
        blocking(move || command.feed(&manifest.to_string())).await
    }

    pub async fn apply(&self, manifest: Value) {
        self.try_apply(manifest, &[]).await.unwrap();
    }

    pub async fn patch(&self, kind: &str, name: &str, change: Value) {
        self.kubectl(&["patch", kind, name, "--type=merge", "--patch", &change.to_string()])
            .await
            .unwrap();
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.kubectl(&["delete", kind, name]).await.unwrap();
    }

    pub async fn secret(&self, name: &str, entries: Value) {
        self.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries})).await;
    }

    /// What a Secret holds, as text.
    pub async fn entries(&self, secret: &str) -> BTreeMap<String, String> {
        let secret: Secret =
            serde_json::from_value(self.get("Secret", secret).await.unwrap()).unwrap();
        let entries = secret.data.into_iter().flatten();
        entries.map(|(key, value)| (key, String::from_utf8(value.0).unwrap())).collect()
    }

    pub fn manifest(kind: &str, name: &str, spec: Value) -> Value {
        json!({"apiVersion": holdfast_api::API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})
    }

    /// An object of Holdfast's, of an older operator's or of the core group, if it exists.
    pub async fn find(&self, kind: &str, name: &str) -> Result<Option<Value>> {
        let ours = [
            "Postgres",
            "MySQL",
            "Etcd",
            "Repository",
            "Backup",
            "BackupSchedule",
            "Restore",
            "SnapshotController",
        ]
        .contains(&kind);
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
            if ours { holdfast_api::GROUP } else { "" },
            "v1",
            kind,
        ));
        let older = OlderKind::ALL.into_iter().find(|older| older.name() == kind);
        let resource = older.map_or(resource, OlderKind::resource);
        let api: Api<DynamicObject> = match kind {
            "SnapshotController" | "CSISnapshotController" => {
                Api::all_with(self.client.clone(), &resource)
            }
            _ => Api::namespaced_with(self.client.clone(), &self.namespace, &resource),
        };
        Ok(api.get_opt(name).await?.map(|object| json!(object)))
    }

    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        self.find(kind, name).await?.with_context(|| format!("there is no {kind} {name}"))
    }

    /// The objects of a kind, oldest first.
    pub async fn list(&self, kind: &str) -> Result<Vec<Value>> {
        let list = self
            .kubectl(&["get", kind, "--output=json", "--sort-by=.metadata.creationTimestamp"])
            .await?;
        Ok(serde_json::from_value(serde_json::from_str::<Value>(&list)?["items"].take())?)
    }

    /// The messages of the Events that have this reason.
    pub async fn events(&self, reason: &str) -> String {
        let selector = format!("--field-selector=reason={reason}");
        self.kubectl(&["get", "events", &selector, "--output=jsonpath={..message}"]).await.unwrap()
    }

    pub async fn gone(&self, kind: &str, name: &str) {
        eventually(&format!("{kind} {name} to go"), async || {
            ensure!(self.find(kind, name).await?.is_none(), "it is still there");
            Ok(())
        })
        .await;
    }

    /// A condition that is about the object's current spec.
    pub async fn condition(&self, kind: &str, name: &str, condition: &str) -> Result<Value> {
        let object = self.get(kind, name).await?;
        let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        let found = conditions
            .find(|found| found["type"] == condition)
            .context("it has no such condition")?;
        ensure!(
            found["observedGeneration"] == object["metadata"]["generation"],
            "its status is about an older spec"
        );
        Ok(found.clone())
    }

    /// Waits for a condition to have a reason, and a message that contains `text`.
    pub async fn wait_for(
        &self,
        kind: &str,
        name: &str,
        condition: &str,
        reason: &str,
        text: &str,
    ) {
        eventually(&format!("{kind} {name} to be {condition}: {reason} ({text})"), async || {
            let found = self.condition(kind, name, condition).await?;
            ensure!(
                found["reason"] == reason
                    && found["message"].as_str().is_some_and(|message| message.contains(text)),
                "{found}"
            );
            Ok(())
        })
        .await;
    }

    /// Applies a database with these fields, beside small defaults.
    pub async fn start_database(&self, name: &str, fields: Value) -> Database<'_> {
        let manifest = match self.kind {
            Kind::Postgres => Self::postgres_manifest,
            Kind::MySQL => Self::mysql_manifest,
            Kind::Etcd => Self::etcd_manifest,
        };
        self.apply(manifest(name, fields)).await;
        self.database(name)
    }

    pub fn postgres_manifest(name: &str, fields: Value) -> Value {
        Self::database_manifest(Kind::Postgres, "17", name, fields)
    }

    /// With little memory it goes without its performance schema, and starts in half the time.
    pub fn mysql_manifest(name: &str, mut fields: Value) -> Value {
        if fields.get("resources").is_none() {
            fields["resources"] = json!({"requests": {"memory": "256Mi"}});
        }
        Self::database_manifest(Kind::MySQL, "8.4", name, fields)
    }

    pub(crate) fn database_manifest(kind: Kind, version: &str, name: &str, fields: Value) -> Value {
        let mut spec = json!({"version": version, "storage": {"size": "1Gi"}});
        for (field, value) in fields.as_object().unwrap() {
            spec[field] = value.clone();
        }
        Self::manifest(&kind.to_string(), name, spec)
    }

    /// The same, once it has settled.
    pub async fn settled_database(&self, name: &str, fields: Value) -> Database<'_> {
        let database = self.start_database(name, fields).await;
        database.settled().await;
        database
    }

    pub fn database(&self, name: &str) -> Database<'_> {
        Database::new(self, self.kind, name)
    }

    fn describe(&self) -> String {
        let run = |program: &str, arguments: &[&str]| {
            self.command(program, arguments).read().unwrap_or_else(|error| error.to_string())
        };
        let mut text = run("kubectl", &["get", "holdfast,pods,pvc", "--output=wide"]);
        let conditions = r#"--output=jsonpath={range .items[*]}{.metadata.name}: {.status.conditions[*].message}{"\n"}{end}"#;
        text += &run("kubectl", &["get", "backupschedules,backups", conditions]);
        for database in run(
            "kubectl",
            &["get", "postgres,mysql,etcd", "--output=jsonpath={.items[*].metadata.name}"],
        )
        .split_whitespace()
        {
            text += &run("holdfast", &["status", database]);
            text += &run(
                "kubectl",
                &[
                    "get",
                    "configmap",
                    &format!("{database}-record"),
                    "--output=jsonpath={.data.record}",
                ],
            );
        }
        // etcd says far more than its agent does.
        let logs = run(
            "kubectl",
            &["logs", "--selector=holdfast.dev/kind", "--prefix", "--tail=1000", "--ignore-errors"],
        );
        let lines: Vec<_> = logs
            .lines()
            .filter(|line| {
                !["info", "warn"]
                    .iter()
                    .any(|level| line.contains(&format!(r#"{{"level":"{level}""#)))
            })
            .collect();
        for own in lines.chunk_by(|one, next| one.split(' ').next() == next.split(' ').next()) {
            own[own.len().saturating_sub(40)..]
                .iter()
                .for_each(|line| text += &format!("\n{line:.400}"));
        }
        text
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let mut results: Vec<_> = self.undo.get_mut().drain(..).rev().map(|undo| undo()).collect();
        if matches!(self.turn, Turn::Alone { .. }) {
            results.push(lab::start_api_server());
            results.extend(Node::ALL.map(lab::power_on));
        }
        if std::thread::panicking() {
            eprintln!("{}", self.describe());
        }
        if !matches!(self.turn, Turn::Kept) {
            results
                .push(cmd!("kubectl", "delete", "namespace", self.namespace, "--wait=false").run());
        }
        if matches!(self.turn, Turn::Alone { .. }) {
            results.extend(Node::ALL.map(lab::wait_until_ready));
            results.push(
                cmd!(
                    "kubectl",
                    "rollout",
                    "status",
                    "-n",
                    "holdfast-system",
                    "deployment/holdfast"
                )
                .run(),
            );
        }
        let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        assert!(errors.is_empty() || std::thread::panicking(), "cannot clean up: {errors:?}");
    }
}
