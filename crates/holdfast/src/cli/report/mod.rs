//! `holdfast report`: a support bundle.

mod redaction;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use holdfast_api::names::{CONTAINER, label};
use holdfast_operator::install::NAME;
use k8s_openapi::api::core::v1::{ConfigMap, Event, PersistentVolumeClaim, Pod, Secret, Service};
use kube::api::{ApiResource, DynamicObject, ListParams, LogParams};
use kube::core::GroupVersionKind;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::measures::Measures;
use super::session::{self, Session};
use super::{Format, explain, status};
use redaction::Secrets;

const LOG_LINES: i64 = 5000;

#[derive(clap::Args)]
pub struct Report {
    /// Where to write it [default: holdfast-report-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Also include the servers' own logs, which can quote statements and data
    #[arg(long)]
    server_logs: bool,
    /// Where the operator runs
    #[arg(long, value_name = "NAME", default_value = "holdfast-system")]
    operator_namespace: String,
}

#[derive(Default)]
struct Bundle {
    files: BTreeMap<String, String>,
    /// What could not be gathered. A report is wanted most when things are broken.
    missing: Vec<String>,
}

impl Bundle {
    fn add(&mut self, name: String, content: Result<String>) {
        match content {
            Ok(content) => drop(self.files.insert(name, content)),
            Err(error) => self.missing.push(format!("{name}: {}", explain(&error))),
        }
    }
}

impl Report {
    pub async fn run(self, session: &Session) -> Result<()> {
        session::check_name(&self.operator_namespace)?;
        let mut bundle = Bundle::default();
        let cluster =
            session.client.apiserver_version().await.context("cannot reach the cluster")?;
        let versions =
            format!("holdfast {}\nKubernetes {}\n", env!("CARGO_PKG_VERSION"), cluster.git_version);
        bundle.add("versions.txt".into(), Ok(versions));

        let (every, ours) = (ListParams::default(), ListParams::default().labels(label::KIND));
        let own_kinds = holdfast_api::crds()
            .into_iter()
            .filter(|crd| crd.spec.scope == "Namespaced")
            .map(|crd| {
                let kind = GroupVersionKind::gvk(holdfast_api::GROUP, "v1", &crd.spec.names.kind);
                (ApiResource::from_gvk_with_plural(&kind, &crd.spec.names.plural), &every)
            });
        let children = [
            (ApiResource::erase::<Pod>(&()), &ours),
            (ApiResource::erase::<PersistentVolumeClaim>(&()), &ours),
            (ApiResource::erase::<Service>(&()), &ours),
            (ApiResource::erase::<ConfigMap>(&()), &ours),
            (ApiResource::erase::<Event>(&()), &every),
        ];
        for (kind, selection) in own_kinds.chain(children) {
            bundle.add(format!("{}.json", kind.plural), objects(session, &kind, selection).await);
        }
        for database in session.databases().await.unwrap_or_default() {
            let name = format!("status/{}.txt", database.object.name_any());
            bundle.add(name, status::render(session, Format::Text, &database).await);
            for instance in database.status.instances {
                let metrics = Measures::of(session, &instance.name).await.0;
                bundle.add(format!("metrics/{}.txt", instance.name), Ok(metrics));
            }
        }
        self.add_logs(&mut bundle, session.api(), &ours, "logs", None).await;
        let operators = ListParams::default().labels(&format!("app.kubernetes.io/name={NAME}"));
        let home = Api::namespaced(session.client.clone(), &self.operator_namespace);
        self.add_logs(&mut bundle, home, &operators, "operator", Some(&session.namespace)).await;

        let secrets =
            session.api::<Secret>().list(&every).await.map(|list| Secrets::of(&list.items));
        let secrets = secrets.unwrap_or_else(|error| {
            let why = explain(&error.into());
            bundle.missing.push(format!("the check for the values of Secrets: {why}"));
            Secrets::default()
        });
        self.write(session, bundle, &secrets)
    }

    /// With `about`, only what concerns that namespace, or none.
    async fn add_logs(
        &self,
        bundle: &mut Bundle,
        pods: Api<Pod>,
        selection: &ListParams,
        folder: &str,
        about: Option<&str>,
    ) {
        let found = match pods.list(selection).await {
            Ok(found) => found.items,
            Err(error) => return bundle.add(folder.into(), Err(error.into())),
        };
        let is_wanted = |line: &&str| match serde_json::from_str::<Value>(line) {
            Ok(entry) if entry["timestamp"].is_string() => about
                .zip(entry["namespace"].as_str())
                .is_none_or(|(own, its)| own == its || its.is_empty()),
            _ => self.server_logs || line.starts_with("error: "),
        };
        for pod in found {
            let name = pod.name_any();
            let container = pod.spec.iter().flat_map(|spec| &spec.containers).next();
            let container = container.map_or(CONTAINER, |first| &first.name);
            let mut statuses =
                pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
            let has_restarted = statuses.any(|one| one.name == container && one.restart_count > 0);
            for previous in [false].into_iter().chain(has_restarted.then_some(true)) {
                let container = Some(container.into());
                let params = LogParams {
                    container,
                    previous,
                    tail_lines: Some(LOG_LINES),
                    ..LogParams::default()
                };
                let log = pods.logs(&name, &params).await;
                let log = log.map(|log| {
                    log.lines().filter(is_wanted).flat_map(|line| [line, "\n"]).collect()
                });
                let run = if previous { ".previous" } else { "" };
                bundle.add(format!("{folder}/{name}{run}.log"), log.map_err(Into::into));
            }
        }
    }

    fn write(&self, session: &Session, mut bundle: Bundle, secrets: &Secrets) -> Result<()> {
        let now = jiff::Timestamp::now();
        let stem = now.strftime("holdfast-report-%Y%m%d-%H%M%S").to_string();
        let path = self.file.clone().unwrap_or(format!("{stem}.tar.gz").into());
        let file = File::create_new(&path)
            .with_context(|| format!("cannot create {}: name another --file", path.display()))?;
        if !bundle.missing.is_empty() {
            bundle.files.insert("missing.txt".into(), bundle.missing.join("\n") + "\n");
        }
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        for (name, content) in &bundle.files {
            let (content, mut header) = (secrets.remove_from(content), tar::Header::new_gnu());
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(now.as_second().unsigned_abs());
            archive.append_data(&mut header, format!("{stem}/{name}"), content.as_bytes())?;
        }
        archive.into_inner()?.finish()?;
        let mut text = format!("Wrote {} files to {}.", bundle.files.len(), path.display());
        text.extend(
            bundle.missing.iter().map(|why| format!("\nLeft out {}", status::one_line(why))),
        );
        session.format.print(&json!({"file": path, "missing": bundle.missing}), &text)
    }
}

async fn objects(session: &Session, kind: &ApiResource, selection: &ListParams) -> Result<String> {
    let api =
        Api::<DynamicObject>::namespaced_with(session.client.clone(), &session.namespace, kind);
    let mut all = json!(api.list(selection).await?.items);
    redaction::clean(&mut all);
    Ok(serde_json::to_string_pretty(&all)?)
}
