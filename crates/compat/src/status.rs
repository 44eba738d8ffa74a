//! The status of an older manifest, in its own shape, from that of the resource that it became.

use holdfast_api::condition::{
    self, AVAILABLE, COMPLETED, Condition, FOLLOWING, HEALTHY, PROGRESSING, READY, Reason, Verdict,
};
use holdfast_api::database::DatabaseStatus;
use holdfast_api::names::Names;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::draft::name_of;
use crate::kinds::OlderKind;
use crate::{Translation, Weight};

/// Holdfast acts on the manifest as it is now.
pub const SERVED: &str = "Served";
/// No field is left out.
pub const HONOURED: &str = "Honoured";
pub const BACKED_UP: &str = "BackedUp";

/// The reasons for which a database that has never run will not, until someone acts.
const FAILURES: [Reason; 8] = [
    Reason::ApplyFailed,
    Reason::CreationFailed,
    Reason::DataInRepository,
    Reason::InvalidSpec,
    Reason::NameTaken,
    Reason::RepositoryUnreadable,
    Reason::RestoreRefused,
    Reason::SourceUnusable,
];

pub struct Outcome<'a> {
    pub kind: OlderKind,
    pub manifest: &'a Value,
    pub translation: &'a Translation,
    pub served: Verdict,
    /// The resource that it became, as that is now.
    pub native: Option<&'a Value>,
    pub now: Timestamp,
}

/// An older operator's own may lack what ours have, and are then not ours to keep.
pub fn conditions_in(status: &Value) -> Vec<Condition> {
    let all = status["conditions"].as_array().into_iter().flatten();
    all.filter_map(|one| serde_json::from_value(one.clone()).ok()).collect()
}

/// A refusal is told in the same fields as a failure, and ends once the manifest is corrected.
fn is_refused(status: &Value) -> bool {
    condition::reason(&conditions_in(status), SERVED) == Some(Reason::Refused)
}

/// Whether a run that must not be repeated has begun or ended, under either operator.
pub fn is_spent(kind: OlderKind, status: &Value) -> bool {
    let is_set = |field: &str| status[field].as_str().is_some_and(|text| !text.is_empty());
    let has_ended = |field| status["succeeded"] == true || is_set(field) && !is_refused(status);
    match kind {
        OlderKind::MySQLBackupInstance => is_set("phase") && status["phase"] != "Scheduled",
        OlderKind::EtcdRestore => has_ended("reason"),
        OlderKind::EtcdBackup => has_ended("Reason"),
        _ => false,
    }
}

/// The status of a manifest that is no longer served, with nothing that would go stale.
pub fn released(manifest: &Value, served: Verdict, now: Timestamp) -> Value {
    let mut status = Value::Object(manifest["status"].as_object().cloned().unwrap_or_default());
    // Without its condition, a refusal would look like a run that has failed.
    if is_refused(&status) {
        status
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|name, _| !name.eq_ignore_ascii_case("reason")));
    }
    status["conditions"] = json!([served.to_condition(SERVED, &[], None, now)]);
    status
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Creating,
    CreationFailed,
    Running,
    Changing,
    Down,
}

