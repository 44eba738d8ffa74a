//! The operator's health and metrics, and what it knows of each database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::{Router, routing};
use holdfast_api::backup::TargetKind;
use holdfast_api::condition::{self, Condition, PROGRESSING, Reason};
use holdfast_api::names::port;
use holdfast_net::metrics::{Labels, Page};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::Context;
use crate::controllers::Subject;

pub struct Metrics {
    pub leader: Gauge,
    reconciles: Family<Labels, Counter>,
    durations: Family<Labels, Histogram>,
    /// By namespace, kind and name.
    targets: Mutex<BTreeMap<[String; 3], Facts>>,
}

/// Of a database, or of another target of backups.
#[derive(Default)]
pub struct Facts {
    conditions: Vec<(String, i8)>,
    /// `None` unless it is a database.
    hibernated: Option<bool>,
    change_refused: Option<bool>,
    pub archived: Option<bool>,
    pub replicated: Option<bool>,
    /// In seconds since 1970, and 0 for never.
    last_backup: i64,
    last_drill: i64,
}

impl Facts {
    pub fn set_conditions(&mut self, conditions: &[Condition]) {
        let holds = |one: &Condition| match &*one.status {
            "True" => (one.type_.clone(), 1),
            "False" => (one.type_.clone(), 0),
            _ => (one.type_.clone(), -1),
        };
        self.conditions = conditions.iter().map(holds).collect();
        self.hibernated = Some(conditions.iter().any(|one| Reason::Hibernated.is_in(one)));
        self.change_refused =
            Some(condition::reason(conditions, PROGRESSING).is_some_and(Reason::refuses_change));
    }

    pub fn backed_up(&mut self, at: Option<&Time>) {
        self.last_backup = self.last_backup.max(at.map_or(0, |time| time.0.as_second()));
    }

    pub fn drilled(&mut self, at: Option<&Time>) {
        self.last_drill = self.last_drill.max(at.map_or(0, |time| time.0.as_second()));
    }
}

fn key(namespace: &str, kind: TargetKind, name: &str) -> [String; 3] {
    [namespace.into(), kind.to_string(), name.into()]
}

impl Metrics {
    pub fn new() -> Self {
        Metrics {
            leader: Gauge::default(),
            reconciles: Family::default(),
            durations: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.005, 2.0, 12))
            }),
            targets: Mutex::default(),
        }
    }

    pub fn count(&self, kind: &str, succeeded: bool, took: Duration) {
        let kind = ("kind", kind.to_owned());
        let result = ("result", if succeeded { "success" } else { "error" }.to_owned());
        self.durations.get_or_create(&vec![kind.clone()]).observe(took.as_secs_f64());
        self.reconciles.get_or_create(&vec![kind, result]).inc();
    }

    pub fn note(
        &self,
        namespace: &str,
        kind: TargetKind,
        name: &str,
        change: impl FnOnce(&mut Facts),
    ) {
        change(self.targets.lock().entry(key(namespace, kind, name)).or_default());
    }

    pub fn forget(&self, namespace: &str, kind: TargetKind, name: &str) {
        self.targets.lock().remove(&key(namespace, kind, name));
    }
}

fn page(Context { metrics, controllers, install, .. }: &Context) -> Page {
    let mut page = Page::new(Vec::new());
    page.add("operator_leader", "Whether this replica holds the Lease", metrics.leader.clone());
    page.add(
        "operator_reconciles",
        "Reconciliations, by kind and result",
        metrics.reconciles.clone(),
    );
    page.add(
        "operator_reconcile_duration_seconds",
        "How long they take",
        metrics.durations.clone(),
    );
    let backlog = |one: Subject| (vec![("kind", one.kind())], controllers.backlog(one) as i64);
    page.gauges(
        "operator_backlog",
        "Objects that wait their turn",
        Subject::served(&install.settings).map(backlog),
    );

    let targets = metrics.targets.lock();
    let labelled = || {
        let labels =
            |key: &[String; 3]| ["namespace", "kind", "database"].into_iter().zip(key.clone());
        targets.iter().map(move |(key, facts)| (Labels::from_iter(labels(key)), facts))
    };
    let conditions = labelled().flat_map(|(labels, facts)| {
        facts.conditions.iter().map(move |(name, holds)| {
            ([labels.clone(), vec![("condition", name.clone())]].concat(), i64::from(*holds))
        })
    });
    page.gauges("database_condition", "1 for true, 0 for false, -1 for unknown", conditions);
    let hibernated =
        labelled().filter_map(|(labels, facts)| Some((labels, facts.hibernated?.into())));
    page.gauges("database_hibernated", "Whether it is stopped on purpose", hibernated);
    let refused =
        labelled().filter_map(|(labels, facts)| Some((labels, facts.change_refused?.into())));
    page.gauges(
        "database_change_refused",
        "Whether a change to it is refused, or has failed",
        refused,
    );
    let archived = labelled().filter_map(|(labels, facts)| Some((labels, facts.archived?.into())));
    page.gauges("database_archived", "Whether its spec names a repository for the log", archived);
    let replicated =
        labelled().filter_map(|(labels, facts)| Some((labels, facts.replicated?.into())));
    page.gauges(
        "database_replicated",
        "Whether its spec has commits wait for a replica",
        replicated,
    );
    page.gauges(
        "last_backup_timestamp_seconds",
        "When the last backup completed, or 0",
        labelled().map(|(labels, facts)| (labels, facts.last_backup)),
    );
    page.gauges(
        "last_passed_drill_timestamp_seconds",
        "When a restore drill last passed, or 0",
        labelled().map(|(labels, facts)| (labels, facts.last_drill)),
    );
    page
}

pub async fn serve(context: Arc<Context>) -> Result<()> {
    let routes = Router::new()
        .route("/healthz", routing::get(async || "ok"))
        .route("/metrics", routing::get(async move || page(&context)));
    holdfast_net::serve_openly(port::PROBES, routes).await
}
