//! What to do about the snapshot CRDs that a cluster has, and what to say of their controller.

use std::collections::BTreeSet;

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::csi;
use serde_json::Value;

/// How a live CRD compares with Holdfast's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Age {
    /// It lacks a field that the controller uses.
    Older,
    Same,
    /// It has a field or a version that Holdfast does not know.
    Newer,
}

fn versions(crd: &Value) -> impl Iterator<Item = &Value> {
    crd["spec"]["versions"].as_array().into_iter().flatten()
}

pub fn age(live: &Value, own: &Value) -> Age {
    let fields = |crd: &Value| {
        let served = versions(crd).find(|one| one["name"] == csi::VERSION && one["served"] == true);
        let mut paths = BTreeSet::new();
        served
            .into_iter()
            .for_each(|one| collect(&one["schema"]["openAPIV3Schema"], "", &mut paths));
        paths
    };
    let is_later = |version: &Value| {
        !version["name"].as_str().is_some_and(|name| name.starts_with(csi::VERSION))
    };
    let (theirs, ours) = (fields(live), fields(own));
    if versions(live).any(is_later) || !theirs.is_subset(&ours) {
        Age::Newer
    } else if theirs == ours {
        Age::Same
    } else {
        Age::Older
    }
}

/// Leaves out the fields that every object has, which some releases declare and others do not.
fn collect(schema: &Value, path: &str, paths: &mut BTreeSet<String>) {
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        if !(path.is_empty() && ["apiVersion", "kind", "metadata"].contains(&&**name)) {
            let path = format!("{path}.{name}");
            collect(inner, &path, paths);
            paths.insert(path);
        }
    }
}

/// The earlier versions in which objects may still be stored. They must stay in the CRD.
pub fn stored_earlier(live: &Value) -> Vec<Value> {
    let stored = live["status"]["storedVersions"].as_array();
    let earlier = versions(live).filter(|version| {
        version["name"] != csi::VERSION
            && version["name"].as_str().is_some_and(|name| name.starts_with(csi::VERSION))
            && stored.is_some_and(|stored| stored.contains(&version["name"]))
    });
    let demote = |mut version: Value| {
        version["storage"] = false.into();
        version
    };
    earlier.cloned().map(demote).collect()
}

pub fn replicas(nodes: usize) -> u32 {
    if nodes > 1 { 2 } else { 1 }
}

/// The controller's Deployment.
#[derive(Clone, Debug, Default)]
pub struct Rollout {
    pub wanted: u32,
    /// Its status is about its present spec.
    pub observed: bool,
    pub total: u32,
    pub updated: u32,
    pub available: u32,
    /// What keeps a pod from running.
    pub problem: Option<String>,
}

impl Rollout {
    pub fn is_complete(&self) -> bool {
        self.observed && [self.total, self.updated, self.available] == [self.wanted; 3]
    }

    pub fn available(&self) -> Verdict {
        match self.available {
            0 => Verdict::no(
                Reason::NoPod,
                "no pod of the controller is available, so no snapshot is taken",
            ),
            count => Verdict::yes(
                Reason::Running,
                format!("{count} of {} pods are available", self.wanted),
            ),
        }
    }

    pub fn progressing(&self) -> Verdict {
        if self.is_complete() {
            return Verdict::no(Reason::UpToDate, "every pod runs the present spec");
        }
        let done = if self.observed { self.updated.min(self.available) } else { 0 };
        Verdict::yes(
            Reason::RollingOut,
            format!("{done} of {} pods are up to date and available", self.wanted),
        )
    }
}

/// The tag of an image, or else its digest.
pub fn version(image: &str) -> &str {
    let (name, digest) = image.split_once('@').unwrap_or((image, "latest"));
    name.rsplit_once(':').map(|(_, tag)| tag).filter(|tag| !tag.contains('/')).unwrap_or(digest)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edited(edit: impl FnOnce(&mut Value)) -> Age {
        let [own, ..] = csi::crds();
        let mut live = own.clone();
        edit(&mut live["spec"]["versions"][0]);
        age(&live, &own)
    }

    #[test]
    fn a_crd_is_newer_by_a_field_or_a_version_and_older_for_lack_of_one() {
        let status = "/schema/openAPIV3Schema/properties/status/properties";
        let fields = |version: &mut Value, edit: fn(&mut serde_json::Map<String, Value>)| {
            edit(version.pointer_mut(status).unwrap().as_object_mut().unwrap())
        };
        assert_eq!(edited(|version| version["additionalPrinterColumns"] = json!([])), Age::Same);
        assert_eq!(edited(|one| fields(one, |all| drop(all.remove("error")))), Age::Older);
        assert_eq!(
            edited(|one| fields(one, |all| drop(all.insert("x".into(), json!({}))))),
            Age::Newer
        );
        assert_eq!(edited(|version| version["name"] = json!("v1beta1")), Age::Older);
        assert_eq!(edited(|version| version["name"] = json!("v2")), Age::Newer);
    }

    #[test]
    fn only_a_version_that_is_still_stored_is_kept() {
        let versions =
            ["v1alpha1", "v1beta1", "v1"].map(|name| json!({"name": name, "storage": true}));
        let live = json!({"spec": {"versions": versions}, "status": {"storedVersions": ["v1beta1", "v1"]}});
        assert_eq!(stored_earlier(&live), [json!({"name": "v1beta1", "storage": false})]);
    }

    #[test]
    fn a_rollout_is_complete_only_when_no_old_pod_is_left() {
        let done = Rollout {
            wanted: 2,
            observed: true,
            total: 2,
            updated: 2,
            available: 2,
            problem: None,
        };
        assert!(done.is_complete() && !done.progressing().holds);
        for unfinished in [
            Rollout { total: 3, ..done.clone() },
            Rollout { observed: false, ..done.clone() },
            Rollout { updated: 1, ..done },
        ] {
            assert!(unfinished.progressing().holds && unfinished.available().holds);
        }
        assert_eq!([0, 1, 2, 50].map(replicas), [1, 1, 2, 2]);
    }

    #[test]
    fn a_version_is_a_tag_or_a_digest() {
        let images = ["a:5000/b:v1", "a:5000/b", "b@sha256:c", "b:v2@sha256:c"];
        assert_eq!(images.map(version), ["v1", "latest", "sha256:c", "v2"]);
    }
}
