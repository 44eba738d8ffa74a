//! `holdfast install`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_operator::Settings;
use holdfast_operator::install::{self, NAME, resource_of};
use holdfast_plan::kubernetes::{deployment_problem, is_deleted, is_rolled_out, pod};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::Global;
use super::session::{self, Session};
use super::wait::{self, Check};

/// The first release in which a CRD's fields can select objects, without a feature gate.
const OLDEST_MINOR: u32 = 32;

#[derive(clap::Args)]
pub struct Install {
    /// The operator's image, as the cluster's nodes can pull it
    #[arg(long, value_name = "REF")]
    image: String,
    /// Print the manifests, and contact no cluster
    #[arg(long)]
    dry_run: bool,
    /// Leave the CRDs to someone else
    #[arg(long)]
    skip_crds: bool,
    /// How many operators to run. One leads, and the others stand by
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    replicas: u8,
    /// How long to wait for the operator to run
    #[arg(long, default_value = "5m", value_parser = wait::parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    settings: Settings,
}

impl Install {
    pub async fn run(self, global: &Global) -> Result<()> {
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "._-/:@[]".contains(letter);
        ensure!(
            !self.image.is_empty() && self.image.chars().all(plain),
            "--image must look like registry.example.com/holdfast:1.0"
        );
        let namespace = global.namespace.as_deref().unwrap_or("holdfast-system");
        session::check_name(namespace)?;
        let crds = install::crds();
        let operator = install::operator(&install::Options {
            image: &self.image,
            namespace,
            replicas: self.replicas,
            settings: &self.settings,
        })?;
        let objects: Vec<_> = crds.iter().filter(|_| !self.skip_crds).chain(&operator).collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        if self.dry_run {
            let documents: Result<Vec<_>, _> =
                objects.iter().map(serde_saphyr::to_string).collect();
            return global.output.print(&list, &documents?.join("---\n"));
        }

        let session = Session::open(global).await?;
        let version =
            session.client.apiserver_version().await.context("cannot reach the cluster")?;
        let recent = version
            .minor
            .trim_end_matches('+')
            .parse()
            .is_ok_and(|minor: u32| minor >= OLDEST_MINOR);
        ensure!(
            recent,
            "Holdfast needs Kubernetes 1.{OLDEST_MINOR} or later, and this cluster runs {}",
            version.git_version
        );

        if let Some(selector) = &self.settings.older.serve_selector {
            let trial = ListParams::default().labels(selector).limit(1);
            let pods = Api::<Pod>::namespaced(session.client.clone(), namespace);
            pods.list_metadata(&trial).await.context("cannot use --serve-selector")?;
        }

        for crd in &crds {
            if !self.skip_crds {
                apply(&session, crd).await?;
            }
            wait::until(self.timeout, async || established(&session, crd).await).await?;
        }
        for object in &operator {
            apply(&session, object).await?;
        }
        if self.settings.is_confined() {
            revoke_cluster_wide(&session, namespace).await?;
        }
        wait::until(self.timeout, async || rolled_out(&session, namespace).await).await?;
        global.output.print(&list, &format!("Holdfast is running in the namespace {namespace}."))
    }
}

fn api(session: &Session, object: &DynamicObject) -> Api<DynamicObject> {
    let (client, resource) = (session.client.clone(), resource_of(object));
    match object.namespace() {
        Some(namespace) => Api::namespaced_with(client, &namespace, &resource),
        None => Api::all_with(client, &resource),
    }
}

async fn apply(session: &Session, object: &DynamicObject) -> Result<()> {
    let (name, params) = (object.name_any(), PatchParams::apply("holdfast-install").force());
    let kind = resource_of(object).kind;
    let applied = api(session, object).patch(&name, &params, &Patch::Apply(object)).await;
    applied.map(drop).with_context(|| format!("cannot apply the {kind} {name}"))
}

/// Takes away what an earlier install in this namespace was given.
async fn revoke_cluster_wide(session: &Session, namespace: &str) -> Result<()> {
    let bindings = Api::<ClusterRoleBinding>::all(session.client.clone());
    let subjects = bindings.get_opt(NAME).await?.and_then(|binding| binding.subjects);
    if subjects.iter().flatten().any(|subject| subject.namespace.as_deref() == Some(namespace)) {
        bindings.delete_opt(NAME, &DeleteParams::default()).await?;
    }
    Ok(())
}

async fn established(session: &Session, crd: &DynamicObject) -> Result<Check<()>> {
    let name = crd.name_any();
    let live = api(session, crd).get_opt(&name).await?;
    let live = live.with_context(|| {
        format!("the CRD {name} is missing: install it first, or leave out --skip-crds")
    })?;
    Ok(match install::is_established(&live) {
        true => Check::Done(()),
        false => Check::Waiting(format!("waiting for the CRD {name}")),
    })
}

async fn rolled_out(session: &Session, namespace: &str) -> Result<Check<()>> {
    let live = Api::<Deployment>::namespaced(session.client.clone(), namespace).get(NAME).await?;
    let pods = Api::<Pod>::namespaced(session.client.clone(), namespace);
    let pods = pods
        .list(&ListParams::default().labels(&format!("app.kubernetes.io/name={NAME}")))
        .await?
        .items;
    // An old pod that is still ready may still be the leader.
    let outgoing = |one: &Pod| is_deleted(one) && pod::is_ready(one);
    let done = is_rolled_out(&live) && !pods.iter().any(outgoing);
    let problem = deployment_problem(&live, &pods).map_or(String::new(), |why| format!(": {why}"));
    Ok(if done {
        Check::Done(())
    } else {
        Check::Waiting(format!("waiting for the operator's pod{problem}"))
    })
}
