//! A database's certificates.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::scalar::{Age, ObjectName};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServerTls {
    /// A Secret with the tls.crt and tls.key that clients are shown, and the ca.crt that signs
    /// them. It must name NAME-rw.NAMESPACE.svc. Default: Holdfast's own certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub server_secret: Option<String>,
    #[serde(flatten)]
    pub rotation: Rotation,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Rotation {
    /// When Holdfast's authority is replaced: how long clients have to read their Secret again,
    /// before the new one signs, and again before the old one is dropped. Default: 30d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlap: Option<Age>,
}

impl Rotation {
    pub fn overlap(&self) -> Result<jiff::SignedDuration, String> {
        self.overlap.as_ref().map_or(Ok(jiff::SignedDuration::from_hours(30 * 24)), Age::duration)
    }
}
