//! OpenShift's CSISnapshotController.

use serde_json::json;

use crate::draft::Draft;
use crate::fields::Fields;
use crate::finding::Weight;

pub fn controller(draft: &mut Draft, mut spec: Fields) {
    if draft.name() != "cluster" {
        draft.note(
            Weight::Refused,
            "metadata.name",
            "a cluster has one snapshot controller: name it cluster",
        );
    }
    let mut choice = |name: &str, known: &[&str]| {
        let chosen = spec.text(name)?;
        if !known.contains(&&*chosen) {
            spec.refuse(name, format!("choose one of {}", known.join(", ")));
        }
        Some(chosen)
    };
    let state = choice("managementState", &["Managed", "Unmanaged", "Removed"]);
    let level = choice("logLevel", &["Normal", "Debug", "Trace", "TraceAll"]);
    if spec.text("operatorLogLevel").is_some_and(|level| level != "Normal") {
        spec.note(
            Weight::LeftOut,
            "operatorLogLevel",
            "Holdfast's operator has one level: remove it",
        );
    }
    let why = "the controller takes no other settings: remove it";
    spec.dismiss(Weight::LeftOut, &["observedConfig", "unsupportedConfigOverrides"], why);
    let native =
        json!({"managementState": state, "logLevel": level, "image": draft.around.snapshot_image});
    draft.add("SnapshotController", "cluster", draft.amended(native));
}
