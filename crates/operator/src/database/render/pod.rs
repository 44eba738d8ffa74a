//! The pod of one instance.

use holdfast_api::database::pod_template::PodTemplate;
use holdfast_api::names::{CONTAINER, Names, annotation, label, path, port};
use holdfast_api::protocol::record::Ordinal;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, Probe, Sysctl};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::Install;
use crate::database::observe::Observed;
use crate::database::spec::Database;
use crate::kube_api::erase;
use crate::render::pod::{self, HOST, ZONE, attach, from_field, variable};
use crate::render::{server_pod, template};

pub const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

pub struct Instance<'a> {
    pub ordinal: Ordinal,
    pub claim_uid: &'a str,
    /// The backup whose snapshot the claim was made from.
    pub snapshot: Option<&'a str>,
    /// The image as a spec named it, and the build to run.
    pub requested: &'a str,
    pub image: &'a str,
    /// The build whose data it is to convert.
    pub old_image: Option<&'a str>,
}

pub fn instance(install: &Install, observed: &Observed, instance: &Instance) -> DynamicObject {
    let (database, container) = (&observed.database, container(observed, instance));
    let (name, volumes) = (database.names().instance(instance.ordinal), database.claim_names());
    let installers = [server_pod::agent_installer(&install.image)]
        .into_iter()
        .chain(instance.old_image.map(server_pod::old_server_installer));
    // The same resources keep the pod in the quality-of-service class that the user chose.
    let installers = installers
        .map(|installer| Container { resources: container.resources.clone(), ..installer });
    let mut spec = PodSpec {
        // A primary may first have to wait for its successor.
        termination_grace_period_seconds: Some(300),
        affinity: Some(pod::apart(&database.owner.labels, &[ZONE, HOST])),
        init_containers: Some(installers.collect()),
        ..pod::restricted(database.engine.user_id(), container.clone())
    };
    server_pod::attach_volumes(
        &mut spec,
        pod::claimed("data", &volumes.instance(instance.ordinal)),
    );
    // The old server's programs would go there too.
    if instance.old_image.is_none() {
        server_pod::keep_agent_in_memory(&mut spec);
    }
    let sysctls = database.engine.sysctls().iter();
    let sysctls = Vec::from_iter(
        sysctls.map(|(name, value)| Sysctl { name: (*name).into(), value: value.to_string() }),
    );
    spec.security_context.get_or_insert_default().sysctls =
        Some(sysctls).filter(|all| !all.is_empty());
    attach_keys(&mut spec, database.names());
    if let Some(secret) =
        database.spec.client_tls.as_ref().and_then(|tls| tls.server_secret.as_ref())
    {
        attach(&mut spec, pod::keys("server-tls", secret), path::SERVER_TLS);
    }
    let mut metadata = database.owner.metadata(&name);
    if database.has_named_peers() {
        // A member's name in DNS goes with its volume, also when a Restore moves that to another pod.
        (spec.hostname, spec.subdomain) =
            (Some(volumes.instance(instance.ordinal)), Some(volumes.peer_service()));
        metadata.labels.get_or_insert_default().insert(label::PEERS.into(), volumes.0.into());
    }
    install.settings.localise(&mut spec);

    let mut pod = Pod { metadata, spec: Some(spec), status: None };
    observed.identity().assign(&mut pod);
    pod.labels_mut().insert(label::INSTANCE.into(), name);
    pod.annotations_mut().extend([
        (annotation::REVISION.into(), observed.pod_revision(instance.requested)),
        (annotation::IMAGE.into(), instance.requested.into()),
        (DEFAULT_CONTAINER.into(), CONTAINER.into()),
    ]);
    pod.annotations_mut()
        .extend(database.restart.clone().map(|id| (annotation::RESTART.into(), id)));
    with_template(install, &pod, database.spec.common.pod_template.as_ref())
}

fn with_template(install: &Install, pod: &Pod, template: Option<&PodTemplate>) -> DynamicObject {
    let mut merged = json!(pod);
    template.inspect(|template| template::apply(template, &install.settings, &mut merged));
    serde_json::from_value(merged).unwrap_or_else(|_| erase(pod))
}

/// Mounts the certificates of the database, or of the pooler, with these `names`.
pub fn attach_keys(spec: &mut PodSpec, names: Names) {
    attach(spec, pod::keys("tls", &names.tls_secret()), path::TLS);
}

fn container(Observed { database, version, .. }: &Observed, instance: &Instance) -> Container {
    // While another pod tries a new image, this one runs the last, of whichever minor version.
    let series = match instance.requested == version.image {
        true => &version.series,
        false => version.series.split('.').next().unwrap_or_default(),
    };
    let mut arguments = vec![
        format!("--database={}", database.name),
        format!("--ordinal={}", instance.ordinal),
        format!("--series={series}"),
        format!("--volumes-of={}", database.claim_names().0),
        format!(
            "--tls={}",
            json!(database.spec.client_tls.as_ref().map(|tls| tls.mode).unwrap_or_default())
        ),
    ];
    arguments.extend(database.spec.memory.map(|bytes| format!("--memory={bytes}")));
    arguments.extend(instance.snapshot.map(|id| format!("--snapshot={id}")));
    let mut environment = vec![
        from_field("HOLDFAST_NAMESPACE", "metadata.namespace"),
        from_field("HOLDFAST_POD_UID", "metadata.uid"),
        from_field("HOLDFAST_ADDRESS", "status.podIP"),
        variable("HOLDFAST_CLAIM_UID", instance.claim_uid),
    ];
    environment.extend(
        database.engine.pod_environment().iter().map(|(name, value)| variable(name, value)),
    );
    Container {
        env: Some(environment),
        resources: Some(pod::resources(&database.spec.common.resources)),
        ..under_agent(database, instance.image, "run", arguments)
    }
}

/// A container in which the agent's `command` looks after a server for clients.
pub fn under_agent(
    database: &Database,
    image: &str,
    command: &str,
    arguments: Vec<String>,
) -> Container {
    let probe = |path, period, failures| Probe {
        period_seconds: Some(period),
        failure_threshold: Some(failures),
        ..pod::http_probe(path, IntOrString::Int(port::PROBES.into()))
    };
    Container {
        command: Some(vec![server_pod::agent_program(), "agent".into(), command.into()]),
        ports: Some(vec![
            pod::port(database.engine.scheme(), database.engine.port()),
            pod::port("holdfast", port::PROBES),
        ]),
        readiness_probe: Some(probe("/readyz", 1, 2)),
        liveness_probe: Some(probe("/livez", 10, 6)),
        ..pod::container(CONTAINER, image, arguments)
    }
}
