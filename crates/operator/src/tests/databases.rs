//! What the operator makes of each kind of database, and that it gets there whatever befalls a write.

use std::path::Path;

use holdfast_api::condition::{HEALTHY, PROGRESSING};
use holdfast_api::database::Kind;
use serde_json::{Value, json};

use super::api_server::Accident;
use super::{Rig, until_idle};
use crate::controllers::Subject;

/// A database is created with much that it can have, and is then made smaller.
async fn live(kind: Kind, accident: Option<(usize, Accident)>) -> Rig {
    let mut rig = Rig::new();
    rig.server.state().accident = accident;
    let (more, less) = match kind {
        Kind::Postgres => (
            json!({"pooler": {}, "users": [{"name": "web"}]}),
            json!({"users": null, "pooler": null}),
        ),
        Kind::MySQL => (json!({"users": [{"name": "web"}]}), json!({"users": null})),
        Kind::Etcd => (json!({}), json!({})),
    };
    rig.add_database(kind, "db", more);
    let template =
        json!({"metadata": {"labels": {"team": "shop"}}, "spec": {"nodeSelector": {"pool": "db"}}});
    let shared = json!({"aliases": [{"name": "old", "to": "Instances"}], "podTemplate": template, "deletionPolicy": "Delete"});
    let change =
        |spec| rig.server.state().merge(&kind.resource().plural, "db", json!({"spec": spec}));
    change(shared);
    rig.settle().await;
    if accident.is_none() {
        compare(kind, "objects.yaml", &objects(&rig));
    }
    for spec in [less, json!({"instances": 1, "aliases": null, "deletionPolicy": "Retain"})] {
        rig.merge(&kind.resource().plural, "db", json!({"spec": spec}));
    }
    rig.settle().await;
    rig
}

/// Without what differs from run to run.
fn objects(rig: &Rig) -> String {
    fn blank(value: &mut Value) {
        const VARYING: [&str; 6] = [
            "uid",
            "resourceVersion",
            "generation",
            "creationTimestamp",
            "lastTransitionTime",
            "holdfast.dev/revision",
        ];
        match value {
            Value::Object(fields)
                if fields.get("name").is_some_and(|name| name == "HOLDFAST_CLAIM_UID") =>
            {
                drop(fields.remove("value"))
            }
            Value::Object(fields) => {
                fields.retain(|name, _| !VARYING.contains(&&**name));
                fields.values_mut().for_each(blank);
            }
            Value::Array(items) => items.iter_mut().for_each(blank),
            _ => {}
        }
    }
    let state = rig.server.state();
    let shown = state.objects.iter().filter(|((plural, name), _)| {
        !["leases", "events"].contains(&&**plural) && !name.ends_with(['2', '3'])
    });
    let documents = shown.map(|((plural, _), object)| {
        let mut object = object.clone();
        if let Some(data) = object.get_mut("data") {
            *data = data.as_object().unwrap().keys().cloned().collect();
        }
        if ["pods", "deployments", "persistentvolumeclaims"].contains(&&**plural) {
            object.as_object_mut().unwrap().remove("status");
        }
        blank(&mut object);
        serde_saphyr::to_string(&object).unwrap()
    });
    Vec::from_iter(documents).join("---\n")
}

fn compare(kind: Kind, what: &str, found: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("src/tests/golden/{}-{what}", kind.to_string().to_lowercase()));
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&path, found).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == found,
        "{} has changed: run this with UPDATE_GOLDEN=1, and review that",
        path.display()
    );
}

#[tokio::test]
async fn each_kind_gets_its_objects_by_the_expected_writes_and_then_no_more() {
    for kind in Kind::ALL {
        let (mut rig, subject) = (live(kind, None).await, Subject::Database(kind));
        compare(kind, "writes.txt", &(rig.take_writes().join("\n") + "\n"));
        assert_eq!(
            [HEALTHY, PROGRESSING].map(|name| rig.condition(subject, "db", name).0),
            ["True:Healthy", "False:UpToDate"]
        );
        rig.settle().await;
        assert_eq!(rig.take_writes(), [""; 0]);
    }
}

async fn converges(kind: Kind, accidents: &[Accident]) {
    let rig = live(kind, None).await;
    let (writes, end) = (rig.take_writes(), objects(&rig));
    for (number, write) in writes.iter().enumerate() {
        for &accident in accidents {
            let rig = live(kind, Some((number, accident))).await;
            assert_eq!(objects(&rig), end, "after a {accident:?} at {write}");
            let creations = |all: &[String], name: &str| {
                all.iter().filter(|one| one.starts_with("POST") && one.ends_with(name)).count()
            };
            let allowed = 1 + usize::from(accident == Accident::Refusal);
            let made = rig.take_writes();
            assert!(
                ["secrets/db-ca", "claims/db-1"]
                    .iter()
                    .all(|name| creations(&made, name) <= allowed),
                "{made:#?}"
            );
        }
    }
}

#[tokio::test]
async fn a_postgres_ends_the_same_whichever_write_is_refused() {
    converges(Kind::Postgres, &[Accident::Refusal]).await;
}

#[tokio::test]
async fn a_postgres_ends_the_same_at_whichever_write_the_operator_dies() {
    converges(Kind::Postgres, &[Accident::Crash]).await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_mysql_ends_the_same_whatever_befalls_a_write() {
        converges(Kind::MySQL, &[Accident::Refusal, Accident::Crash]).await;
    }

    #[tokio::test]
    async fn an_etcd_ends_the_same_whatever_befalls_a_write() {
        converges(Kind::Etcd, &[Accident::Refusal, Accident::Crash]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_settled_round_makes_four_requests_and_its_status_brings_no_other() {
    let mut rig = Rig::new();
    rig.add_repository();
    rig.add_database(
        Kind::Postgres,
        "db",
        json!({"backup": {"repository": "main"}, "pooler": {}, "users": [{"name": "web"}]}),
    );
    rig.settle().await;
    let test = async {
        until_idle().await;
        rig.take_writes();
        rig.merge("postgreses", "db", json!({"status": {"readyInstances": 0}}));
        until_idle().await;
    };
    rig.beside(test).await;
    let expected = [
        "GET postgreses/db",
        "GET configmaps/db-record",
        "GET pods/",
        "GET persistentvolumeclaims/",
        "PATCH postgreses/db/status",
    ];
    assert_eq!(rig.server.state().requests, expected);
}
