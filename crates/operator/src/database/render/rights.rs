//! What a database's agents may do, and which of its pods may be evicted.

use std::collections::BTreeSet;

use holdfast_api::backup::repository::Location;
use holdfast_api::names::label;
use holdfast_api::protocol::{Bootstrap, Config};
use holdfast_engine::Backends;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::database::spec::Database;
use crate::render::rights::{self, only, rule};

pub fn account(database: &Database, name: &str) -> ServiceAccount {
    ServiceAccount { metadata: database.owner.metadata(name), ..ServiceAccount::default() }
}

/// The database's superuser can read the agent's token, so every right names its object.
pub fn of_agents(database: &Database, config: &Config) -> (Role, RoleBinding) {
    let names = database.names();
    let mut secrets =
        BTreeSet::from_iter(config.roster.logins.iter().map(|login| login.secret.clone()));
    secrets.insert(names.tls_secret());
    secrets.extend(config.backups.iter().flat_map(|task| task.repository.secrets()));
    secrets.extend(
        config.archive.iter().flat_map(|task| &task.repository).flat_map(Location::secrets),
    );
    secrets.extend(config.standby.iter().flat_map(|task| task.source.secrets()));
    for bootstrap in config.bootstrap.iter().chain(&config.shared_bootstrap) {
        if let Bootstrap::Restore { repository: Some(repository), .. } = bootstrap {
            secrets.extend(repository.secrets());
        }
    }
    let routed =
        database.services().into_iter().filter(|(_, backends)| *backends == Backends::Primary);
    let routes = Vec::from_iter(routed.map(|(name, _)| name).chain(config.routes.clone()));
    let rules = [
        only(&[names.config()], rule("", &["configmaps"], &["get", "list", "watch"])),
        only(&[names.record()], rule("", &["configmaps"], &["get", "list", "watch", "patch"])),
        only(&routes, rule("", &["services"], &["get", "list", "watch", "patch"])),
        only(&Vec::from_iter(secrets), rule("", &["secrets"], &["get"])),
    ];
    let account = rights::account(database.claim_names().0, None);
    rights::grant(
        database.owner.metadata(&database.name),
        account,
        rules.into_iter().flatten().collect(),
    )
}

/// Any one instance may be evicted, the primary too: it hands over as it goes.
pub fn budget(database: &Database, instances: usize) -> PodDisruptionBudget {
    let mut budget =
        crate::render::budget(database.owner.metadata(&database.name), &database.owner.labels);
    let spec = budget.spec.get_or_insert_default();
    let others = instances.saturating_sub(1).try_into().unwrap_or(i32::MAX);
    (spec.min_available, spec.max_unavailable) = (Some(IntOrString::Int(others)), None);
    // A pod that checks an upgrade has the database's labels too.
    let is_instance = LabelSelectorRequirement {
        key: label::INSTANCE.into(),
        operator: "Exists".into(),
        values: None,
    };
    spec.selector.get_or_insert_default().match_expressions = Some(vec![is_instance]);
    budget
}
