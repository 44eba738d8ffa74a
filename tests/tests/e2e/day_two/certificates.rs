//! Renewing certificates, replacing the authority, and a user's own certificate.

use anyhow::{Result, ensure};
use holdfast_api::database::Kind;
use holdfast_net::{Authority, certificate};
use holdfast_tests::{Database, Login, Sandbox, Subject, etcd, eventually};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use xtask::cmd;
use xtask::shell::Run;

use super::{Writer, uids};

async fn entry(sandbox: &Sandbox, secret: &str, key: &str) -> String {
    let secret: Secret =
        serde_json::from_value(sandbox.get("Secret", secret).await.unwrap()).unwrap();
    String::from_utf8(secret.data.unwrap()[key].0.clone()).unwrap()
}

/// As an application would that read `NAME-app` when it was `secret`.
async fn connect(db: &Database<'_>, secret: &Value) -> Result<()> {
    match db.kind {
        Kind::Etcd => etcd::Login::from_secret(secret.clone())?.open().await.map(drop),
        _ => Login::from_secret(secret.clone())?.open().await.map(drop),
    }
}

async fn app_secret(db: &Database<'_>) -> Value {
    db.sandbox.get("Secret", "db-app").await.unwrap()
}

async fn skip_overlap(sandbox: &Sandbox) {
    let long_ago = json!({"holdfast.dev/changed-at": Timestamp::UNIX_EPOCH});
    sandbox.patch("secret", "db-tls", json!({"metadata": {"annotations": long_ago}})).await;
}

async fn wait_for_news(sandbox: &Sandbox, words: &str) {
    eventually(words, async || {
        ensure!(sandbox.events("Certificates").await.contains(words));
        Ok(())
    })
    .await;
}

/// Each instance has to connect to another afresh.
async fn replicas_reconnect(db: &Database<'_>, writer: &Writer) {
    db.sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    db.settled().await;
    writer.assert_nothing_lost().await;
}

/// Panics if a certificate ever keeps out a client that has just read its Secret.
async fn keep_connecting(db: &Database<'_>) {
    loop {
        let error = connect(db, &app_secret(db).await).await.err();
        let error = error.map(|error| format!("{error:#}")).unwrap_or_default().to_lowercase();
        assert!(!error.contains("certificate") && !error.contains("alert"), "{error}");
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
}

async fn the_authority_is_replaced_under_load(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    tokio::select! { () = replace_the_authority(&db) => {}, () = keep_connecting(&db) => {} }
}

async fn replace_the_authority(db: &Database<'_>) {
    let (sandbox, kind) = (db.sandbox, db.kind);
    let (original, pods, epoch) =
        (app_secret(db).await, uids(sandbox, "pods").await, db.epoch().await);
    let first = Writer::start(db).await;

    sandbox.delete("secret", "db-ca").await;
    db.wait_for("Progressing", "WaitingForClients", "spec.tls.overlap").await;
    let with_both = app_secret(db).await;
    eventually("a client that has not read it again", async || connect(db, &original).await).await;
    first.assert_nothing_lost().await;
    let second = Writer::start(db).await;

    skip_overlap(sandbox).await;
    wait_for_news(sandbox, "a new certificate").await;
    eventually("the instances to have it", async || {
        ensure!(connect(db, &original).await.is_err());
        Ok(())
    })
    .await;
    db.wait_for("Progressing", "WaitingForClients", "").await;
    eventually("a client that has both", async || connect(db, &with_both).await).await;
    second.assert_nothing_lost().await;
    let last = Writer::start(db).await;

    db.edit(json!({"tls": {"overlap": "1s"}})).await;
    wait_for_news(sandbox, "no longer trusted").await;
    db.settled().await;
    assert_eq!(entry(sandbox, "db-app", "ca.crt").await, entry(sandbox, "db-ca", "ca.crt").await);
    if kind != Kind::Etcd {
        assert_eq!((uids(sandbox, "pods").await, db.epoch().await), (pods, epoch));
    }
    replicas_reconnect(db, &last).await;
}

async fn a_certificate_near_its_end_is_renewed_without_a_restart(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;
    let (writer, pods) = (Writer::start(&db).await, uids(&sandbox, "pods").await);
    let authority = Authority {
        certificate: entry(&sandbox, "db-ca", "ca.crt").await,
        key: entry(&sandbox, "db-ca", "ca.key").await,
        lifetime: SignedDuration::from_hours(24 * 100),
    };
    let ageing = authority.issue(&[]).unwrap();
    sandbox.patch("secret", "db-tls", json!({"stringData": ageing.entries()})).await;
    wait_for_news(&sandbox, "a new certificate").await;
    let end = certificate::expiry(&entry(&sandbox, "db-tls", "tls.crt").await).unwrap();
    assert!(end.duration_since(Timestamp::now()).as_hours() > 24 * 360);
    wait_until_used(&sandbox, "db-1", end).await;
    db.settled().await;
    connect(&db, &app_secret(&db).await).await.unwrap();
    writer.assert_nothing_lost().await;
    assert_eq!(uids(&sandbox, "pods").await, pods);

    // An authority that cannot sign holds up no repair.
    let foreign = Authority::generate().unwrap().key;
    sandbox.patch("secret", "db-ca", json!({"stringData": {"ca.key": foreign}})).await;
    db.wait_for("Progressing", "CertificateRefused", "mend or delete the Secret db-ca").await;
    sandbox.delete("pod", "db-1").await;
    writer.assert_nothing_lost().await;
    assert_ne!(uids(&sandbox, "pods").await, pods);
}

/// A root, and an intermediate that signs RSA keys in PKCS #1, as cert-manager's CA issuer has them.
struct Issuer(tempfile::TempDir);

impl Issuer {
    fn new() -> Self {
        let issuer = Issuer(tempfile::tempdir().unwrap());
        issuer.make("root", "-days 900");
        issuer.make("middle", "-days 800 -CA root.crt -CAkey root.key");
        issuer
    }

    fn make(&self, name: &str, options: &str) {
        let unique = rand::random::<u32>();
        for line in [
            format!("genrsa -traditional -out {name}.key 2048"),
            format!("req -x509 -key {name}.key -out {name}.crt -subj /CN={name}{unique} {options}"),
        ] {
            cmd!("openssl").args(line.split(' ')).current_dir(&self.0).run().unwrap();
        }
    }

    /// Writes the Secret `mine`, and returns its certificate's end.
    async fn issue(&self, sandbox: &Sandbox, service: &str, days: u32) -> Timestamp {
        let name = format!("subjectAltName=DNS:{service}.{}.svc", sandbox.namespace);
        let signed = "-CA middle.crt -CAkey middle.key -addext basicConstraints=CA:FALSE";
        self.make("leaf", &format!("-days {days} {signed} -addext {name}"));
        let read = |file: &str| std::fs::read_to_string(self.0.path().join(file)).unwrap();
        let entries = json!({"ca.crt": read("root.crt"), "tls.crt": read("leaf.crt") + &read("middle.crt"), "tls.key": read("leaf.key")});
        sandbox.apply(json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"name": "mine"}, "stringData": entries})).await;
        certificate::expiry(&read("leaf.crt")).unwrap()
    }
}

