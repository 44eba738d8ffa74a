use holdfast_api::database::postgres::PostgresSpec;
use holdfast_compat::OlderKind::{PostgresTeam, Postgresql};
use holdfast_compat::{Surroundings, Translation, Weight};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{alone, assert_told, beside, manifest, spec_of, yaml};

const FULL: &str = "
  dockerImage: spilo
  users: {owner: [CreateDB, noinherit], group: [nologin]}
  usersWithInPlaceSecretRotation: [owner]
  databases: {shop: owner}
  preparedDatabases: {stock: {defaultUsers: true, extensions: {pgcrypto: public}, schemas: {a: {defaultUsers: true}, b: {defaultRoles: false}}}}
  postgresql: {version: 17, parameters: {work_mem: 8MB, max_connections: 50, archive_mode: 'off'}}
  volume: {size: 5Gi, storageClass: fast, iops: 3000}
  resources: {requests: {cpu: 1}}
  patroni: {initdb: {locale: C}, pg_hba: [hostssl all all all md5], synchronous_mode: true, synchronous_mode_strict: true, ttl: 30, slots: {s: {type: physical}}}
  enableMasterLoadBalancer: true
  allowedSourceRanges: [10.0.0.0/8]
  serviceAnnotations: {a: b}
  replicaServiceAnnotations: {a: c}
  enableReplicaConnectionPooler: true
  connectionPooler: {numberOfInstances: 3, mode: session, maxDBConnections: 60}
  maintenanceWindows: ['Sat:01:30-06:00', '22:00-23:00']
  enableLogicalBackup: true
  logicalBackupSchedule: 0 4 * * *
  logicalBackupRetention: 2 weeks
  standby: {standby_host: far, standby_port: '5433'}
  tls: {secretName: mine}
  env: [{name: TZ, value: UTC}]
  sidecars: [{name: exporter, image: e}]
  additionalVolumes: [{name: certs, mountPath: /certs, subPath: x, targetContainers: [exporter], volumeSource: {Secret: {secretName: c}}}]
  podAnnotations: {a: b}
  tolerations: [{operator: Exists}]";

fn cluster(fields: &str) -> Value {
    let mut cluster = manifest(
        Postgresql,
        "acid",
        "{teamId: shop, numberOfInstances: 2, postgresql: {version: '17'}, volume: {size: 1Gi}}",
    );
    cluster["spec"].as_object_mut().unwrap().extend(yaml(fields).as_object().unwrap().clone());
    cluster
}

pub fn full() -> Value {
    cluster(FULL)
}

fn with_rules(lines: &[&str]) -> Translation {
    alone(&cluster(&json!({"patroni": {"pg_hba": lines}}).to_string()))
}

#[test]
fn every_part_is_carried() {
    let translation = alone(&full());
    let spec = spec_of(&translation);
    serde_json::from_value::<PostgresSpec>(spec.clone()).unwrap().access.completed(true).unwrap();
    let secret = |user: &str| {
        format!("{{name: {user}.acid.credentials.postgresql.acid.zalan.do, generate: true}}")
    };
    for (pointer, expected) in [
        ("/parameters", "{work_mem: 8MB, max_connections: '50'}"),
        ("/durability", "Strict"),
        ("/users/0", "{name: group, login: false}"),
        (
            "/users/1",
            &format!(
                "{{name: owner, attributes: [CREATEDB, NOINHERIT], rotateEvery: 90d, passwordSecret: {}}}",
                secret("owner")
            ),
        ),
        (
            "/users/3",
            &format!(
                "{{name: stock_a_owner_user, memberOf: [stock_a_owner], searchPath: [$user, a], passwordSecret: {}}}",
                secret("stock-a-owner-user")
            ),
        ),
        (
            "/databases/1",
            "{name: stock, owner: stock_owner, roles: true, schemas: [{name: a, roles: true}, {name: b, roles: false}], extensions: [{name: pgcrypto, schema: public}]}",
        ),
        ("/aliases/0/loadBalancerSourceRanges", "[10.0.0.0/8]"),
        ("/aliases/1/annotations", "{a: c}"),
        ("/aliases/2/name", "acid-pooler-repl"),
        ("/pooler/parameters", "{max_db_connections: 20}"),
        (
            "/maintenanceWindows",
            "[{schedule: 30 1 * * 6, duration: 270m}, {schedule: 0 22 * * *, duration: 60m}]",
        ),
        (
            "/standby/server",
            "{host: far, port: 5433, user: standby, secret: standby.acid.credentials.postgresql.acid.zalan.do}",
        ),
        (
            "/podTemplate/spec/containers/1/volumeMounts",
            "[{name: certs, mountPath: /certs, subPath: x}]",
        ),
        ("/podTemplate/spec/containers/1/env/2", "{name: POSTGRES_USER, value: postgres}"),
        ("/podTemplate/spec/volumes", "[{name: certs, secret: {secretName: c}}]"),
    ] {
        assert_eq!(spec.pointer(pointer), Some(&yaml(expected)), "{pointer}");
    }
    let logical = "{target: {kind: Postgres, name: acid}, method: Logical, schedule: 0 4 * * *, retention: {window: 14d}}";
    assert_eq!(translation.objects[1]["spec"], yaml(logical));
    for field in ["parameters.archive_mode", "volume.iops", "patroni.slots"] {
        assert_told(&translation, Weight::LeftOut, field);
    }
}