impl Outcome<'_> {
    fn before(&self) -> &Value {
        &self.manifest["status"]
    }

    fn condition(&self, name: &str, verdict: &Verdict) -> Condition {
        verdict.to_condition(name, &conditions_in(self.before()), None, self.now)
    }

    fn native_status(&self) -> &Value {
        self.native.map_or(&Value::Null, |native| &native["status"])
    }

    /// A condition of the native resource, under another name.
    fn borrowed(&self, name: &str, renamed: &str) -> Option<Condition> {
        let found = condition::find(&conditions_in(self.native_status()), name)?.clone();
        Some(Condition { type_: renamed.into(), observed_generation: None, ..found })
    }

    /// Whether the last status had such a one, which only Holdfast writes.
    fn borrowed_before(&self, name: &str) -> bool {
        condition::find(&conditions_in(self.before()), name).is_some()
    }

    fn own_conditions(&self) -> Vec<Condition> {
        let of = |weight| self.translation.of_weight(weight);
        let changed = of(Weight::Changed).map(|fields| format!("Changed in meaning: {fields}"));
        let honoured = match of(Weight::Refused)
            .into_iter()
            .chain(of(Weight::LeftOut))
            .reduce(|all, more| all + "; " + &more)
        {
            Some(fields) => Verdict::no(
                Reason::FieldsLeftOut,
                fields + &changed.map_or(String::new(), |more| format!(". {more}")),
            ),
            None if let Some(changed) = changed => Verdict::yes(Reason::FieldsChanged, changed),
            None => Verdict::yes(Reason::Honoured, "every field means what it did"),
        };
        let mut conditions =
            vec![self.condition(SERVED, &self.served), self.condition(HONOURED, &honoured)];
        conditions.extend(
            of(Weight::Unprotected)
                .map(|why| self.condition(BACKED_UP, &Verdict::no(Reason::NoBackups, why))),
        );
        conditions
    }

    /// Fields that it does not know stay as they are.
    pub fn status(&self) -> Value {
        let mut status = Value::Object(self.before().as_object().cloned().unwrap_or_default());
        let mut conditions = self.own_conditions();
        let (fields, borrowed): (_, &[&str]) = match self.kind {
            // What that says of its own objects stands.
            _ if self.served.reason == Reason::OlderOperator => (json!({}), &[]),
            OlderKind::EtcdCluster => (self.etcd(&mut conditions), &[HEALTHY, PROGRESSING]),
            OlderKind::Postgresql => (self.zalando(), &[READY, HEALTHY, FOLLOWING, PROGRESSING]),
            OlderKind::MySQLCluster => (json!({}), &[READY, HEALTHY, PROGRESSING]),
            OlderKind::MySQLBackupSchedule => (json!({}), &[READY]),
            OlderKind::MySQLBackupInstance => (self.instance(), &[COMPLETED, condition::VERIFIED]),
            OlderKind::EtcdRestore => (self.restore(), &[COMPLETED]),
            OlderKind::CSISnapshotController => (self.snapshot_controller(&mut conditions), &[]),
            OlderKind::EtcdBackup
                if self.served.reason == Reason::Refused && self.before()["succeeded"] != true =>
            {
                (json!({"succeeded": false, "Reason": self.served.message}), &[])
            }
            OlderKind::EtcdBackup | OlderKind::PostgresTeam => (json!({}), &[]),
        };
        conditions.extend(borrowed.iter().filter_map(|name| self.borrowed(name, name)));
        let mut conditions = Vec::from_iter(conditions.iter().map(|one| json!(one)));
        let theirs = self.before()["conditions"]
            .as_array()
            .filter(|_| self.served.reason == Reason::OlderOperator);
        let is_ours =
            |one: &Value| [SERVED, HONOURED, BACKED_UP].iter().any(|name| one["type"] == *name);
        conditions.extend(theirs.into_iter().flatten().filter(|one| !is_ours(one)).cloned());
        for (name, value) in fields.as_object().into_iter().flatten() {
            status[name] = value.clone();
        }
        status["conditions"] = json!(conditions);
        status
    }

    fn is_current(&self) -> bool {
        self.native.is_some_and(|native| {
            native["status"]["observedGeneration"] == native["metadata"]["generation"]
        })
    }

    fn database(&self) -> DatabaseStatus {
        serde_json::from_value(self.native_status().clone()).unwrap_or_default()
    }

    /// The database runs on, but not as its spec now says.
    fn is_held_back(&self) -> bool {
        use Reason::*;
        matches!(
            condition::reason(&self.database().conditions, PROGRESSING),
            Some(
                ApplyFailed
                    | CertificateRefused
                    | ParametersRefused
                    | PodRefused
                    | SourceRefused
                    | UpgradeFailed
                    | UpgradeRefused
                    | VersionRefused
                    | RestoreRefused
                    | CreationFailed
            )
        )
    }

    /// `has_run` is what the last status said.
    fn stage(&self, has_run: bool) -> Stage {
        let DatabaseStatus { conditions, primary, standby, .. } = self.database();
        let is = |name| condition::is_true(&conditions, name);
        let reason = condition::reason(&conditions, READY);
        let is_resting = is(FOLLOWING) || reason == Some(Reason::Hibernated);
        let is_changing = is(PROGRESSING) || !self.is_current();
        match has_run && (primary.is_some() || standby.is_some()) {
            true if is_changing => Stage::Changing,
            true if is(READY) || is_resting => Stage::Running,
            true => Stage::Down,
            false if (is(HEALTHY) || is_resting) && !is_changing => Stage::Running,
            false
                if reason.is_some_and(|reason| FAILURES.contains(&reason))
                    || !self.served.holds =>
            {
                Stage::CreationFailed
            }
            false => Stage::Creating,
        }
    }

    fn zalando(&self) -> Value {
        const FIELD: &str = "PostgresClusterStatus";
        let has_run = ["Running", "Updating", "UpdateFailed", "SyncFailed"]
            .iter()
            .any(|state| self.before()[FIELD] == *state);
        let state = match self.stage(has_run) {
            _ if self.served.reason == Reason::Refused && self.native.is_none() => "Invalid",
            Stage::CreationFailed => "CreateFailed",
            _ if !self.served.holds => "UpdateFailed",
            Stage::Running if has_run && self.is_held_back() => "UpdateFailed",
            Stage::Creating => "Creating",
            Stage::Running => "Running",
            Stage::Changing => "Updating",
            Stage::Down => "SyncFailed",
        };
        json!({FIELD: state})
    }

    fn etcd(&self, conditions: &mut Vec<Condition>) -> Value {
        let (stage, database) = (self.stage(self.before()["phase"] == "Running"), self.database());
        let spec = self.native.map_or(&Value::Null, |native| &native["spec"]);
        let current = match stage {
            Stage::Running
                if self
                    .borrowed(PROGRESSING, "")
                    .is_some_and(|one| !Reason::WaitingForWindow.is_in(&one))
                    && !self.is_held_back() =>
            {
                &spec["version"]
            }
            _ => &self.before()["currentVersion"],
        };
        let is_upgrading = current.as_str().is_some_and(|version| !version.is_empty())
            && *current != spec["version"];
        let is_scaling = stage == Stage::Changing
            && spec["instances"] != json!(database.ready_instances)
            && !is_upgrading;
        conditions.extend(self.borrowed(READY, AVAILABLE));
        for (name, holds) in [("Upgrading", is_upgrading), ("Scaling", is_scaling)] {
            conditions.extend(self.borrowed(PROGRESSING, name).filter(|_| holds));
        }
        let members = |ready: bool| {
            Vec::from_iter(
                database.instances.iter().filter(|one| one.ready == ready).map(|one| &one.name),
            )
        };
        let reason = match stage {
            _ if !self.served.holds => self.served.message.clone(),
            Stage::CreationFailed | Stage::Down => {
                self.borrowed(READY, "").map(|ready| ready.message).unwrap_or_default()
            }
            _ => String::new(),
        };
        json!({
            "phase": match stage {
                Stage::Creating => "Creating",
                Stage::CreationFailed => "Failed",
                _ => "Running",
            },
            "reason": reason,
            "controlPaused": spec["paused"] == true,
            "size": database.instances.len(),
            "serviceName": Names(name_of(self.manifest)).client_service(),
            "clientPort": 2379,
            "members": {"ready": members(true), "unready": members(false)},
            "currentVersion": current.as_str().unwrap_or_default(),
            "targetVersion": spec["version"].as_str().filter(|_| is_upgrading).unwrap_or_default(),
        })
    }

    fn instance(&self) -> Value {
        match self.native_status()["phase"].as_str() {
            None if self.before()["phase"] == "Started" && self.borrowed_before(COMPLETED) => {
                json!({"phase": "Failed"})
            }
            None if is_spent(self.kind, self.before()) => json!({}),
            None | Some("Pending") => json!({"phase": "Scheduled"}),
            Some("Running") => json!({"phase": "Started"}),
            Some(phase) => json!({"phase": phase}),
        }
    }

    fn restore(&self) -> Value {
        let (succeeded, reason) = match self.native_status()["phase"].as_str() {
            _ if is_spent(self.kind, self.before()) => return json!({}),
            Some("Completed") => (true, String::new()),
            Some("Failed") => {
                (false, self.borrowed(COMPLETED, "").map(|one| one.message).unwrap_or_default())
            }
            _ if self.served.reason == Reason::Refused => (false, self.served.message.clone()),
            _ => (false, String::new()),
        };
        json!({"succeeded": succeeded, "reason": reason})
    }

    fn snapshot_controller(&self, conditions: &mut Vec<Condition>) -> Value {
        for name in [AVAILABLE, PROGRESSING, condition::DEGRADED, condition::UPGRADEABLE] {
            let renamed = format!("{}{name}", self.kind.name());
            let trouble = (name == condition::DEGRADED && !self.served.holds)
                .then(|| Verdict { holds: true, ..self.served.clone() });
            conditions.extend(
                trouble
                    .map(|verdict| self.condition(&renamed, &verdict))
                    .or(self.borrowed(name, &renamed)),
            );
        }
        let (status, mut fields) = (self.native_status(), json!({}));
        fields["readyReplicas"] = json!(status["readyReplicas"].as_u64().unwrap_or(0));
        if self.is_current() {
            fields["observedGeneration"] = self.manifest["metadata"]["generation"].clone();
        }
        fields
    }
}
