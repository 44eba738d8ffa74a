//! A database's Services, and those of `spec.aliases`.

use std::collections::BTreeSet;

use holdfast_api::GROUP;
use holdfast_api::database::alias::{Alias, Destination};
use holdfast_api::database::service::Exposure;
use holdfast_api::names::label;
use holdfast_engine::Backends;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::pooler;
use crate::database::spec::Database;
use crate::kube_api::Live;
use crate::objects::{self, Labels};
use crate::render::service_port;

/// Labels of an EndpointSlice.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
/// The address of a headless Service.
pub const NO_ADDRESS: &str = "None";

pub fn own(database: &Database) -> impl Iterator<Item = Service> {
    let exposures = [&database.spec.common.service, &database.spec.read_service];
    database.services().into_iter().zip(exposures).map(|((name, backends), exposure)| {
        let mut ports = vec![client_port(database)];
        let spec = match backends {
            // No probe may delay or undo the route that the primary's agent has set.
            Backends::Primary => {
                ports.extend(ports_in_dns(database));
                ServiceSpec { publish_not_ready_addresses: Some(true), ..ServiceSpec::default() }
            }
            Backends::Replicas => selecting(replicas(database)),
            Backends::Members => selecting(own_pods_with(database, label::PEERS, &database.name)),
            Backends::Peers { name, port } => {
                ports.push(service_port(name, port));
                ServiceSpec {
                    cluster_ip: Some(NO_ADDRESS.into()),
                    publish_not_ready_addresses: Some(true),
                    ..selecting(objects::labels([(label::PEERS, &*database.name)]))
                }
            }
        };
        service(database, &name, ServiceSpec { ports: Some(ports), ..spec }, exposure.as_ref())
    })
}

pub fn selecting(pods: Labels) -> ServiceSpec {
    ServiceSpec { selector: Some(pods), ..ServiceSpec::default() }
}

fn own_pods_with(database: &Database, label: &str, value: &str) -> Labels {
    database.owner.labels.clone().into_iter().chain([(label.into(), value.into())]).collect()
}

fn replicas(database: &Database) -> Labels {
    own_pods_with(database, label::ROLE, "replica")
}

pub fn client_port(database: &Database) -> ServicePort {
    service_port(database.engine.scheme(), database.engine.port())
}

pub fn service(
    database: &Database,
    name: &str,
    spec: ServiceSpec,
    exposure: Option<&Exposure>,
) -> Service {
    let Exposure { kind, metadata, load_balancer_source_ranges: ranges } =
        exposure.cloned().unwrap_or_default();
    let spec = ServiceSpec {
        type_: Some(format!("{kind:?}")),
        load_balancer_source_ranges: (!ranges.is_empty()).then_some(ranges),
        ..spec
    };
    let mut service =
        Service { metadata: database.owner.metadata(name), spec: Some(spec), status: None };
    service.labels_mut().extend(metadata.labels);
    service.annotations_mut().extend(metadata.annotations);
    service
}

pub fn alias(database: &Database, alias: &Alias) -> Service {
    let (scheme, [writes, reads]) = (database.engine.scheme(), database.names().poolers());
    // By its name, the port leaves out the database's pods that run no server.
    let port = ServicePort {
        target_port: Some(IntOrString::String(scheme.into())),
        ..service_port(scheme, alias_port(database, alias))
    };
    let spec = match alias.to {
        Destination::Primary => {
            ServiceSpec { publish_not_ready_addresses: Some(true), ..ServiceSpec::default() }
        }
        Destination::Instances => selecting(database.owner.labels.clone()),
        Destination::Replicas => selecting(replicas(database)),
        Destination::Pooler => selecting(pooler::pods(database, &writes)),
        Destination::ReadPooler => selecting(pooler::pods(database, &reads)),
    };
    let cluster_ip = (alias.headless || alias.hostname.is_some()).then(|| NO_ADDRESS.into());
    service(
        database,
        &alias.name,
        ServiceSpec { ports: Some(vec![port]), cluster_ip, ..spec },
        Some(&alias.exposure),
    )
}

fn alias_port(database: &Database, alias: &Alias) -> u16 {
    alias.port.unwrap_or(database.engine.port())
}

/// It resolves to the write Service's `address`, so no cache of DNS has to follow a failover.
pub fn name_in_dns(
    database: &Database,
    alias: &Alias,
    service: &Service,
    address: &str,
) -> EndpointSlice {
    let endpoint = Endpoint {
        addresses: vec![address.into()],
        hostname: alias.hostname.clone(),
        conditions: Some(EndpointConditions { ready: Some(true), ..EndpointConditions::default() }),
        ..Endpoint::default()
    };
    let port = EndpointPort {
        name: Some(database.engine.scheme().into()),
        port: Some(alias_port(database, alias).into()),
        ..EndpointPort::default()
    };
    EndpointSlice {
        metadata: ObjectMeta {
            name: Some(alias.name.clone()),
            labels: Some(objects::labels([(SERVICE_NAME, &*alias.name), (MANAGED_BY, GROUP)])),
            owner_references: Some(vec![objects::reference_to(
                &service.api_resource(),
                &service.metadata,
            )]),
            ..ObjectMeta::default()
        },
        address_type: if address.contains(':') { "IPv6" } else { "IPv4" }.into(),
        endpoints: vec![endpoint],
        ports: Some(vec![port]),
    }
}

/// The ports that the write Service needs for the aliases that resolve to it.
fn ports_in_dns(database: &Database) -> impl Iterator<Item = ServicePort> {
    let own = database.engine.port();
    let named = database.spec.common.aliases.iter().filter(|alias| alias.hostname.is_some());
    let others = BTreeSet::from_iter(named.filter_map(|alias| alias.port))
        .into_iter()
        .filter(move |port| *port != own);
    others.map(move |port| ServicePort {
        target_port: Some(IntOrString::Int(own.into())),
        ..service_port(&format!("alias-{port}"), port)
    })
}

/// Each way to write the name of each of these Services.
pub fn names_in_dns(
    database: &Database,
    services: impl IntoIterator<Item = String>,
) -> Vec<String> {
    let suffixes = ["", ".{}", ".{}.svc", ".{}.svc.cluster.local"]
        .map(|suffix| suffix.replace("{}", &database.namespace));
    services
        .into_iter()
        .flat_map(|stem| suffixes.iter().map(move |suffix| format!("{stem}{suffix}")))
        .collect()
}
