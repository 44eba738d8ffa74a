//! What to keep in a repository, and how a pod is asked to remove the rest.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::restore::Address;
use crate::protocol::record::Epoch;
use crate::scalar::Age;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.count) || has(self.window)",
    "message": "say what to keep: set count, window or both, or remove retention to keep everything",
}]))]
pub struct Retention {
    /// Keep this many of the schedule's latest good backups. Without a window, also keep the log
    /// since the oldest of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10000))]
    pub count: Option<u16>,
    /// Keep the backups and the log that restore any moment of this long a past, such as 14d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Age>,
}

impl Retention {
    pub fn policy(&self) -> Result<Policy, String> {
        let window = self.window.as_ref().map(Age::duration).transpose()?;
        Ok(Policy { count: self.count, window })
    }
}

/// A [`Retention`], checked. With neither field it keeps everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub count: Option<u16>,
    pub window: Option<SignedDuration>,
}

/// A request to remove backups of one database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pruning {
    pub database: Address,
    pub lineage: String,
    /// The database's present one, which a listing may leave out.
    pub epoch: Epoch,
    /// What the Backup objects stand for, as lineage and ID. A listing may leave them out.
    pub known: BTreeSet<(String, String)>,
    pub scope: Scope,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Expired(Rules),
    /// The backup with this ID, unless another builds on it.
    Backup(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    /// Backups that finish later are left alone, since the sets below cannot know of them.
    pub now: Timestamp,
    /// By the name of each schedule that backs this database up to this repository.
    pub policies: BTreeMap<String, Policy>,
    /// The same for those that take logical backups, which have no bearing on the log.
    #[serde(default)]
    pub dump_policies: BTreeMap<String, Policy>,
    /// The IDs of backups to keep whatever their age.
    pub pinned: BTreeSet<String>,
    /// Those whose drill is still to come, and will replay the log after them.
    #[serde(default)]
    pub awaiting_drill: BTreeSet<String>,
    /// Those whose drill is still to come or has failed, and those that go with their Backup.
    /// Neither they nor those that build on them stand in for another.
    pub doubtful: BTreeSet<String>,
    /// By lineage: the offset from which the schedules' volume snapshots need its log.
    #[serde(default)]
    pub snapshots_need: BTreeMap<String, u64>,
}

/// What came of a [`Pruning`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pruned {
    pub backups: usize,
    pub leftovers: usize,
    pub chunks: usize,
    /// The IDs of some or all of the known backups that are no longer stored.
    pub gone: Vec<String>,
}
