//! What each kind becomes, and what is said about it.

mod documents;
mod etcd;
mod grtl;
mod status;
mod zalando;

use holdfast_compat::{OlderKind, Surroundings, Translation, Weight, translate};
use proptest::prelude::*;
use serde_json::{Value, json};

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn manifest(kind: OlderKind, name: &str, spec: &str) -> Value {
    json!({"apiVersion": kind.resource().api_version, "kind": kind.name(), "metadata": {"name": name}, "spec": yaml(spec)})
}

fn beside(manifest: &Value, around: Surroundings) -> Translation {
    translate(OlderKind::of(manifest).unwrap(), manifest, around)
}

fn alone(manifest: &Value) -> Translation {
    beside(manifest, Surroundings::default())
}

#[track_caller]
fn spec_of(translation: &Translation) -> &Value {
    assert_eq!(translation.of_weight(Weight::Refused), None);
    &translation.objects[0]["spec"]
}

#[track_caller]
fn assert_told(translation: &Translation, weight: Weight, text: &str) {
    assert!(
        translation.of_weight(weight).is_some_and(|all| all.contains(text)),
        "{text}: {:#?}",
        translation.findings
    );
    assert!(
        weight != Weight::Refused || translation.objects.is_empty() && translation.task.is_none()
    );
}

fn full_manifests() -> Vec<Value> {
    [zalando::full(), etcd::full(), etcd::backup(), etcd::restore(), grtl::full(), grtl::schedule()]
        .into()
}

/// Of every value in it, at any depth.
fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    for (name, inner) in value.as_object().into_iter().flatten() {
        pointers(inner, format!("{at}/{}", name.replace('/', "~1")), all);
    }
    for (number, inner) in value.as_array().into_iter().flatten().enumerate() {
        pointers(inner, format!("{at}/{number}"), all);
    }
    all.push(at);
}

#[test]
fn taking_any_field_away_changes_the_result_or_what_is_said() {
    for manifest in full_manifests() {
        let (whole, mut all) = (alone(&manifest), Vec::new());
        pointers(&manifest["spec"], "/spec".into(), &mut all);
        for pointer in all {
            let mut without = manifest.clone();
            *without.pointer_mut(&pointer).unwrap() = Value::Null;
            let less = alone(&without);
            assert!(
                (&less.objects, &less.findings) != (&whole.objects, &whole.findings),
                "{pointer} is ignored"
            );
        }
    }
}

#[test]
fn the_annotations_rename_and_amend_and_what_kubectl_adds_stays_behind() {
    let mut cluster = manifest(OlderKind::EtcdCluster, "kv", "size: 3");
    cluster["metadata"] = yaml(
        "{name: kv, namespace: shop, uid: x, resourceVersion: '7', labels: {a: b}, annotations: {c: d, holdfast.dev/name: new,
          holdfast.dev/spec: '{storage: {className: fast}, roleLabels: null}', kubectl.kubernetes.io/last-applied-configuration: '{}'}}",
    );
    let translation = alone(&cluster);
    assert_eq!(
        translation.objects[0]["metadata"],
        yaml("{name: new, namespace: shop, labels: {a: b}, annotations: {c: d}}")
    );
    let spec = spec_of(&translation);
    assert_eq!(
        (&spec["storage"], &spec["roleLabels"]),
        (&yaml("{size: 8Gi, className: fast}"), &Value::Null)
    );
    assert_eq!(
        spec["aliases"],
        yaml("[{name: kv, to: Instances, headless: true}, {name: kv-client, to: Instances}]")
    );
    cluster["metadata"]["annotations"]["holdfast.dev/spec"] = json!("{unclosed");
    assert_told(&alone(&cluster), Weight::Refused, "holdfast.dev/spec: it is not YAML");
}

#[test]
fn a_snapshot_controller_keeps_its_state_and_takes_the_releases_image() {
    let older = manifest(
        OlderKind::CSISnapshotController,
        "cluster",
        "{managementState: Removed, logLevel: Trace, observedConfig: {a: 1}}",
    );
    let translation =
        beside(&older, Surroundings { snapshot_image: Some("a/b:1"), ..Surroundings::default() });
    assert_eq!(
        *spec_of(&translation),
        yaml("{managementState: Removed, logLevel: Trace, image: 'a/b:1'}")
    );
    assert_told(&translation, Weight::LeftOut, "spec.observedConfig");
}

proptest! {
    #![proptest_config(holdfast_fuzz::seeded(1000))]

    #[test]
    fn no_value_in_any_place_panics(which in 0..6usize, place: prop::sample::Index, text in "\\PC{0,12}", shape in 0..9usize, is_served: bool) {
        let (mut manifest, mut all) = (full_manifests().swap_remove(which), Vec::new());
        let amendments = ["{}", "{s3: 1}", "{backup: []}", "{storage: x}", "{s3: {credentials: x}}"];
        manifest["metadata"]["annotations"] = json!({"holdfast.dev/spec": amendments[shape % amendments.len()]});
        let kind = OlderKind::of(&manifest).unwrap();
        pointers(&manifest, String::new(), &mut all);
        let odd = [json!(text), json!(-1), json!(0), json!(1e30), json!(u32::MAX), json!(true), json!([text]), json!({&text: text}), json!([{&text: {}}])];
        *manifest.pointer_mut(place.get::<String>(&all)).unwrap() = odd[shape].clone();
        let manifests = std::slice::from_ref(&manifest);
        let translation = translate(kind, &manifest, Surroundings { is_served, manifests, ..Surroundings::default() });
        prop_assert!(translation.findings.iter().all(|finding| !finding.to_string().contains('\n')));
    }
}
