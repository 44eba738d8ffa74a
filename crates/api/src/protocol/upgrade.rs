//! What the operator and the agents keep of a major upgrade of PostgreSQL.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::postgres::Initdb;
use crate::protocol::Build;
use crate::protocol::record::Epoch;

/// An upgrade that has passed its check. It stands beside the record until that has its version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade {
    /// A fingerprint of what was checked.
    pub inputs: String,
    pub checked_at: Timestamp,
    pub major: u32,
    pub build: Build,
    pub stage: Stage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Checked,
    /// The pods are being replaced, and the primary of `epoch` converts its data.
    Converting {
        since: Timestamp,
        epoch: Epoch,
    },
    /// It is not tried again by itself, since each try takes writes away.
    Failed(String),
}

impl Upgrade {
    pub fn is_converting(&self) -> bool {
        matches!(self.stage, Stage::Converting { .. })
    }
}

/// What the pod is asked to do that tries an upgrade on the schema alone.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeCheck {
    /// The write Service's name in DNS.
    pub host: String,
    pub from: u32,
    pub to: u32,
    pub old_parameters: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, String>,
    pub initdb: Initdb,
    pub allow_collation_change: bool,
}

/// What data asks of an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    /// Each with a database that has it.
    pub extensions: BTreeMap<String, String>,
    pub collations: Vec<Collation>,
    /// Only a copy of an outside server brings one along, so it is never stored.
    #[serde(skip)]
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collation {
    /// `libc`, `icu` or `builtin`.
    pub provider: String,
    pub locale: String,
    /// That of the library which sorted its indexes, or empty if that tells none. With `None`, any will do.
    pub version: Option<String>,
    /// A database that uses it.
    pub database: String,
}
