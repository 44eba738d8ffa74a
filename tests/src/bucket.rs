//! The lab's bucket, and what a database has archived in it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use holdfast_api::backup::repository::RepositorySpec;
use holdfast_api::backup::restore::Address;
use holdfast_repo::store::{self, KeySource, Keys, Patience, Store};
use holdfast_repo::{Contents, Folder, Repository};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::{Host, S3_ACCESS_KEY, S3_BUCKET, S3_ENDPOINT, S3_SECRET_KEY, network};
use xtask::shell::Run;

use crate::faults::Block;
use crate::{Database, Sandbox, blocking, eventually};

/// It must stay text in a URL, and in a pod's arguments.
const PREFIX: &str = "a $(b)";

/// The S3 server keeps each object as a folder of its name.
pub fn stored(path: &str) -> PathBuf {
    Host::Hub.dir().join("s3").join(S3_BUCKET).join(PREFIX).join(path)
}

/// The Repository `main`, with these fields beside the bucket.
pub fn manifest(mut fields: Value) -> Value {
    let s3 = &mut fields["s3"];
    (s3["bucket"], s3["prefix"]) = (json!(S3_BUCKET), json!(format!("/{PREFIX}/")));
    s3["credentials"] = json!({"secret": "aws"});
    if s3["endpoint"].is_null() {
        s3["endpoint"] = json!(format!("{S3_ENDPOINT}/"));
    }
    Sandbox::manifest("Repository", "main", fields)
}

/// The keys end in a newline, as a file's would.
pub fn credentials() -> Value {
    json!({"AWS_ACCESS_KEY_ID": format!("{S3_ACCESS_KEY}\n"), "AWS_SECRET_ACCESS_KEY": format!("{S3_SECRET_KEY}\n")})
}

/// The store that a Repository with this spec names, signed in to with these values.
pub fn open(
    spec: &Value,
    values: &Value,
    authority: Option<&str>,
    patience: Patience,
) -> Result<Arc<dyn Store>> {
    let spec: RepositorySpec = serde_json::from_value(spec.clone())?;
    let values = values.as_object().into_iter().flatten();
    let values =
        values.map(|(name, value)| (name.clone(), value.as_str().unwrap().into())).collect();
    let keys = Keys { source: KeySource::Shell, values };
    store::open(spec.cloud().context("it names no store")?, &keys, authority, patience)
}

pub fn store() -> Result<Arc<dyn Store>> {
    open(&manifest(json!({}))["spec"], &credentials(), None, Patience::Long)
}

pub fn new_key() -> String {
    cmd!("age-keygen").read().unwrap()
}

impl Sandbox {
    pub async fn bucket_credentials(&self) {
        self.secret("aws", credentials()).await;
    }

    pub async fn bucket(&self, fields: Value) {
        self.bucket_credentials().await;
        self.apply(manifest(fields)).await;
    }

    /// A database that archives to `main`, once it is Recoverable.
    pub async fn archived_database(&self, name: &str, mut fields: Value) -> Database<'_> {
        // Two cores cannot carry a drill for every test.
        let verify = fields["backup"]["verify"] == true;
        fields["backup"] = json!({"repository": "main", "verify": verify});
        let database = self.settled_database(name, fields).await;
        database.recoverable().await;
        database
    }
}

impl Database<'_> {
    pub async fn recoverable(&self) {
        self.wait_for("Recoverable", "Archiving", "").await;
    }

    /// Returns the Backup's status.
    pub async fn back_up(&self, name: &str, options: &[&str]) -> Result<Value> {
        let command = ["backup", &self.name, "--name", name, "-o", "json", "--timeout=3m"];
        let backup = self.sandbox.holdfast(&[&command, options].concat()).await?;
        Ok(serde_json::from_str::<Value>(&backup)?["status"].take())
    }

    /// Its present lineage, as the bucket has it.
    pub async fn archive(&self) -> Result<Contents> {
        let database = Address {
            namespace: self.sandbox.namespace.clone(),
            kind: self.kind,
            name: self.name.clone(),
        };
        let lineage =
            self.record_map().await?.record.context("there is no record")?.archive_lineage().into();
        Repository::new(store()?, None).contents(Folder { database, lineage }).await
    }

    /// Returns once the bucket has every commit so far.
    pub async fn archived(&self) {
        let now = jiff::Timestamp::now();
        eventually("the log to be archived", async || {
            let last = self.archive().await?.lineage.chunks.iter().map(|chunk| chunk.time).max();
            ensure!(last > Some(now), "it is up to {last:?}");
            Ok(())
        })
        .await;
    }

    /// Keeps these pods from the store.
    pub async fn block_store(&self, pods: &[&str]) -> Vec<Block> {
        let mut blocks = Vec::new();
        for pod in pods {
            let (node, address) = (self.node_of(pod).await, self.address_of(pod).await);
            blocks.push(self.sandbox.block(node, &address, network::HUB, "--dport 9000").await);
        }
        blocks
    }

    /// Runs `holdfast repo` on this database's part of the bucket, with no cluster to turn to.
    pub async fn repo(&self, verb: &str, arguments: &[&str]) -> Result<String> {
        let (url, source) = (
            format!("s3://{S3_BUCKET}/{PREFIX}"),
            format!("{}/{}", self.sandbox.namespace, self.name),
        );
        let mut command =
            cmd!("holdfast", "repo", verb, url, "--endpoint", S3_ENDPOINT, "--source", source);
        command.args(arguments).env("KUBECONFIG", "/nonexistent");
        command.env("AWS_ACCESS_KEY_ID", S3_ACCESS_KEY).env("AWS_SECRET_ACCESS_KEY", S3_SECRET_KEY);
        blocking(move || command.read()).await
    }

    /// Starts a plain PostgreSQL in `db-1` on what was extracted to `data`, and returns what the statements print.
    pub async fn ask_extracted(&self, data: &str, statements: &[&str]) -> String {
        let start = "mkdir -m 700 /tmp/d && tar xC /tmp/d --no-overwrite-dir && echo 'local all all trust' >/tmp/d/pg_hba.conf \
                     && pg_ctl -D /tmp/d -o '-p 5433 -k /tmp' -l /tmp/log start";
        let script = r#"tar cC "$1" . | kubectl -n "$2" exec -i db-1 -- sh -c "$3""#;
        let mut copy = cmd!("sh", "-c", script, "sh", data, self.sandbox.namespace, start);
        blocking(move || copy.run()).await.unwrap();
        let mut query = vec!["exec", "db-1", "--", "psql", "-h/tmp", "-p5433", "-XAt", "app"];
        query.extend(statements.iter().flat_map(|statement| ["-c", statement]));
        eventually("the server", async || self.sandbox.kubectl(&query).await).await
    }

    /// Restores it into a new database of one instance.
    pub async fn copy(&self, name: &str, options: &[&str]) -> Result<Database<'_>> {
        let command = ["restore", name, "--source", &self.name, "--instances=1", "--timeout=3m"];
        self.sandbox.holdfast(&[&command, options].concat()).await?;
        Ok(Database::new(self.sandbox, self.kind, name))
    }
}
