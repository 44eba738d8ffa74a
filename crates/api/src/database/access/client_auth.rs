//! How PostgreSQL decides on a connection: the extra rules of `pg_hba.conf`, and the check of a token.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::service::{Network, is_network};

/// What every instance needs to know, and not only the primary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClientAuth {
    pub rules: Vec<HostRule>,
    /// Only a database with teams has one.
    pub tokens: Option<TokenCheck>,
}

/// The schema of a name in a rule, where a slash in front would make it a regular expression.
#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 63, "pattern" = r"^[^/\x00-\x1f\x7f][^\x00-\x1f\x7f]*$"))]
pub struct Matched(pub String);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!self.replication || !has(self.databases)",
    "message": "physical replication is of the whole server: remove databases",
}]))]
pub struct HostRule {
    /// Scram asks for the password. Md5 also takes one that is stored as MD5. Reject refuses, with or without TLS.
    #[serde(default)]
    pub method: Method,
    /// The databases that it is about. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Matched>", length(min = 1, max = 100))]
    pub databases: Vec<String>,
    /// The users that it is about. Default, unless there is memberOf: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Matched>", length(min = 1, max = 100))]
    pub users: Vec<String>,
    /// It is also about the members of these roles.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Matched>", length(min = 1, max = 100))]
    pub member_of: Vec<String>,
    /// The clients' network, such as 10.0.0.0/8. Default: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Network>")]
    pub address: Option<String>,
    /// Lets clients in without TLS too.
    #[serde(default)]
    pub plaintext: bool,
    /// It is about physical replication, such as pg_basebackup's, in place of sessions.
    #[serde(default)]
    pub replication: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    #[default]
    Scram,
    Md5,
    Reject,
}

impl HostRule {
    /// One line that the server cannot read would keep it from starting.
    pub fn check(&self) -> Result<(), String> {
        if let Some(text) = self.address.as_ref().filter(|text| !is_network(text)) {
            return Err(format!("spec.pgHba: {text:?} is not a network: write such as 10.0.0.0/8"));
        }
        let mut names = self.databases.iter().chain(&self.users).chain(&self.member_of);
        let is_odd = |name: &&String| {
            name.is_empty() || name.starts_with('/') || name.contains(char::is_control)
        };
        match names.find(is_odd) {
            Some(name) => Err(format!("spec.pgHba: no rule can name {name:?}: correct it")),
            None => Ok(()),
        }
    }
}

/// How an agent finds out whose an access token is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenCheck {
    pub source: TokenSource,
    /// The field that must hold the user's name, and the others with their values.
    pub user_field: String,
    pub required: BTreeMap<String, String>,
    /// A private authority of those servers, as PEM.
    pub authority: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TokenSource {
    Info { url: String },
    Oidc { issuer: String, audience: String },
}
