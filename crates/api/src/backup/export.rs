//! A plain snapshot of etcd in a bucket, as an EtcdBackup asks for it.

use serde::{Deserialize, Serialize};

use crate::database::etcd::External;

/// What the pod that writes one is asked to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Export {
    pub external: External,
    /// The object's key, or with an interval, what each key starts with.
    pub path: String,
    pub timeout_seconds: u32,
    pub interval_seconds: Option<u32>,
    /// How many of the periodic ones to keep. Default: all.
    pub keep: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exported {
    pub path: String,
    pub version: String,
    pub revision: u64,
}
