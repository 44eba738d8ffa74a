//! etcd-operator's EtcdCluster, EtcdBackup and EtcdRestore.

use std::path::Path;

use holdfast_api::database::Kind;
use holdfast_compat::OlderKind::{EtcdBackup, EtcdCluster, EtcdRestore};
use holdfast_net::{Authority, Identity};
use holdfast_repo::store::{Patience, Store};
use holdfast_tests::etcd::{Login, Outside, put};
use holdfast_tests::{Sandbox, bucket};
use serde_json::{Value, json};
use xtask::lab::images::{ETCD_BUILDS, etcd_program};
use xtask::lab::{S3_ACCESS_KEY, S3_BUCKET, S3_ENDPOINT, S3_SECRET_KEY};

use super::{Older, host, manifest, wait_for_pods};

pub fn client(sandbox: &Sandbox, service: &str, identity: Option<Identity>) -> Login {
    let scheme = if identity.is_some() { "https" } else { "http" };
    Login { endpoint: format!("{scheme}://{}:2379", host(sandbox, service)), identity }
}

pub async fn aws_secret(sandbox: &Sandbox) {
    let credentials = format!(
        "[default]\naws_access_key_id = {S3_ACCESS_KEY}\naws_secret_access_key = {S3_SECRET_KEY}\n"
    );
    sandbox
        .secret(
            "aws",
            json!({"credentials": credentials, "config": "[default]\nregion = us-east-1\n"}),
        )
        .await;
}

/// The three Secrets of a cluster's `TLS.static`. Returns a client's certificate.
pub async fn tls_secrets(sandbox: &Sandbox, cluster: &str) -> Identity {
    let authority = Authority::generate().unwrap();
    let server = authority.issue(&[host(sandbox, &format!("{cluster}-client"))]).unwrap();
    let client = authority.issue_to("operator").unwrap();
    for (name, stem, identity) in [
        ("peer", "peer", &server),
        ("server", "server", &server),
        ("client", "etcd-client", &client),
    ] {
        sandbox.secret(&format!("etcd-{name}-tls"), older_keys(stem, identity)).await;
    }
    client
}

fn older_keys(stem: &str, Identity { authority, certificate, key }: &Identity) -> Value {
    json!({format!("{stem}.crt"): certificate, format!("{stem}.key"): key, format!("{stem}-ca.crt"): authority})
}

fn s3(sandbox: &Sandbox, key: &str) -> Value {
    json!({"path": format!("{S3_BUCKET}/{}/{key}", sandbox.namespace), "awsSecret": "aws", "endpoint": S3_ENDPOINT, "forcePathStyle": true})
}

/// The sandbox's folder in the lab's bucket.
fn folder(sandbox: &Sandbox) -> std::sync::Arc<dyn Store> {
    let spec = json!({"s3": {"bucket": S3_BUCKET, "prefix": sandbox.namespace, "endpoint": S3_ENDPOINT, "credentials": {"secret": "aws"}}});
    bucket::open(&spec, &bucket::credentials(), None, Patience::Long).unwrap()
}

async fn restore<'a>(sandbox: &'a Sandbox, name: &str, key: &str) -> Older<'a> {
    let spec =
        json!({"etcdCluster": {"name": "kv"}, "backupStorageType": "S3", "s3": s3(sandbox, key)});
    Older::create(sandbox, EtcdRestore, name, spec).await
}

async fn running(sandbox: &Sandbox, spec: Value) -> Older<'_> {
    let cluster = Older::create(sandbox, EtcdCluster, "kv", spec).await;
    cluster.reaches("phase", json!("Running")).await;
    cluster
}

mod long_tail {
    use holdfast_tests::clouds::{Clouds, GOOGLE_TOKEN};

    use super::*;

    async fn names(store: &dyn Store) -> Vec<String> {
        let mut names = Vec::new();
        store.list("", &mut |name, _| names.push(name.to_owned())).await.unwrap();
        names
    }

