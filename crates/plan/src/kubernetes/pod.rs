//! What Kubernetes says of a pod.

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodCondition};

pub fn condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|one| one.type_ == name)
}

pub fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// The scheduler's answer, while it has found no node.
pub fn unscheduled(pod: &Pod) -> Option<&PodCondition> {
    condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False")
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

pub fn is_evicted(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.reason.as_deref() == Some("Evicted"))
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// The image of a container or an init container, by name: a webhook may have put a sidecar first.
pub fn image<'a>(pod: &'a Pod, container: &str) -> Option<&'a str> {
    let spec = pod.spec.as_ref()?;
    let mut all = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    all.find(|one| one.name == container)?.image.as_deref()
}

pub fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|one| one.name == name)
}

pub fn is_running(pod: &Pod, container: &str) -> bool {
    container_status(pod, container)
        .and_then(|status| status.state.as_ref()?.running.as_ref())
        .is_some()
}

pub fn ran_out_of_memory(pod: &Pod, container: &str) -> bool {
    let last = container_status(pod, container).and_then(|status| status.last_state.as_ref());
    last.and_then(|last| last.terminated.as_ref()?.reason.as_deref()) == Some("OOMKilled")
}

/// The containers that run for as long as the pod, and those that end before them.
pub(super) fn containers(pod: &Pod) -> (Vec<&Container>, Vec<&Container>) {
    let first = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let (mut lasting, starters): (Vec<_>, Vec<_>) =
        first.partition(|one| one.restart_policy.as_deref() == Some("Always"));
    lasting.extend(pod.spec.iter().flat_map(|spec| &spec.containers));
    (lasting, starters)
}

/// What keeps a pod from running, in Kubernetes' words.
pub fn problem(pod: &Pod) -> Option<String> {
    let words = |reason: &Option<String>, message: &Option<String>| {
        let (reason, message) = (reason.as_ref()?, message.as_deref().unwrap_or_default().trim());
        Some(if message.is_empty() { reason.clone() } else { format!("{reason}: {message}") })
    };
    if let Some(refusal) = unscheduled(pod) {
        return words(&refusal.reason, &refusal.message);
    }
    let status = pod.status.as_ref()?;
    [&status.init_container_statuses, &status.container_statuses]
        .into_iter()
        .flatten()
        .flatten()
        .find_map(|status| {
            let waiting = status.state.as_ref()?.waiting.as_ref()?;
            match waiting.reason.as_deref()? {
                "ContainerCreating" | "PodInitializing" => None,
                "CrashLoopBackOff" => {
                    let last = status.last_state.as_ref()?.terminated.as_ref()?;
                    words(&last.reason, &last.message)
                        .map(|last| format!("it keeps exiting. {last}"))
                }
                _ => words(&waiting.reason, &waiting.message),
            }
        })
}

/// The image of a pod's `container` by its digest, once the node has told it.
pub fn resolved_image(pod: &Pod, container: &str, requested: &str) -> Option<String> {
    let id = Some(&container_status(pod, container)?.image_id).filter(|id| !id.is_empty())?;
    Some(pin(requested, image(pod, container)?, id))
}

fn repository(image: &str) -> &str {
    let image = image.split('@').next().unwrap_or(image);
    image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(image, |(name, _)| name)
}

/// An image that was loaded by hand has no digest under its own name, and so keeps its tag.
/// `pulled` differs from `requested` where it came from a mirror.
fn pin(requested: &str, pulled: &str, image_id: &str) -> String {
    let (untagged, image_id) =
        (repository(requested), image_id.rsplit("://").next().unwrap_or(image_id));
    let same_name = |name: &str| {
        [untagged, repository(pulled)].iter().any(|own| {
            name == *own || name.ends_with(&format!("/{own}")) || own.ends_with(&format!("/{name}"))
        })
    };
    match image_id.split_once('@') {
        Some((name, digest)) if same_name(name) && !requested.contains('@') => {
            format!("{untagged}@{digest}")
        }
        _ => requested.into(),
    }
}

#[cfg(test)]
mod tests {
    use holdfast_api::names::CONTAINER;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tag_is_pinned_only_to_a_digest_that_can_be_pulled() {
        for (requested, id, expected) in [
            (
                "docker.io/library/postgres:17",
                "docker.io/library/postgres@sha256:a",
                "docker.io/library/postgres@sha256:a",
            ),
            ("postgres:17", "docker.io/library/postgres@sha256:a", "postgres@sha256:a"),
            (
                "docker.io/library/postgres:17",
                "docker-pullable://postgres@sha256:a",
                "docker.io/library/postgres@sha256:a",
            ),
            ("mirror:5000/pg", "mirror:5000/pg@sha256:a", "mirror:5000/pg@sha256:a"),
            ("postgres:17", "docker.io/library/import-2026-01-01@sha256:a", "postgres:17"),
            ("postgres:17", "sha256:a", "postgres:17"),
            ("postgres@sha256:b", "docker.io/library/postgres@sha256:a", "postgres@sha256:b"),
        ] {
            assert_eq!(pin(requested, requested, id), expected);
        }
        assert_eq!(pin("a.io/pg:17", "b.io/hub/pg:17", "b.io/hub/pg@sha256:a"), "a.io/pg@sha256:a");
    }

    #[test]
    fn a_sidecar_that_comes_first_is_not_taken_for_the_server() {
        let pod = serde_json::from_value(json!({
        "spec": {"containers": [{"name": "a-proxy", "image": "proxy:1"}, {"name": CONTAINER, "image": "pg:17"}]},
        "status": {"containerStatuses": [{"name": "a-proxy", "imageID": "proxy@a"}, {"name": CONTAINER, "imageID": "pg@b"}]},
    })).unwrap();
        assert_eq!(resolved_image(&pod, CONTAINER, "pg:17").unwrap(), "pg@b");
    }
}
