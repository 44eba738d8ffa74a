//! What the lab installs in its cluster.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::{Host, Node, images, kubectl, program, state_dir, volumes};
use crate::oci;
use crate::shell::{Run, in_parallel};

const OPERATOR_IMAGE: &str = "localhost/holdfast";
/// What the lab gives `holdfast install`, and every test may count on.
pub const INSTALL_OPTIONS: &[&str] = &[
    "--replicas=1",
    "--manage-snapshot-controller",
    "--serve=coreos,zalando,grtl,openshift",
    "--serve-selector=holdfast.dev/serve!=false",
    "--default-repository=default-backups",
];

pub(super) fn storage_class() -> Result<()> {
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "lab", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": volumes::PROVISIONER,
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
    });
    kubectl(&["apply", "-f-"]).feed(&class.to_string()).map(drop)
}

/// Loads the stand-in under the name of the upstream snapshot controller, and of a later release.
pub(super) fn snapshot_controller_images() -> Result<()> {
    let (binary, layer) = (program("lab-storage"), state_dir().join("snapshot-controller.layer"));
    let (repository, tags) = images::SNAPSHOT_CONTROLLER;
    let build = oci::file_digest(&binary)?;
    oci::write_layer(&layer, &[("lab-storage", &binary)])?;
    for tag in tags {
        let archive = state_dir()
            .join(format!("snapshot-controller-{}.tar", oci::digest(build.clone() + tag)));
        let config = json!({"Entrypoint": ["/lab-storage", "controller"], "Labels": {"tag": tag}});
        oci::Image { repository, tag, layer: &layer, config, as_if_pulled: false }
            .write(&archive)?;
        in_parallel(&Node::ALL, |node| images::load(*node, &archive))?;
        std::fs::remove_file(archive)?;
    }
    Ok(std::fs::remove_file(layer)?)
}

/// Loads an image of this `holdfast` onto every node, under a name that only it has.
pub fn load_operator(binary: &Path) -> Result<String> {
    let tag = &oci::file_digest(binary)?[..12];
    let archive = state_dir().join(format!("holdfast-{tag}.tar"));
    oci::write_operator_image(binary, OPERATOR_IMAGE, tag, &archive)?;
    in_parallel(&Node::ALL, |node| images::load(*node, &archive))?;
    std::fs::remove_file(archive)?;
    Ok(format!("{OPERATOR_IMAGE}:{tag}"))
}

/// Installs the current build.
pub(super) fn operator() -> Result<()> {
    let binary = program("holdfast");
    let image = load_operator(&binary)?;
    eprintln!("lab: installing {image}");
    Host::Hub.on_network(binary).args(["install", "--image", &image]).args(INSTALL_OPTIONS).run()
}
