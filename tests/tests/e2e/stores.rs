//! One suite for every kind of store, with each way to sign in.

use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt};
use holdfast_repo::store::{Patience, Store};
use holdfast_repo::{Description, Meter, Repository};
use holdfast_tests::clouds::{AUDIENCE, Case, Clouds, Tokens, azure_signature, inject_identity};
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Database, Sandbox, blocking, bucket, eventually};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::network::HUB;
use xtask::shell::Run;

async fn names(store: &dyn Store, folder: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    store.list(folder, &mut |name, _| names.push(name.to_owned())).await?;
    names.sort();
    Ok(names)
}

/// All that the repository asks of a store.
async fn suite(store: Arc<dyn Store>, objects: usize) -> Result<()> {
    let repository = Repository::new(store.clone(), None);
    repository.check_writing("me").await?;
    ensure!(store.get("absent", 1).await?.is_none() && names(&*store, "absent").await?.is_empty());
    store.delete("absent").await?;

    let many: Vec<_> = (0..objects).map(|number| format!("a/{number:05}")).collect();
    let paths: Vec<_> =
        many.iter().map(|name| format!("many/{name}")).chain(["many-more/x".into()]).collect();
    let puts = paths.iter().map(|path| store.put(path, "x".into()));
    futures::stream::iter(puts).buffered(4).try_collect::<()>().await?;
    ensure!(names(&*store, "many").await? == many && store.folders("many").await? == ["a"]);
    store.put("many-more/x", "longer".into()).await?;
    ensure!(
        store.get("many-more/x", 6).await? == Some("longer".into())
            && store.get("many-more/x", 5).await.is_err()
    );

    let mut content: Vec<u8> = std::iter::repeat_with(rand::random).take(100_000).collect();
    for (path, parents) in [("backups/1", 0), ("backups/2", 1)] {
        content[50_000] ^= 1;
        let mut writer = repository.begin_backup(path, 1).await?;
        writer.add_bytes("file", content.clone()).await?;
        let (manifest, folder) =
            (writer.finish(Description::default()).await?, tempfile::TempDir::new()?);
        repository.restore(path, &manifest, folder.path(), &Meter::default()).await?;
        ensure!(
            manifest.parents.len() == parents
                && std::fs::read(folder.path().join("file"))? == content
        );
    }
    repository.begin_backup("backups/3", 1).await?.discard().await?;
    ensure!(store.folders("backups").await? == ["1", "2"]);
    Ok(())
}

#[tokio::test]
async fn every_store_passes_the_suite_and_names_what_is_wrong() {
    let (sandbox, clouds) = (Sandbox::shared().await, Clouds::start().await);
    let authority = Some(&*clouds.identity.authority);
    for mut case in clouds.cases(&sandbox.namespace) {
        let open = |case: &Case, secret: &Value, authority| {
            bucket::open(&case.spec(), secret, authority, Patience::Long)
        };
        let objects = if case.name == "s3" { 1100 } else { 10 };
        suite(open(&case, &case.secret, authority).unwrap(), objects).await.expect(case.name);

        let failure = async |store: Result<Arc<dyn Store>>| {
            format!("{:#}", async { store?.get("x", 1).await }.await.unwrap_err())
        };
        let error = failure(bucket::open(&case.spec(), &case.secret, None, Patience::Brief)).await;
        assert!(error.contains("certificate"), "{}: {error}", case.name);
        let error = failure(open(&case, &json!({}), authority)).await;
        assert!(error.contains("to sign in"), "{}: {error}", case.name);
        let wrong = case
            .secret
            .to_string()
            .replace("-secret", "")
            .replace("@lab", "@other")
            .replace("dGhl", "AAAA");
        let error = failure(open(&case, &wrong.parse().unwrap(), authority)).await;
        assert!(error.contains("the store answered"), "{}: {error}", case.name);
        case.store[if case.kind == "azure" { "container" } else { "bucket" }] = json!("missing");
        let error = failure(open(&case, &case.secret, authority)).await;
        assert!(
            error.contains("NoSuchBucket") || error.contains("ContainerNotFound"),
            "{}: {error}",
            case.name
        );
    }
}