    #[tokio::test]
    async fn a_cluster_with_the_older_certificates_grows_upgrades_and_keeps_its_latest_snapshots() {
        let sandbox = Sandbox::shared().await.of(Kind::Etcd);
        aws_secret(&sandbox).await;
        let kv = client(&sandbox, "kv-client", Some(tls_secrets(&sandbox, "kv").await));
        let member = json!({"peerSecret": "etcd-peer-tls", "serverSecret": "etcd-server-tls"});
        let cluster = running(&sandbox, json!({"size": 1, "TLS": {"static": {"member": member, "operatorSecret": "etcd-client-tls"}}})).await;
        kv.put("a", "1").await;
        cluster.patch(json!({"spec": {"size": 3, "version": ETCD_BUILDS[1]}})).await;
        cluster.reaches("targetVersion", json!(ETCD_BUILDS[1])).await;
        assert_eq!(cluster.reaches("currentVersion", json!(ETCD_BUILDS[1])).await["size"], 3);

        let (store, others) = (folder(&sandbox), ["kv-other_v1_2020-01-01-00:00:00", "kv_notes"]);
        for name in others.iter().chain(&["kv_v900_2020-01-01-00:00:00"]) {
            store.put(name, "x".into()).await.unwrap();
        }
        let spec = json!({
            "etcdEndpoints": [kv.endpoint], "clientTLSSecret": "etcd-client-tls", "storageType": "S3", "s3": s3(&sandbox, "kv"),
            "backupPolicy": {"backupIntervalInSecond": 5, "maxBackups": 2},
        });
        let (backup, mut last) =
            (Older::create(&sandbox, EtcdBackup, "periodic", spec).await, Value::Null);
        for _ in 0..3 {
            last = backup
                .until("another success", |status| status["lastSuccessDate"] != last)
                .await["lastSuccessDate"]
                .take();
        }
        cluster.until("backups", |status| !status.to_string().contains("NoBackups")).await;
        backup.patch(json!({"spec": {"etcdEndpoints": ["https://kv-client:1"]}})).await;
        let status = backup.reaches("succeeded", json!(false)).await;
        assert!(
            status["Reason"].as_str().unwrap().contains("no member gave a snapshot"),
            "{status}"
        );
        let (own, rest): (Vec<_>, Vec<_>) =
            names(&*store).await.into_iter().partition(|name| name.starts_with("kv_v"));
        assert_eq!(rest, others);
        assert!(
            (2..=3).contains(&own.len()) && own.iter().all(|name| name.starts_with("kv_v2_20")),
            "{own:?}"
        );
    }

    /// The older operator stores what `etcdctl snapshot save` does. This one is too large for one request.
    #[tokio::test]
    async fn a_snapshot_of_an_older_etcd_is_exported_in_parts_and_restored() {
        let sandbox = Sandbox::shared().await.of(Kind::Etcd);
        aws_secret(&sandbox).await;
        let (outside, file) = (
            Outside::start(Path::new("etcd"), 1, None).await,
            tempfile::NamedTempFile::new().unwrap(),
        );
        let source = &outside.logins[0];
        source.put("a", "1").await;
        for number in 0..40 {
            put(&source.client().unwrap(), [(format!("k{number}"), vec![b'x'; 500_000].into())])
                .await
                .unwrap();
        }
        source.etcdctl(&["snapshot", "save", file.path().to_str().unwrap()]).await.unwrap();
        let (store, saved) = (folder(&sandbox), std::fs::read(&file).unwrap());
        store.put("theirs", saved.clone().into()).await.unwrap();
        sandbox
            .secret("client", older_keys("etcd-client", source.identity.as_ref().unwrap()))
            .await;
        let spec = json!({"etcdEndpoints": [source.endpoint], "clientTLSSecret": "client", "storageType": "S3", "s3": s3(&sandbox, "ours")});
        Older::create(&sandbox, EtcdBackup, "once", spec)
            .await
            .reaches("succeeded", json!(true))
            .await;
        assert!(store.get("ours", 1 << 30).await.unwrap().unwrap() == saved);

        running(&sandbox, json!({"size": 3})).await;
        let missing = restore(&sandbox, "missing", "nothing").await;
        missing
            .until("a reason", |status| {
                status["reason"].as_str().is_some_and(|why| why.contains("has no file"))
            })
            .await;
        restore(&sandbox, "kv", "theirs").await.reaches("succeeded", json!(true)).await;
        assert_eq!(client(&sandbox, "kv-client", None).show("a").await, "a=1");
    }

