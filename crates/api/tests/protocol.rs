//! What the released operator and its agents wrote to a database's two ConfigMaps on the lab.

use holdfast_api::database::Kind;
use holdfast_api::names::key;
use holdfast_api::protocol::{Config, RecordMap};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

/// Whether an agent of the release finds in `ours` all that it found in `theirs`.
fn assert_kept(theirs: &Value, ours: &Value, path: &str) {
    match theirs {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(name, field)| assert_kept(field, &ours[name], &format!("{path}.{name}"))),
        Value::Array(items) => {
            assert_eq!(Some(items.len()), ours.as_array().map(Vec::len), "{path}");
            (0..items.len()).for_each(|at| assert_kept(&items[at], &ours[at], path));
        }
        _ => assert_eq!(theirs, ours, "{path}"),
    }
}

#[test]
fn the_messages_of_the_release_are_read_whole_and_written_as_it_reads_them() {
    for kind in Kind::ALL {
        let file = format!("tests/protocol-1/{}.json", kind.to_string().to_lowercase());
        let data = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let map = ConfigMap { data, ..ConfigMap::default() };
        let read = RecordMap::read(&map);
        assert_eq!((&read.unreadable, &read.unreadable_note), (&None, &None));
        assert_eq!(read.reports.len(), 3, "{:?}", read.unreadable_reports);

        let reports = read.reports.iter().map(|(at, report)| (key::report(*at), json!(report)));
        let others = [
            (key::CONFIG, json!(Config::read(&map).present())),
            (key::RECORD, json!(read.record)),
            (key::IMAGE, json!(read.build)),
            (key::DECISION, json!(read.decision)),
        ];
        for (name, ours) in reports.chain(others.map(|(name, ours)| (name.into(), ours))) {
            let theirs = map.data.as_ref().unwrap()[&name].parse().unwrap();
            assert_kept(&theirs, &ours, &format!("{kind} {name}"));
        }
    }
}
