use holdfast_compat::OlderKind::{EtcdBackup, EtcdCluster, EtcdRestore};
use holdfast_compat::{Surroundings, Task, Weight};
use serde_json::{Value, json};

use crate::{alone, assert_told, beside, manifest, spec_of, yaml};

pub fn full() -> Value {
    let spec = "
      size: 5
      version: v3.6.1
      repository: mirror.test/etcd
      paused: true
      TLS: {static: {member: {peerSecret: p, serverSecret: s}, operatorSecret: c}}
      pod:
        labels: {a: b}
        antiAffinity: true
        busyboxImage: busybox
        resources: {limits: {memory: 1Gi}}
        persistentVolumeClaimSpec: {storageClassName: fast, resources: {requests: {storage: 2Gi}}}
        etcdEnv:
          - {name: ETCD_HEARTBEAT_INTERVAL, value: '200'}
          - {name: ETCD_AUTO_COMPACTION_RETENTION, value: '3'}
          - {name: GOGC, value: '50'}";
    manifest(EtcdCluster, "kv", spec)
}

pub fn backup() -> Value {
    let spec = "{etcdEndpoints: [kv-client], clientTLSSecret: c, storageType: S3, s3: {path: b/kv/etcd, awsSecret: aws, endpoint: s3.test, forcePathStyle: true},
                 backupPolicy: {timeoutInSecond: 9, backupIntervalInSecond: 3725, maxBackups: 4}}";
    manifest(EtcdBackup, "hourly", spec)
}

pub fn restore() -> Value {
    let spec = "{etcdCluster: {name: kv}, backupStorageType: OSS, oss: {path: b/etcd, ossSecret: o, endpoint: 'http://oss-cn-beijing-internal.aliyuncs.com'}}";
    manifest(EtcdRestore, "kv", spec)
}

#[test]
fn a_cluster_keeps_its_settings() {
    let translation = alone(&full());
    let spec = spec_of(&translation);
    assert_eq!(
        json!(
            ["version", "image", "instances", "parameters", "keepHistory", "storage", "tls"]
                .map(|field| &spec[field])
        ),
        yaml(
            "[3.6.1, 'mirror.test/etcd:v3.6.1', 5, {heartbeat-interval: '200'}, 3h, {size: 2Gi, className: fast}, {mode: Provided, serverSecret: s, clientSecret: c}]"
        )
    );
    assert_eq!(
        spec["podTemplate"]["spec"]["containers"],
        yaml("[{name: database, env: [{name: GOGC, value: '50'}]}]")
    );
    assert_eq!(spec_of(&alone(&manifest(EtcdCluster, "kv", "size: 1")))["tls"], yaml("mode: None"));
    assert_told(&translation, Weight::Unprotected, "--default-repository");
    let with_backup =
        beside(&full(), Surroundings { manifests: &[backup()], ..Surroundings::default() });
    assert_eq!(with_backup.of_weight(Weight::Unprotected), None);
}

#[test]
fn a_cluster_that_cannot_be_as_it_says_is_refused() {
    for (spec, expected) in [
        ("{size: 3, version: 3.2.13}", "3.5 from 3.5.16 on, and 3.6"),
        ("{size: 3, version: 3.7.0}", "spec.version"),
        ("{size: 4}", "1, 3, 5 or 7"),
        ("{size: '3'}", "no quotes"),
        (
            "{size: 3, tls: {static: {member: {serverSecrets: s}}}}",
            "spec.TLS.static.member.serverSecrets",
        ),
        (
            "{size: 3, pod: {etcdEnv: [{name: ETCD_CLIENT_CERT_AUTH, value: 'false'}]}}",
            "ETCD_CLIENT_CERT_AUTH",
        ),
    ] {
        assert_told(&alone(&manifest(EtcdCluster, "kv", spec)), Weight::Refused, expected);
    }
}

#[test]
fn a_backup_is_an_export_when_served_and_a_schedule_when_converted() {
    let served = beside(&backup(), Surroundings { is_served: true, ..Surroundings::default() });
    let Some(Task::Export { repository, export }) = served.task else { panic!() };
    assert_eq!(
        repository,
        yaml("s3: {bucket: b, endpoint: s3.test, pathStyle: true, credentials: {secret: aws}}")
    );
    let expected = "{external: {endpoints: ['https://kv-client:2379'], tlsSecret: c}, path: kv/etcd, timeoutSeconds: 9, intervalSeconds: 3725, keep: 4}";
    assert_eq!(json!(export), yaml(expected));

    let converted = alone(&backup());
    let schedule = &converted.objects[1]["spec"];
    assert_eq!(
        (&schedule["schedule"], &schedule["retention"]),
        (&json!("@every 1h2m5s"), &json!({"count": 4}))
    );
    assert_told(&converted, Weight::Changed, "kv/etcd.holdfast/");
    for (field, value, expected) in [
        ("path", "s3://b/k", "BUCKET/KEY"),
        ("path", "b", "BUCKET/KEY"),
        ("awsSecret", "", "workloadIdentity"),
    ] {
        let mut wrong = backup();
        wrong["spec"]["s3"][field] = json!(value);
        assert_told(&alone(&wrong), Weight::Refused, expected);
    }
}

#[test]
fn a_restore_reads_its_file_and_one_that_has_run_is_not_converted() {
    let (mut older, translation) = (restore(), alone(&restore()));
    assert_eq!(
        (&spec_of(&translation)["oss"]["region"], &spec_of(&translation)["readOnly"]),
        (&json!("cn-beijing"), &json!(true))
    );
    assert_eq!(
        translation.objects[1]["spec"],
        yaml("{target: {kind: Etcd, name: kv}, repository: kv-restore, file: etcd}")
    );
    older["status"] = json!({"succeeded": true});
    assert_told(&alone(&older), Weight::LeftOut, "would replace the data again");
    assert!(alone(&older).objects.is_empty());
}