    #[tokio::test]
    async fn a_backup_that_failed_under_the_older_operator_is_tried_again_once_it_is_edited() {
        let (sandbox, outside) =
            (Sandbox::shared().await, Outside::start(Path::new("etcd"), 1, None).await);
        aws_secret(&sandbox).await;
        let source = &outside.logins[0];
        sandbox
            .secret("client", older_keys("etcd-client", source.identity.as_ref().unwrap()))
            .await;
        let spec = json!({"etcdEndpoints": [source.endpoint], "clientTLSSecret": "client", "storageType": "S3", "s3": s3(&sandbox, "first")});
        let mut manifest = super::super::manifest(EtcdBackup, "once", spec);
        manifest["metadata"]["labels"] = json!({"holdfast.dev/serve": "false"});
        let backup = Older::apply(&sandbox, manifest).await;
        let status = json!({"status": {"succeeded": false, "Reason": "its own words"}}).to_string();
        sandbox
            .kubectl(&[
                "patch",
                "etcdbackup/once",
                "--subresource=status",
                "--type=merge",
                "-p",
                &status,
            ])
            .await
            .unwrap();
        backup.patch(json!({"metadata": {"labels": null}})).await;
        assert_eq!(backup.wait_for("Served", "Served", "").await["Reason"], "its own words");

        backup.patch(json!({"spec": {"s3": s3(&sandbox, "second")}})).await;
        backup.reaches("succeeded", json!(true)).await;
        assert_eq!(names(&*folder(&sandbox)).await, ["second"]);
    }

    #[tokio::test]
    async fn every_store_takes_snapshots_with_the_older_keys() {
        let (sandbox, clouds) = (Sandbox::shared().await.of(Kind::Etcd), Clouds::start().await);
        running(&sandbox, json!({"size": 1})).await;
        sandbox.secret("ca", json!({"ca.crt": clouds.identity.authority})).await;
        let cases = clouds.cases(&sandbox.namespace);
        let (gcs, azure, oss) = (&cases[1], &cases[2], &cases[3]);
        for (name, kind, case, field, secret) in [
            ("gcs", "GCS", gcs, "gcpSecret", gcs.secret.clone()),
            ("token", "GCS", gcs, "gcpSecret", json!({"access-token": GOOGLE_TOKEN})),
            (
                "abs",
                "ABS",
                azure,
                "absSecret",
                json!({"storage-account": azure.store["account"], "storage-key": azure.secret["AZURE_STORAGE_KEY"], "cloud": "AzurePublicCloud"}),
            ),
            (
                "oss",
                "OSS",
                oss,
                "ossSecret",
                json!({"accessKeyID": S3_ACCESS_KEY, "accessKeySecret": S3_SECRET_KEY}),
            ),
        ] {
            sandbox.secret(name, secret).await;
            let (prefix, block) = (case.store["prefix"].as_str().unwrap(), kind.to_lowercase());
            let store = bucket::open(
                &case.spec(),
                &case.secret,
                Some(&clouds.identity.authority),
                Patience::Long,
            )
            .unwrap();
            let expired = format!("{name}_v1_2020-01-01-00:00:00");
            store.put(&expired, "x".into()).await.unwrap();
            let spec = json!({
                "etcdEndpoints": ["kv-client"], "storageType": kind, block: {"path": format!("{S3_BUCKET}/{prefix}/{name}"), field: name},
                "backupPolicy": {"backupIntervalInSecond": 3600, "maxBackups": 1},
            });
            // The emulators are not where the clouds are.
            let mut backup = manifest(EtcdBackup, name, spec);
            let emulator =
                json!({case.kind: {"endpoint": case.store["endpoint"], "ca": {"secret": "ca"}}});
            backup["metadata"]["annotations"] = json!({"holdfast.dev/spec": emulator.to_string()});
            let status = Older::apply(&sandbox, backup)
                .await
                .until("ended", |status| status["succeeded"].is_boolean())
                .await;
            assert_eq!(status["succeeded"], true, "{status}");
            let own = Vec::from_iter(
                names(&*store).await.into_iter().filter(|one| one.starts_with(name)),
            );
            assert!(own.len() == 1 && own[0] != expired, "{own:?}");
            let folder = tempfile::tempdir().unwrap();
            holdfast_engine::etcd::file::fetch(&*store, &own[0], folder.path())
                .await
                .unwrap()
                .unwrap();
        }
    }

