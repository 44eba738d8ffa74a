//! Keeping the objects that serve a `volume` repository.

use anyhow::Result;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::GrowingStorage;
use holdfast_api::names::{annotation, path, port};
use holdfast_api::quantity;
use holdfast_net::{Authority, certificate};
use holdfast_plan::certificates::AUTHORITY_RENEWAL;
use holdfast_plan::kubernetes::pvc::{self, Growth};
use holdfast_plan::kubernetes::{deployment_problem, is_rolled_out};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy};
use k8s_openapi::api::core::v1::{
    Container, PersistentVolumeClaim, PodSpec, Probe, Secret, Service, ServiceSpec, TCPSocketAction,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::observe::Observed;
use super::plan::Plan;
use super::room;
use crate::Install;
use crate::kube_api::Write;
use crate::objects::{self, Labels, any, apply_failed, ensure};
use crate::render::{self, pod};

const SERVER_LABEL: &str = "holdfast.dev/repository-server";

/// The error is why the server does not run yet.
pub fn keep(
    install: &Install,
    observed @ Observed { server, owner, location, now, .. }: &Observed,
    plan: &mut Plan,
) -> Result<(), Verdict> {
    let Some(storage) = &location.spec.volume else {
        // It may have been a volume before. That claim stays, with its backups.
        let former = [any(&server.service), any(&server.deployment)].into_iter().flatten();
        plan.writes.extend(former.filter(|live| owner.has(*live)).map(Write::delete));
        return Ok(());
    };
    owner.name_taken(server.objects()).map_or(Ok(()), Err)?;
    match &server.claim {
        Some(claim) => fit(observed, claim, storage, plan).map_err(|error| apply_failed(&error))?,
        None => plan.writes.push(Write::create(&render::pvc::kept(
            owner,
            &server.name,
            &storage.volume,
        ))),
    }
    let waiting = |why: Option<String>| {
        Verdict::no(
            Reason::ServerNotReady,
            format!(
                "waiting for the pod of {}: {}",
                server.name,
                why.as_deref().unwrap_or("it is starting")
            ),
        )
    };
    let Some(secret) = server.secret.as_ref().filter(|secret| !is_ending(secret, *now)) else {
        // The authority signs this one certificate, and its key is dropped.
        let identity = Authority::generate()
            .and_then(|authority| authority.issue(&[server.host(&observed.namespace)]));
        let secret = objects::secret(
            owner.metadata(&server.name),
            identity.map_err(|error| apply_failed(&error))?.entries(),
        );
        plan.writes.extend(
            server.secret.as_ref().map(Write::delete).into_iter().chain([Write::create(&secret)]),
        );
        return Err(waiting(None));
    };
    let pods = objects::labels([(SERVER_LABEL, &*location.name)]);
    let spec = ServiceSpec {
        selector: Some(pods.clone()),
        ports: Some(vec![render::service_port("https", port::PEERS)]),
        ..ServiceSpec::default()
    };
    plan.writes.extend(ensure(
        server.service.as_ref(),
        Service { metadata: owner.metadata(&server.name), spec: Some(spec), status: None },
    ));
    plan.writes
        .extend(ensure(server.deployment.as_ref(), deployment(install, observed, &pods, secret)));
    match &server.deployment {
        Some(live) if is_rolled_out(live) && is_made_for(live, secret) => Ok(()),
        live => Err(waiting(live.as_ref().and_then(|live| deployment_problem(live, &server.pods)))),
    }
}

/// The claim cannot be replaced, so it grows, or a note says what it cannot follow.
fn fit(
    observed: &Observed,
    claim: &PersistentVolumeClaim,
    spec: &GrowingStorage,
    plan: &mut Plan,
) -> Result<()> {
    let storage = room::in_force(spec, claim, observed.disk.iter().flatten().next())?;
    let (name, class, bytes) =
        (claim.name_any(), pvc::class(claim).unwrap_or("(none)"), storage.size.bytes()?);
    if storage.class_name.as_ref().is_some_and(|wanted| wanted != class) {
        plan.note = Some(format!(
            "the claim {name} keeps its storage class {class}: a new class applies to new volumes only"
        ));
    } else if bytes < pvc::requested(claim) {
        let size = quantity::display(pvc::requested(claim));
        plan.note = Some(format!(
            "the claim {name} keeps its {size}: a smaller size applies to new volumes only"
        ));
    } else {
        match pvc::growth(claim, bytes) {
            Growth::None => {}
            Growth::Due => plan.growth = Some(render::pvc::resize(claim, &storage)),
            Growth::Failed(why) => {
                plan.note = Some(format!("{}: {why}", render::pvc::cannot_grow(claim)))
            }
        }
    }
    Ok(())
}

fn is_ending(secret: &Secret, now: Timestamp) -> bool {
    let end = objects::secret_entries(secret)
        .get("tls.crt")
        .and_then(|pem| certificate::expiry(pem).ok());
    end.is_some_and(|end| end.duration_since(now) < AUTHORITY_RENEWAL)
}

fn is_made_for(deployment: &Deployment, secret: &Secret) -> bool {
    let notes = deployment
        .spec
        .as_ref()
        .and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref());
    notes.and_then(|notes| notes.get(annotation::REVISION)) == secret.metadata.uid.as_ref()
}

fn deployment(
    install: &Install,
    Observed { server, owner, .. }: &Observed,
    pods: &Labels,
    secret: &Secret,
) -> Deployment {
    let is_open = TCPSocketAction { port: IntOrString::Int(port::PEERS.into()), host: None };
    let container = Container {
        readiness_probe: Some(Probe {
            tcp_socket: Some(is_open),
            period_seconds: Some(1),
            ..Probe::default()
        }),
        ..pod::own_container("repository", &install.image, ["agent", "serve-repository"])
    };
    let mut pod = PodSpec {
        automount_service_account_token: Some(false),
        ..pod::restricted(pod::OWN_USER, container)
    };
    pod::attach(&mut pod, pod::claimed("data", &server.name), path::VOLUME);
    pod::attach(&mut pod, pod::secret("tls", &server.name, None), path::TLS);
    install.settings.localise(&mut pod);

    let strategy =
        Some(DeploymentStrategy { type_: Some("Recreate".into()), rolling_update: None });
    let mut spec = DeploymentSpec { strategy, ..render::deployment_spec(1, pods, pod) };
    let metadata = spec.template.metadata.get_or_insert_default();
    metadata.labels.get_or_insert_default().extend(owner.labels.clone());
    // A new Secret brings a new pod.
    metadata.annotations = secret.uid().map(|uid| [(annotation::REVISION.into(), uid)].into());
    Deployment { metadata: owner.metadata(&server.name), spec: Some(spec), status: None }
}
