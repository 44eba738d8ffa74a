//! A Repository, as whatever uses it sees it.

use holdfast_api::backup::repository::Location;
use holdfast_api::backup::retention::Scope;
use holdfast_api::condition::{self, READY, Reason, Verdict};
use holdfast_api::{Repository, fingerprint};
use serde_json::json;

#[derive(Clone, Debug)]
pub struct Known {
    pub location: Location,
    /// Changes with its settings and its Secrets.
    pub revision: Option<String>,
    /// Follows its name in a sentence.
    why_not_ready: Option<String>,
}

impl From<Repository> for Known {
    fn from(Repository { metadata, spec, status }: Repository) -> Self {
        let status = status.unwrap_or_default();
        let ready = condition::find(&status.conditions, READY);
        let why_not_ready =
            match ready.filter(|ready| ready.observed_generation == metadata.generation) {
                Some(ready) if ready.status == "True" => None,
                Some(ready) => Some(format!("is not ready: {}", ready.message)),
                None => Some("has not been checked yet".into()),
            };
        let location = Location { name: metadata.name.unwrap_or_default(), spec };
        Known { location, revision: status.checked, why_not_ready }
    }
}

impl Known {
    /// A pod that prunes is stopped when this changes. New backups do not change it, or a pod that
    /// takes longer than they do would never finish.
    pub fn pruning_inputs(&self, lineage: &str, scope: &Scope) -> String {
        let asked = match scope {
            Scope::Expired(rules) => json!(rules.policies),
            Scope::Backup(id) => json!(id),
        };
        fingerprint(json!([self.location, self.revision, lineage, asked]).to_string())
    }
}

/// The Repository `name`, once it is ready.
pub fn ready<'a>(name: &str, known: Option<&'a Known>) -> Result<&'a Known, Verdict> {
    let waiting = |why: &str| {
        Verdict::no(Reason::WaitingForRepository, format!("the Repository {name} {why}"))
    };
    let known = known.ok_or_else(|| waiting("does not exist"))?;
    known.why_not_ready.as_ref().map_or(Ok(known), |why| Err(waiting(why)))
}