#[tokio::test]
async fn azure_takes_a_shared_access_signature_and_no_error_shows_it() {
    let (sandbox, clouds) = (Sandbox::shared().await, Clouds::start().await);
    let (mut case, token) = (clouds.cases(&sandbox.namespace).remove(2), azure_signature());
    let open = |case: &Case| {
        let secret = json!({"AZURE_STORAGE_SAS_TOKEN": format!("{token}\n")});
        bucket::open(&case.spec(), &secret, Some(&clouds.identity.authority), Patience::Brief)
    };
    suite(open(&case).unwrap(), 2).await.unwrap();
    case.store["endpoint"] = json!(format!("https://{HUB}:9/lab"));
    let store = open(&case).unwrap();
    let errors = [store.get("x", 1).await.err(), store.folders("").await.err()];
    let signature =
        token.rsplit_once("sig=").unwrap().1.split(['%', '/']).max_by_key(|run| run.len());
    assert!(
        errors.iter().all(Option::is_some) && !format!("{errors:?}").contains(signature.unwrap())
    );
}

#[tokio::test]
async fn s3_gets_the_headers_that_its_bucket_demands_by_way_of_a_proxy() {
    let (sandbox, proxy) = (Sandbox::shared().await, Gateway::start().await);
    let (sent, seen) = std::sync::mpsc::channel();
    proxy.treat(move |request| {
        sent.send(request.headers.clone()).unwrap();
        // The lab's server has no keys to encrypt with.
        match request.headers.contains_key("x-amz-server-side-encryption") {
            true => Treatment::Refuse(StatusCode::FORBIDDEN),
            false => Treatment::Pass,
        }
    });
    let mut secret = bucket::credentials();
    (secret["PROXY_USERNAME"], secret["PROXY_PASSWORD"]) = (json!("me"), json!("p@ss/%41\n"));
    let mut spec =
        bucket::manifest(json!({"s3": {"proxy": proxy.endpoint, "checksums": true}}))["spec"]
            .take();
    spec["s3"]["prefix"] = json!(sandbox.namespace);
    let open = |spec: &Value| bucket::open(spec, &secret, None, Patience::Brief).unwrap();
    suite(open(&spec), 2).await.unwrap();
    let first = seen.try_iter().collect::<Vec<_>>().remove(0);
    assert!(first.contains_key("x-amz-checksum-sha256"));
    assert_eq!(first["proxy-authorization"], "Basic bWU6cEBzcy8lNDE=");

    spec["s3"]["serverSideEncryption"] =
        json!({"algorithm": "aws:kms", "kmsKeyID": "alias/backups"});
    sandbox
        .try_apply(Sandbox::manifest("Repository", "main", spec.clone()), &["--dry-run=server"])
        .await
        .unwrap();
    open(&spec).put("x", "x".into()).await.unwrap_err();
    let headers = seen.try_recv().unwrap();
    assert_eq!(headers["x-amz-server-side-encryption"], "aws:kms");
    assert_eq!(headers["x-amz-server-side-encryption-aws-kms-key-id"], "alias/backups");
}

#[tokio::test]
async fn every_store_passes_it_with_workload_identity_and_renews_its_token() {
    let (sandbox, clouds) = (Sandbox::shared().await, Clouds::start().await);
    let tokens = Tokens::start(&clouds.identity, &sandbox.namespace, "db", 2).await;
    let folder = tempfile::TempDir::new().unwrap();
    for account in ["db", "other"] {
        sandbox.kubectl(&["create", "serviceaccount", account]).await.unwrap();
        let token =
            sandbox.kubectl(&["create", "token", account, "--audience", AUDIENCE]).await.unwrap();
        std::fs::write(folder.path().join(account), token.trim()).unwrap();
    }
    let cases = clouds.cases(&sandbox.namespace).into_iter().map(Case::with_workload_identity);
    for (case, cloud) in cases.zip(["s3", "gcs", "azure", "oss", "s3-pod-identity"]) {
        let open = |account: &str| {
            let variables = tokens.variables(cloud, &folder.path().join(account).to_string_lossy());
            bucket::open(&case.spec(), &variables, Some(&clouds.identity.authority), Patience::Long)
                .unwrap()
        };
        let store = open("db");
        suite(store.clone(), 2).await.expect(cloud);
        let before = tokens.issued();
        eventually("a new token", async || {
            store.get("absent", 1).await.unwrap();
            ensure!(tokens.issued() > before);
            Ok(())
        })
        .await;
        // Google's server knows the caller by its address, and is shown no token.
        if cloud != "gcs" {
            let error = open("other").get("absent", 1).await.unwrap_err().to_string();
            assert!(error.contains("may not sign in"), "{cloud}: {error}");
        }
    }
}

