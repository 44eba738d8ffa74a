//! Choosing the VolumeSnapshotClass for a claim.

use anyhow::Result;
use holdfast_api::csi::{self, VolumeSnapshotClass};
use holdfast_plan::kubernetes::pvc;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use kube::api::ListParams;

use crate::kube_api::{Namespace, has_code};

/// The inner error is why no snapshot can be taken.
pub async fn find(
    cluster: Namespace<'_>,
    claim: &PersistentVolumeClaim,
    wanted: Option<&str>,
) -> Result<Result<String, String>> {
    let classes: Vec<VolumeSnapshotClass> = match cluster
        .list_in(&csi::classes(), &ListParams::default())
        .await
    {
        Err(error) if has_code(&error, 404) => {
            return Ok(Err("this cluster has no volume snapshot CRDs: install them and their controller, as a SnapshotController does".into()));
        }
        Err(error) if has_code(&error, 403) => {
            let mend = "the operator is confined to namespaces, and cannot see the classes: set snapshotClassName";
            return Ok(wanted.map(str::to_owned).ok_or(mend.into()));
        }
        other => other?,
    };
    let volume = cluster.get(pvc::volume(claim).unwrap_or_default()).await?;
    let Some(driver) = volume.as_ref().and_then(driver) else {
        return Ok(Err(format!(
            "the volume of {} has no CSI driver, so nothing can take a snapshot of it",
            claim.name_any()
        )));
    };
    Ok(choose(&classes, driver, wanted))
}

fn driver(volume: &PersistentVolume) -> Option<&str> {
    let noted = ["pv.kubernetes.io/migrated-to", "pv.kubernetes.io/provisioned-by"];
    let noted = noted.into_iter().find_map(|name| volume.annotations().get(name));
    volume
        .spec
        .as_ref()
        .and_then(|spec| Some(&spec.csi.as_ref()?.driver))
        .or(noted)
        .map(String::as_str)
}

fn choose(
    classes: &[VolumeSnapshotClass],
    driver: &str,
    wanted: Option<&str>,
) -> Result<String, String> {
    let name = |class: &VolumeSnapshotClass| class.metadata.name.clone().unwrap_or_default();
    let is_default = |class: &&VolumeSnapshotClass| {
        class
            .metadata
            .annotations
            .as_ref()
            .and_then(|all| all.get(csi::DEFAULT_CLASS))
            .is_some_and(|value| value == "true")
    };
    let fitting = || classes.iter().filter(|class| class.driver == driver);
    let (all, defaults): (Vec<_>, Vec<_>) =
        (fitting().map(name).collect(), fitting().filter(is_default).map(name).collect());
    match (wanted, &defaults[..], &all[..]) {
        (_, _, []) => {
            Err(format!("there is no VolumeSnapshotClass for the driver {driver}: create one"))
        }
        (Some(wanted), ..) if all.iter().any(|name| name == wanted) => Ok(wanted.into()),
        (None, [only], _) | (None, _, [only]) => Ok(only.clone()),
        _ => Err(format!(
            "set snapshotClassName to one of the classes of the driver {driver}: {}",
            all.join(", ")
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_class_is_the_named_the_default_or_the_only_one_of_the_driver() {
        let classes = [
            ("a", "x", "false"),
            ("b", "x", "true"),
            ("c", "y", ""),
            ("d", "z", ""),
            ("e", "z", ""),
        ];
        let classes = classes.map(|(name, driver, default)| {
            let metadata = json!({"name": name, "annotations": {csi::DEFAULT_CLASS: default}});
            serde_json::from_value(
                json!({"metadata": metadata, "driver": driver, "deletionPolicy": "Delete"}),
            )
            .unwrap()
        });
        let chosen = |driver, wanted| choose(&classes, driver, wanted);
        assert_eq!(
            [chosen("x", None), chosen("x", Some("a")), chosen("y", None)].map(Result::unwrap),
            ["b", "a", "c"]
        );
        assert!(chosen("z", None).unwrap_err().ends_with("d, e"));
        assert!(chosen("x", Some("c")).unwrap_err().ends_with("a, b"));
        assert!(chosen("w", None).unwrap_err().contains("no VolumeSnapshotClass for the driver w"));
    }
}