    #[tokio::test]
    async fn a_converted_backup_goes_to_the_same_bucket_with_the_same_secret() {
        let sandbox = Sandbox::shared().await.of(Kind::Etcd);
        aws_secret(&sandbox).await;
        let once = json!({"etcdEndpoints": ["http://kv-client:2379"], "storageType": "S3", "s3": s3(&sandbox, "etcd")});
        let mut periodic = once.clone();
        periodic["backupPolicy"] = json!({"backupIntervalInSecond": 3725, "maxBackups": 4});
        crate::older::convert_and_apply(
            &sandbox,
            &[manifest(EtcdCluster, "kv", json!({"size": 1}))],
            &[],
        )
        .await;
        client(&sandbox, "kv", None).put("a", "1").await;
        let backups =
            [manifest(EtcdBackup, "once", once), manifest(EtcdBackup, "periodic", periodic)];
        crate::older::convert_and_apply(&sandbox, &backups, &[]).await;
        sandbox.wait_for("Backup", "once", "Completed", "Stored", "").await;
        sandbox.wait_for("BackupSchedule", "periodic", "Ready", "Scheduled", "").await;
        assert!(
            names(&*folder(&sandbox)).await.iter().any(|name| name.starts_with("etcd.holdfast/"))
        );
    }

    #[tokio::test]
    async fn a_cluster_is_backed_up_as_a_plain_snapshot_and_restored_only_from_a_whole_one() {
        let sandbox = Sandbox::shared().await.of(Kind::Etcd);
        aws_secret(&sandbox).await;
        let cluster = running(&sandbox, json!({"size": 1, "version": ETCD_BUILDS[0]})).await;
        let status = cluster.wait_for("Available", "Serving", "").await;
        let shown = ["serviceName", "clientPort", "members", "currentVersion"]
            .map(|field| status[field].clone());
        assert_eq!(
            json!(shown),
            json!(["kv-client", 2379, {"ready": ["kv-1"], "unready": []}, ETCD_BUILDS[0]])
        );
        wait_for_pods(&sandbox, "app=etcd,etcd_cluster=kv", &["kv-1"]).await;
        let kv = client(&sandbox, "kv-client", None);
        let revision = client(&sandbox, "kv", None).put("a", "1").await;

        let spec = json!({"etcdEndpoints": ["http://kv-client:2379"], "storageType": "S3", "s3": s3(&sandbox, "etcd.backup")});
        let status = Older::create(&sandbox, EtcdBackup, "once", spec)
            .await
            .reaches("succeeded", json!(true))
            .await;
        assert_eq!(
            (&status["etcdRevision"], &status["etcdVersion"]),
            (&json!(revision), &json!(ETCD_BUILDS[0]))
        );
        let (store, file) = (folder(&sandbox), tempfile::NamedTempFile::new().unwrap());
        let snapshot = store.get("etcd.backup", 1 << 30).await.unwrap().unwrap();
        std::fs::write(&file, &snapshot).unwrap();
        assert_eq!(
            Outside::start(&etcd_program("etcd"), 1, Some(file.path())).await.logins[0]
                .show("a")
                .await,
            "a=1"
        );

        kv.put("a", "2").await;
        store.put("torn", snapshot.slice(..snapshot.len() - 4096)).await.unwrap();
        let torn = restore(&sandbox, "torn", "torn").await;
        torn.until("a reason", |status| {
            status["reason"].as_str().is_some_and(|why| why.contains("its own hash"))
        })
        .await;
        assert_eq!(kv.show("a").await, "a=2");
        let whole = restore(&sandbox, "kv", "etcd.backup").await;
        whole.reaches("succeeded", json!(true)).await;
        assert_eq!(kv.show("a").await, "a=1");
        sandbox.delete("restore", "kv").await;
        assert_eq!(whole.wait_for("Served", "Served", "Repository").await["succeeded"], true);
        whole.until("no Restore", |status| !status.to_string().contains("the Restore")).await;
        assert_eq!(sandbox.find("Restore", "kv").await.unwrap(), None);
    }
}
