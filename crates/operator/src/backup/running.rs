//! Which Backups may be running. To list those for each look at a database, an API server can have to
//! read every Backup of the namespace.
//!
//! Only the leader starts one, so after one list for each namespace it knows them all.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::Phase;
use kube::ResourceExt;
use kube::api::ListParams;
use parking_lot::Mutex;

use crate::kube_api::{Namespace, parse, resource};

#[derive(Default)]
pub struct Running {
    /// The Backups' names, by their namespace and their target's name.
    names: Mutex<BTreeMap<(String, String), BTreeSet<String>>>,
    listed: tokio::sync::Mutex<HashSet<String>>,
}

impl Running {
    /// Call it before the status says so.
    pub fn add(&self, namespace: &str, backup: &Backup) {
        let target = (namespace.to_owned(), backup.spec.target.name.clone());
        self.names.lock().entry(target).or_default().insert(backup.name_any());
    }

    /// For one that was read as finished, or as gone.
    pub fn remove(&self, namespace: &str, name: &str) {
        self.names.lock().retain(|(its_namespace, _), names| {
            names.retain(|one| its_namespace != namespace || one != name);
            !names.is_empty()
        });
    }

    /// As the API server has them now.
    pub async fn of(&self, namespace: Namespace<'_>, target: &str) -> Result<Vec<Backup>> {
        let mut listed = self.listed.lock().await;
        if !listed.contains(namespace.name) {
            let selection = ListParams::default().fields("status.phase=Running");
            for backup in namespace.list_as::<Backup>(&selection).await? {
                self.add(namespace.name, &backup);
            }
            listed.insert(namespace.name.into());
        }
        drop(listed);

        let names = self.names.lock().get(&(namespace.name.into(), target.into())).cloned();
        let mut found = Vec::new();
        for name in names.unwrap_or_default() {
            let object = namespace.get(&resource::<Backup>(), &name).await?;
            found.extend(
                object
                    .iter()
                    .flat_map(parse::<Backup>)
                    .filter(|backup| is_running(backup) && backup.spec.target.name == target),
            );
        }
        Ok(found)
    }
}

fn is_running(backup: &Backup) -> bool {
    backup.status.as_ref().is_some_and(|status| status.phase == Phase::Running)
}
