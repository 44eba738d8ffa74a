//! The store of an EtcdBackup or an EtcdRestore.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::SPEC_ANNOTATION;
use crate::draft::{Draft, tidy};
use crate::fields::Fields;
use crate::finding::Weight;

/// Each type, its block in the manifest, the field there that names the Secret, and its field in a Repository.
const STORES: [[&str; 4]; 4] = [
    ["S3", "s3", "awsSecret", "s3"],
    ["ABS", "abs", "absSecret", "azure"],
    ["GCS", "gcs", "gcpSecret", "gcs"],
    ["OSS", "oss", "ossSecret", "oss"],
];

pub struct Place {
    /// The spec of a Repository for the whole bucket.
    pub repository: Value,
    pub key: String,
    /// The block in the manifest, and the field in that spec.
    pub block: &'static str,
    pub field: &'static str,
}

/// `chooser` is the field that names the type.
pub fn place(draft: &Draft, spec: &mut Fields, chooser: &str) -> Option<Place> {
    let chosen = spec.text(chooser).unwrap_or_default();
    let found = STORES.into_iter().find(|[name, ..]| name.eq_ignore_ascii_case(&chosen));
    let given = found.map(|[_, block, ..]| spec.within(block).vital());
    spec.dismiss(
        Weight::LeftOut,
        &STORES.map(|[_, block, ..]| block),
        &format!("{chooser} names another store: remove it"),
    );
    let Some(([_, block, secret, field], mut given)) = found.zip(given) else {
        spec.refuse(chooser, "choose one of S3, ABS, GCS and OSS");
        return None;
    };
    let path = given.text("path").unwrap_or_default();
    let is_plain =
        |part: &str| !["", ".", ".."].contains(&part) && !part.contains(char::is_control);
    let parts = path.split_once('/').filter(|_| path.split('/').all(is_plain));
    let (bucket, key) = parts.unwrap_or_else(|| {
        given.refuse(
            "path",
            "must be BUCKET/KEY with no scheme, such as backups/etcd.backup: correct it",
        );
        ("", "")
    });
    let mut store = match block {
        "s3" => s3(&mut given, bucket),
        "oss" => oss(&mut given, bucket),
        "abs" => json!({"container": bucket}),
        _ => json!({"bucket": bucket}),
    };
    store["credentials"] = json!(given.text(secret).map(|name| json!({"secret": name})));
    let repository = draft.amended(json!({field: tidy(store)}));
    if !repository[field]["credentials"].is_object() {
        let why = format!(
            "is missing, and Holdfast never falls back on the node's identity: set it, or the annotation \
             {SPEC_ANNOTATION}: '{{{field}: {{credentials: {{workloadIdentity: true}}}}}}'"
        );
        given.refuse(secret, why);
        return None;
    }
    Some(Place { repository, key: key.into(), block, field })
}

fn host_of(endpoint: &str) -> &str {
    let address = endpoint.split_once("://").map_or(endpoint, |(_, rest)| rest);
    match address.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => address.split([':', '/']).next(),
    }
    .unwrap_or_default()
}

fn s3(given: &mut Fields, bucket: &str) -> Value {
    let endpoint = given.text("endpoint");
    // No bucket can go in front of an address, and no certificate covers one with dots.
    let is_address = endpoint.as_deref().is_some_and(|url| host_of(url).parse::<IpAddr>().is_ok());
    let path_style =
        given.flag("forcePathStyle") == Some(true) || is_address || bucket.contains('.');
    json!({"bucket": bucket, "endpoint": endpoint, "pathStyle": path_style})
}

fn oss(given: &mut Fields, bucket: &str) -> Value {
    let endpoint = given.text("endpoint");
    let label =
        endpoint.as_deref().and_then(|url| host_of(url).split('.').next()?.strip_prefix("oss-"));
    let region = label.unwrap_or("cn-hangzhou").trim_end_matches("-internal");
    json!({"bucket": bucket, "region": region, "endpoint": endpoint})
}