async fn wait_until_used(sandbox: &Sandbox, pod: &str, end: Timestamp) {
    eventually("the agent to use it", async || {
        let metrics = sandbox.page(&sandbox.namespace, pod, "metrics").await?;
        ensure!(metrics.contains(&format!(" {}", end.as_second())), metrics);
        Ok(())
    })
    .await;
}

async fn a_users_certificate_is_served_and_reloaded(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({"instances": 2})).await;
    let (pods, generated) = (uids(&sandbox, "pods").await, app_secret(&db).await);
    db.edit(json!({"tls": {"serverSecret": "mine"}})).await;
    db.wait_for("Progressing", "CertificateRefused", "the Secret mine does not exist").await;
    Issuer::new().issue(&sandbox, "other", 90).await;
    db.wait_for("Progressing", "CertificateRefused", "for db-rw.").await;
    connect(&db, &generated).await.unwrap();

    for issuer in [Issuer::new(), Issuer::new()] {
        issuer.issue(&sandbox, "db-rw", 80).await;
        let mut only_theirs = generated.clone();
        only_theirs["data"]["ca.crt"] =
            sandbox.get("Secret", "mine").await.unwrap()["data"]["ca.crt"].take();
        eventually("their certificate", async || connect(&db, &only_theirs).await).await;
        let renewed = issuer.issue(&sandbox, "db-rw", 90).await;
        wait_until_used(&sandbox, &db.primary().await, renewed).await;
        db.settled().await;
        replicas_reconnect(&db, &Writer::start(&db).await).await;
    }
    db.edit(json!({"tls": null})).await;
    eventually("Holdfast's certificate", async || connect(&db, &generated).await).await;
    db.settled().await;
    assert_eq!(uids(&sandbox, "pods").await, pods);
}

on_each_engine!(core: [], core_for_postgres: [a_users_certificate_is_served_and_reloaded]);

mod long_tail {
    on_all_engines!(
        the_authority_is_replaced_under_load,
        a_certificate_near_its_end_is_renewed_without_a_restart
    );
}