/// Backs up, drills and deletes, each of which another pod does.
async fn use_in_full(db: &Database<'_>, case: &Case) {
    db.back_up(case.name, &["--repository", case.name, "--verify"]).await.unwrap();
    db.sandbox.patch("backup", case.name, json!({"spec": {"deletionPolicy": "Delete"}})).await;
    db.sandbox.wait_for("Backup", case.name, "Verified", "DrillPassed", "").await;
    db.sandbox.kubectl(&["delete", "backup", case.name, "--wait=false"]).await.unwrap();
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_database_and_the_command_line_reach_every_store_with_its_secret() {
        let (sandbox, clouds) = (Sandbox::shared().await, Clouds::start().await);
        let (db, folder) = (
            sandbox.settled_database("db", json!({"instances": 1})).await,
            tempfile::TempDir::new().unwrap(),
        );
        let [authority, account] =
            ["ca.crt", "credentials.json"].map(|name| folder.path().join(name));
        std::fs::write(&authority, &clouds.identity.authority).unwrap();
        let cases = clouds.cases(&sandbox.namespace);
        for (case, top) in cases.iter().zip([
            "s3://backups",
            "gs://backups",
            "azure://lab/backups",
            "oss://backups",
        ]) {
            clouds.apply(&sandbox, case).await;
            db.back_up(&format!("kept-{}", case.name), &["--repository", case.name]).await.unwrap();
            use_in_full(&db, case).await;
            sandbox.gone("Backup", case.name).await;

            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            std::fs::write(&account, text(&case.secret["credentials.json"])).unwrap();
            let url = format!("{top}/{}", text(&case.store["prefix"]));
            let mut command = cmd!(
                "holdfast",
                "repo",
                "verify",
                url,
                "--ca",
                authority,
                "--endpoint",
                text(&case.store["endpoint"])
            );
            command.args(case.store["region"].as_str().map(|region| format!("--region={region}")));
            command.envs(
                case.secret.as_object().unwrap().iter().map(|(name, value)| (name, text(value))),
            );
            command.env("GOOGLE_APPLICATION_CREDENTIALS", &account);
            let report = blocking(move || command.read()).await.unwrap();
            assert!(report.contains("Backups: 1."), "{report}");
        }
    }

    #[tokio::test]
    async fn a_database_reaches_every_store_as_its_own_account() {
        let (sandbox, clouds) = (Sandbox::shared().await, Clouds::start().await);
        let tokens =
            Arc::new(Tokens::start(&clouds.identity, &sandbox.namespace, "db", 3600).await);
        let _webhook = inject_identity(&sandbox, tokens, "db").await;
        let cases: Vec<_> = clouds
            .cases(&sandbox.namespace)
            .into_iter()
            .take(4)
            .map(Case::with_workload_identity)
            .collect();
        for case in &cases {
            clouds.apply(&sandbox, case).await;
        }
        let metadata = json!({"name": "db", "labels": {"holdfast.dev/kind": "Postgres", "holdfast.dev/database": "db"}});
        sandbox
            .apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))
            .await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let error = db.back_up("early", &["--repository=azure"]).await.unwrap_err().to_string();
        assert!(error.contains("set the database's ServiceAccount up"), "{error}");

        let annotations = json!({"azure.workload.identity/client-id": "client", "pod-identity.alibabacloud.com/role-name": "role"});
        sandbox
            .patch("serviceaccount", "db", json!({"metadata": {"annotations": annotations}}))
            .await;
        eventually("the pod to be made anew", async || {
            let pod = sandbox.get("Pod", "db-1").await?;
            ensure!(
                pod["spec"].to_string().contains("AZURE_CLIENT_ID")
                    && pod["status"]["containerStatuses"][0]["ready"] == true
            );
            Ok(())
        })
        .await;
        db.settled().await;
        for case in &cases {
            use_in_full(&db, case).await;
        }
        for case in &cases {
            sandbox.gone("Backup", case.name).await;
        }
    }
}