#[test]
fn what_bears_on_data_or_access_is_refused() {
    for (fields, expected) in [
        ("postgresql: {version: '9.6'}", "15, 16, 17, 18"),
        ("volume: {size: 5GB}", "such as 10Gi"),
        ("users: {a_b: [], a-b: null}", "would share its Secret"),
        ("users: {a: [admin]}", "ADMIN is no flag"),
        ("clone: {cluster: a, timestamp: '2026-01-01T00:00:00Z'}", "--default-repository"),
        ("clone: {clutser: a}", "spec.clone.clutser"),
        ("standby: {s3_wal_path: 's3://b'}", "WAL-G"),
        ("tls: {secretName: a, certificateFile: server.pem}", "spec.tls.certificateFile"),
        ("env: [{name: clone_method, value: x}]", "only Spilo reads it"),
        ("patroni: {initdb: {wal-segsize: '64'}}", "wal-segsize"),
        (
            "additionalVolumes: [{name: a, mountPath: /a, volumeSource: {hostPath: {path: /}}}]",
            "would reach outside the namespace",
        ),
        ("patroni: {pghba: [hostssl all bob all md5]}", "spec.patroni.pghba"),
        ("logicalBackupSchedule: nightly", "write five fields"),
        ("resources: {limits: {memory: lots}}", "such as 500m"),
        ("standby: {standby_host: 'far:5432'}", "standby_port"),
        ("maintenanceWindows: ['23:00-01:00']", "within one day"),
    ] {
        assert_told(&alone(&cluster(fields)), Weight::Refused, expected);
    }
}

#[test]
fn the_rules_let_nobody_more_in() {
    let translation = with_rules(&[
        "local all all trust",
        r#"host "all",shop +staff,"a ""b" 10.0.0.0 255.255.0.0 scram-sha-256 # office"#,
        "hostssl replication standby all md5",
        "hostnossl all all all reject",
        "host all all ::/0 md5",
    ]);
    let expected = r#"
      - {method: Scram, databases: [all, shop], users: ['a "b'], memberOf: [staff], address: 10.0.0.0/16, plaintext: true, replication: false}
      - {method: Md5, users: [standby], plaintext: false, replication: true}
      - {method: Md5, address: '::/0', plaintext: false, replication: false}
      - {method: Reject, plaintext: false, replication: false}"#;
    assert_eq!(spec_of(&translation)["pgHba"], yaml(expected));
    for (lines, expected) in [
        (&["host all all all trust"][..], "no method trust"),
        (
            &[
                "hostnossl all all all reject",
                "hostnossl replication all all reject",
                "host replication standby all md5",
            ],
            "pg_hba[1]",
        ),
        (&["hostssl all all all md5 clientcert=1"], "no options"),
        (&["host sameuser all all md5"], "sameuser"),
        (&["host all /^a all md5"], "no rule can name"),
        (&["host all all db.test md5"], "is not a network"),
        (
            &["hostnossl all bob all reject", "host all all all md5"],
            "pg_hba[0]: Holdfast rejects with and without TLS",
        ),
        (&["host all \"all all md5"], "cannot be read"),
    ] {
        assert_told(&with_rules(lines), Weight::Refused, expected);
    }
}

#[test]
fn teams_are_followed_through_cycles_and_the_default_repository_supplies_backups() {
    let teams = "{additionalTeams: {shop: [a], a: [b, shop]}, additionalSuperuserTeams: {shop: [dba], dba: [shop]}, additionalMembers: {b: [bob], other: [eve]}}";
    let manifests = &[manifest(PostgresTeam, "t", teams)];
    let around = Surroundings {
        manifests,
        has_teams_api: true,
        default_repository: Some("main"),
        ..Surroundings::default()
    };
    let translation = beside(&cluster("{}"), around);
    let expected = "[{name: a, access: ReadWrite}, {name: b, access: ReadWrite}, {name: dba, access: Admin}, {name: shop, access: ReadWrite},
                     {name: additional members, access: ReadWrite, members: [bob]}]";
    assert_eq!(spec_of(&translation)["teams"], yaml(expected));
    assert_eq!(spec_of(&translation)["backup"], yaml("repository: main"));
    assert_eq!(
        (translation.objects[1]["kind"].as_str(), translation.of_weight(Weight::Unprotected)),
        (Some("BackupSchedule"), None)
    );
}

#[test]
fn the_members_of_teams_get_in_only_where_they_did() {
    let translate = |lines: &str| {
        beside(
            &cluster(&format!("patroni: {{pg_hba: [{lines}]}}")),
            Surroundings { has_teams_api: true, ..Surroundings::default() },
        )
    };
    let first = |lines: &str| spec_of(&translate(lines))["pgHba"][0].clone();
    assert_eq!(first("hostssl all all all md5")["memberOf"], json!(["holdfast_members"]));
    assert_eq!(first("hostssl all +zalandos all pam, hostssl all all all md5")["method"], "Md5");
    assert_told(
        &translate("hostssl all +zalandos 10.0.0.0/8 pam"),
        Weight::Refused,
        "cannot keep members to this",
    );
}

proptest! {
    #![proptest_config(holdfast_fuzz::seeded(1000))]

    #[test]
    fn any_line_is_refused_or_ends_in_a_rejection(line in "host(ssl|nossl)? ((all|md5|reject|::/0|[\",#+@aé])+ ){0,6}") {
        let translation = with_rules(&[&line]);
        let last = translation.objects.first().map(|object| object["spec"]["pgHba"].as_array().unwrap().last().unwrap());
        prop_assert!(last.map_or(translation.of_weight(Weight::Refused).is_some(), |rule| rule["method"] == "Reject"));
    }
}
