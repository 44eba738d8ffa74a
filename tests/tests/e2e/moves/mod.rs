//! Moving a database: to another major version, another place, or from another operator.

mod logical;
mod slots;
mod standby;
mod upgrade;

use holdfast_tests::Sandbox;
use serde_json::json;

use crate::admission::assert_refused;

#[tokio::test]
async fn a_move_that_cannot_work_is_refused_with_the_mend() {
    let sandbox = Sandbox::shared().await;
    let server = |host: &str| json!({"host": host, "secret": "s"});
    for (fields, mend) in [
        (json!({"standby": {}}), "either server or repository"),
        (json!({"standby": {"server": server("a"), "source": "b"}}), "remove them"),
        (json!({"standby": {"repository": "r", "slot": "s"}}), "slot is for a server"),
        (json!({"standby": {"server": server("a"), "slot": "a\"b"}}), "spec.standby.slot"),
        (json!({"clone": server("old:5432")}), "no scheme and no port"),
        (json!({"clone": server("/tmp")}), "one name or address"),
        (json!({"clone": server("a"), "restore": {"backup": "b"}}), "only one of"),
        (json!({"parameters": {"synchronized_standby_slots": ""}}), "set by Holdfast"),
    ] {
        assert_refused(&sandbox, Sandbox::postgres_manifest("db", fields), &[mend]).await;
    }
    let spec = json!({"target": {"kind": "Etcd", "name": "db"}, "method": "Logical"});
    assert_refused(&sandbox, Sandbox::manifest("Backup", "b", spec), &["set method to Full"]).await;
}
