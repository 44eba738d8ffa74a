//! One instance with pgBackRest in its pod, and a store that both can write to.

use std::time::{Duration, Instant};

use holdfast_tests::bucket::new_key;
use holdfast_tests::clouds::SecureS3;
use holdfast_tests::{Database, Sandbox};
use serde_json::{Value, json};
use xtask::lab::images::PEERS;
use xtask::lab::{S3_ACCESS_KEY, S3_BUCKET, S3_SECRET_KEY};

pub const DATA: &str = "/data/postgres";
pub const EVENTS: &str = "CREATE TABLE events AS SELECT gen_random_uuid() AS id, now() - n * interval '1 s' AS at,
    jsonb_build_object('user', (random() * 1e6)::int, 'kind', (ARRAY['view', 'click', 'buy'])[1 + n % 3], 'session', md5((n / 20)::text)) AS body
    FROM generate_series(1, 5000000) n";
/// pgBackRest's. Each command takes those that it knows.
const SETTINGS: &str = "export PGBACKREST_STANZA=db PGBACKREST_REPO1_PATH=/pgbackrest PGBACKREST_PROCESS_MAX=2 \
    PGBACKREST_PG1_SOCKET_PATH=/holdfast-run PGBACKREST_PG1_USER=postgres PGBACKREST_LOG_LEVEL_FILE=off \
    PGBACKREST_COMPRESS_TYPE=zst PGBACKREST_COMPRESS_LEVEL=1 PGBACKREST_REPO1_BUNDLE=y PGBACKREST_REPO1_BLOCK=y \
    PGBACKREST_REPO1_CIPHER_TYPE=aes-256-cbc PGBACKREST_REPO1_CIPHER_PASS=lab PGBACKREST_REPO1_RETENTION_FULL=2 \
    PGBACKREST_EXPIRE_AUTO=n PGBACKREST_START_FAST=y PGBACKREST_ARCHIVE_CHECK=n \
    PGBACKREST_REPO1_TYPE=s3 PGBACKREST_REPO1_S3_URI_STYLE=path PGBACKREST_REPO1_S3_REGION=us-east-1 \
    PGBACKREST_REPO1_STORAGE_CA_FILE=/tmp/ca.crt";

pub struct Rig<'a> {
    pub db: Database<'a>,
    pub key: String,
    /// What each script starts with.
    environment: String,
}

pub fn image() -> String {
    format!("{}:{}", PEERS.0, PEERS.1)
}

/// The spec of the Repository `main`, which reaches the store by `port`.
pub fn repository(store: &SecureS3, port: u16) -> Value {
    let endpoint = format!("https://{}:{port}", store.host);
    let s3 = json!({"bucket": S3_BUCKET, "prefix": "holdfast", "endpoint": endpoint, "ca": {"secret": "key"}, "credentials": {"secret": "aws"}});
    json!({"s3": s3, "encryption": {"secret": "key"}})
}

/// The command that writes the newest backup and its log to `/data/out`.
pub fn extract() -> String {
    format!(
        "/holdfast-bin/holdfast repo extract s3://{S3_BUCKET}/holdfast /data/out --key /tmp/key --ca /tmp/ca.crt"
    )
}

impl<'a> Rig<'a> {
    pub async fn start(sandbox: &'a Sandbox, store: &SecureS3, port: u16, mut spec: Value) -> Self {
        let (SecureS3 { host, authority, .. }, key) = (store, new_key());
        sandbox.secret("key", json!({"identity": key, "ca.crt": authority})).await;
        sandbox.bucket_credentials().await;
        sandbox.apply(Sandbox::manifest("Repository", "main", repository(store, port))).await;
        let environment = format!(
            "{SETTINGS} PGBACKREST_REPO1_S3_BUCKET={S3_BUCKET} PGBACKREST_REPO1_S3_ENDPOINT={host}:{port} \
             PGBACKREST_REPO1_S3_KEY={S3_ACCESS_KEY} PGBACKREST_REPO1_S3_KEY_SECRET={S3_SECRET_KEY} \
             AWS_ENDPOINT_URL=https://{host}:{port} AWS_ACCESS_KEY_ID={S3_ACCESS_KEY} AWS_SECRET_ACCESS_KEY={S3_SECRET_KEY}"
        );
        (spec["instances"], spec["image"]) = (json!(1), json!(image()));
        spec["parameters"]["autovacuum"] = json!(false);
        let rig = Rig { db: sandbox.settled_database("db", spec).await, key, environment };
        rig.shell(&format!("echo '{}' >/tmp/key; echo '{authority}' >/tmp/ca.crt", rig.key)).await;
        rig.shell(&format!("pgbackrest stanza-create --pg1-path={DATA}")).await;
        rig
    }

    pub async fn shell(&self, script: &str) -> String {
        let script = format!("{}; {script}", self.environment);
        self.db.sandbox.kubectl(&["exec", "db-1", "--", "sh", "-ec", &script]).await.unwrap()
    }

    pub async fn sql(&self, statement: &str) -> String {
        self.db.sql_in("db-1", statement).await.unwrap()
    }

    pub async fn position(&self) -> u64 {
        self.sql("SELECT pg_current_wal_flush_lsn() - '0/0'").await.parse().unwrap()
    }

    pub async fn begin_archive(&self) {
        self.db.edit(json!({"backup": {"repository": "main", "verify": false}})).await;
        self.db.recoverable().await;
    }

    /// Starts with nothing left to write, and counts from the client's side.
    pub async fn timed<T>(&self, work: impl Future<Output = T>) -> (Duration, T) {
        self.shell("sync").await;
        let started = Instant::now();
        let result = work.await;
        (started.elapsed(), result)
    }

    /// The same by the pod's own clock, for a script that prints nothing.
    pub async fn time_of(&self, script: &str) -> Duration {
        let script =
            format!("sync; start=$(date +%s%N); {script}; echo $(($(date +%s%N) - start)); wait");
        Duration::from_nanos(self.shell(&script).await.trim().parse().unwrap())
    }

    pub async fn report_memory(&self) {
        let agent = self.db.agent("db-1").await;
        let [most, now] = ["VmHWM", "VmRSS"].map(|field| agent.status(field));
        println!("The agent's memory: at most {most}, and {now} now");
    }
}
