use holdfast_compat::OlderKind::{MySQLBackupSchedule, MySQLCluster};
use holdfast_compat::{Surroundings, Weight};
use serde_json::{Value, json};

use crate::{alone, assert_told, beside, manifest, spec_of, yaml};

pub fn full() -> Value {
    manifest(
        MySQLCluster,
        "my",
        "{secret: root, port: 3307, replicas: 3, storage: 5Gi, image: 'mirror.test:5000/mysql:9.1', fromBackup: b}",
    )
}

pub fn schedule() -> Value {
    manifest(MySQLBackupSchedule, "Nightly.1", "{cluster: my, time: '0 3 * * *', storage: 9Gi}")
}

#[test]
fn a_cluster_keeps_its_names_and_its_version_is_its_tag() {
    let translation = alone(&full());
    let aliases = "[{name: my, to: Primary, hostname: my-0, port: 3307}, {name: my-read, to: Instances, port: 3307}]";
    assert_eq!(spec_of(&translation)["aliases"], yaml(aliases));
    for (image, expected) in [
        ("mirror.test:5000/mysql:9.1", Some(("9.1", true))),
        ("docker.io/library/mysql:8.4.2", Some(("8.4.2", false))),
        ("mysql", Some(("8.4", false))),
        ("mysql:5.7", None),
        ("mysql:8.0.36", None),
        ("mirror.test:5000/mysql", None),
    ] {
        let translation =
            alone(&manifest(MySQLCluster, "my", &format!("{{secret: root, image: '{image}'}}")));
        let spec = translation.objects.first().map(|object| &object["spec"]);
        assert_eq!(
            spec.map(|spec| (spec["version"].as_str().unwrap(), spec["image"] == image)),
            expected
        );
        if expected.is_none() {
            assert_told(&translation, Weight::Refused, "MySQL 8.4, 9 and later");
        }
    }
}

#[test]
fn a_schedules_volume_is_sized_like_its_cluster() {
    let mut older = schedule();
    older["spec"]["storage"] = Value::Null;
    assert_told(&alone(&older), Weight::Refused, "the MySQLCluster my, which is not there");
    let translation =
        beside(&older, Surroundings { manifests: &[full()], ..Surroundings::default() });
    assert_eq!(*spec_of(&translation), yaml("volume: {size: 5Gi}"));
    let name = translation.objects[0]["metadata"]["name"].as_str().unwrap();
    assert!(
        name.starts_with("nightly-1x") && translation.objects[1]["spec"]["repository"] == name,
        "{name}"
    );
    older["spec"]["time"] = json!("0 0 3 * * *");
    assert_told(&alone(&older), Weight::Refused, "write five fields");
}
