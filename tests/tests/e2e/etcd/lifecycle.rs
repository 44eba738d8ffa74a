//! Creating, scaling and changing a cluster.

use anyhow::ensure;
use holdfast_net::Authority;
use holdfast_tests::etcd::Login;
use holdfast_tests::{Sandbox, eventually};
use serde_json::json;
use xtask::lab::images::ETCD_BUILDS;

use super::pods;
use crate::admission::assert_refused;

#[tokio::test]
async fn a_wrong_spec_is_refused_with_the_field_and_the_mend() {
    let sandbox = Sandbox::shared().await;
    for (fields, expected) in [
        (json!({"instances": 2}), ["spec.instances", "1, 3, 5 or 7"]),
        (json!({"version": "3.7.0"}), ["spec.version", "skips no minor version"]),
        (json!({"version": "3.5.9"}), ["spec.version", "from 3.5.16 on"]),
        (json!({"version": "3.5"}), ["spec.version", "such as \"3.5.16\""]),
        (json!({"storage": {"size": "512Mi"}}), ["spec.storage.size", "at least 1G"]),
        (json!({"tls": {"mode": "Provided"}}), ["spec.tls", "serverSecret"]),
        (json!({"keepHistory": "1"}), ["spec.keepHistory", "unit"]),
        (json!({"parameters": {"force-new-cluster": true}}), ["force-new-cluster", "remove it"]),
        (json!({"parameters": {"a=b": 1}}), ["spec.parameters.a=b", "correct or remove"]),
    ] {
        assert_refused(&sandbox, Sandbox::etcd_manifest("kv", fields), &expected).await;
    }
    let target =
        |kind, endpoint| json!({"kind": kind, "name": "x", "external": {"endpoints": [endpoint]}});
    for (kind, spec, expected) in [
        ("Backup", json!({"target": target("Etcd", "http://a:1")}), "set repository"),
        ("Backup", json!({"target": target("Etcd", "a:1"), "repository": "r"}), "with its scheme"),
        (
            "Backup",
            json!({"target": target("Postgres", "http://a:1"), "repository": "r"}),
            "only an etcd",
        ),
        ("Restore", json!({"target": target("Etcd", "http://a:1")}), "repo extract"),
    ] {
        assert_refused(&sandbox, Sandbox::manifest(kind, "x", spec), &[expected]).await;
    }
}

#[tokio::test]
async fn it_needs_a_certificate_and_scales_both_ways_under_writes() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.etcd("kv", json!({})).await;
    let kv = db.kv().await;
    assert_eq!(kv.endpoint, format!("https://kv-client.{}.svc:2379", sandbox.namespace));
    kv.etcdctl(&["put", "a", "1"]).await.unwrap();
    assert_eq!(db.etcdctl(&["get", "a", "--print-value-only"]).await.unwrap().trim(), "1");
    db.wait_for("Durable", "Replicated", "on 2 volumes").await;

    let mut foreign = Authority::generate().unwrap().issue_to("app").unwrap();
    foreign.authority = kv.identity.clone().unwrap().authority;
    let plain = Login { endpoint: kv.endpoint.replace("https", "http"), identity: None };
    let as_peer =
        Login { endpoint: db.member("kv-1").await.endpoint.replace("2379", "2380"), ..kv.clone() };
    for stranger in [Login { identity: Some(foreign), ..kv.clone() }, plain, as_peer] {
        assert!(stranger.try_pairs("a", 0).await.is_err(), "{}", stranger.endpoint);
    }
    let account = format!("--as=system:serviceaccount:{}:kv", sandbox.namespace);
    assert!(sandbox.kubectl(&[&account, "get", "secret", "kv-ca"]).await.is_err());

    let judge = db.kv_judge().await;
    db.edit(json!({"instances": 5})).await;
    db.settled().await;
    sandbox.holdfast(&["switchover", "kv", "--to=kv-5"]).await.unwrap();
    db.edit(json!({"instances": 1})).await;
    db.settled().await;
    judge.assert_nothing_lost().await;
    sandbox.gone("PersistentVolumeClaim", "kv-2").await;
    db.wait_for("Durable", "OneCopy", "").await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn clients_use_their_own_certificates_or_none() {
        let sandbox = Sandbox::shared().await;
        let tls = json!({"mode": "Provided", "serverSecret": "server", "clientSecret": "client"});
        let db = sandbox.start_etcd("kv", json!({"instances": 1, "tls": tls})).await;
        db.wait_for("Ready", "ApplyFailed", "the Secret server does not exist").await;
        let authority = Authority::generate().unwrap();
        let hosts =
            ["kv-client", "*.kv-peers"].map(|name| format!("{name}.{}.svc", sandbox.namespace));
        let (server, client) =
            (authority.issue(&hosts).unwrap(), authority.issue_to("me").unwrap());
        sandbox.secret("client", json!(client.clone().entries())).await;
        sandbox.secret("server", json!({"ca.crt": server.authority, "tls.crt": server.certificate, "tls.key": client.key})).await;
        db.wait_for("Ready", "ApplyFailed", "not a certificate and its key").await;
        sandbox.secret("server", json!(server.entries())).await;
        db.wait_for("Ready", "Serving", "").await;
        assert_eq!(db.kv().await.identity.unwrap().certificate, client.certificate);
        db.kv().await.put("a", "1").await;
        sandbox.delete("secret", "client").await;
        db.wait_for("Progressing", "CertificateRefused", "client does not exist").await;
        db.wait_for("Ready", "Serving", "").await;

        db.edit(json!({"tls": {"mode": "None", "serverSecret": null, "clientSecret": null}})).await;
        db.settled().await;
        let kv = db.kv().await;
        assert!(kv.identity.is_none() && kv.endpoint.starts_with("http://"));
        assert_eq!(kv.show("").await, "a=1");
    }

    #[tokio::test]
    async fn a_lone_member_restarts_in_place_and_outlives_its_resource_and_its_record() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({"instances": 1})).await;
        let (kv, before) = (db.kv().await, pods(&db).await);
        kv.put("a", "1").await;
        db.edit(json!({"parameters": {"max-request-bytes": 2000}})).await;
        eventually("the new limit", async || {
            let refusal = kv.etcdctl(&["put", "b", &"x".repeat(3000)]).await.err();
            ensure!(refusal.is_some_and(|error| error.to_string().contains("too large")));
            Ok(())
        })
        .await;
        db.settled().await;
        assert_eq!(pods(&db).await, before);

        // The server finds this out only once it runs.
        db.edit(json!({"parameters": {"auth-token": "nonsense"}})).await;
        db.wait_for("Progressing", "ParametersRefused", "").await;
        assert_eq!(kv.show("a").await, "a=1");

        sandbox.delete("etcd", "kv").await;
        sandbox.gone("Pod", "kv-1").await;
        sandbox.delete("configmap", "kv-record").await;
        let db = sandbox.etcd("kv", json!({})).await;
        assert_eq!(
            (kv.show("a").await, &db.status().await["origin"]["type"]),
            ("a=1".into(), &json!("Adopted"))
        );
    }

    #[tokio::test]
    async fn a_missing_image_takes_one_follower_down_until_it_is_taken_back() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({})).await;
        let judge = db.kv_judge().await;
        db.edit(json!({"version": "3.5.999"})).await;
        db.wait_for("Healthy", "Degraded", "3.5.999").await;
        judge.writes_flow().await;
        assert_eq!(db.status().await["readyInstances"], 2);
        db.edit(json!({"version": ETCD_BUILDS[0]})).await;
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_bad_change_touches_nothing_and_a_new_version_rolls_followers_first() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({})).await;
        let (judge, before) = (db.kv_judge().await, pods(&db).await);
        db.edit(json!({"parameters": {"no-such-flag": 1}})).await;
        db.wait_for("Progressing", "ParametersRefused", "not defined: -no-such-flag").await;
        db.edit(json!({"parameters": {"no-such-flag": null, "election-timeout": 1}})).await;
        db.wait_for("Progressing", "ParametersRefused", "--election-timeout[1ms]").await;
        db.edit(json!({"parameters": null, "version": "3.6.0"})).await;
        db.wait_for("Progressing", "VersionRefused", "3.5.26").await;
        db.wait_for("Healthy", "Healthy", "").await;
        assert_eq!(pods(&db).await, before);

        let leader = db.primary().await;
        db.edit(json!({"version": ETCD_BUILDS[1]})).await;
        db.settled().await;
        judge.assert_nothing_lost().await;
        let rolled = sandbox.list("pods").await.unwrap();
        assert_eq!(rolled[2]["metadata"]["name"], leader);
        for pod in rolled {
            assert!(
                pod["metadata"]["annotations"]["holdfast.dev/image"]
                    .as_str()
                    .unwrap()
                    .ends_with(ETCD_BUILDS[1])
            );
        }
        let events = sandbox
            .kubectl(&["get", "events", "--field-selector=reason=Switchover"])
            .await
            .unwrap();
        assert!(events.contains(&format!("took over from {leader}")), "{events}");

        sandbox.kubectl(&["delete", "pods", "--all"]).await.unwrap();
        judge.assert_nothing_lost().await;
        db.settled().await;
    }
}
