//! What a pooler's pods are to the API server and to the instances: an identity that can only pool.

use std::collections::BTreeMap;

use anyhow::Result;
use holdfast_api::database::access::postgres::POOLER;
use holdfast_api::database::alias::Destination;
use holdfast_api::names::Names;
use holdfast_net::{Keyring, certificate};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::api::DynamicObject;
use serde_json::json;

use super::Wanted;
use crate::database::certificates::{self, Certificates};
use crate::database::supporting;
use crate::kube_api::{Namespace, resource};
use crate::objects::secret_entries;

impl Wanted<'_> {
    /// Its account, its Role and the binding. It reads where the instances are, and its own two Secrets.
    pub(super) fn rights(&self) -> [DynamicObject; 3] {
        let (database, name, names) = (self.database, &self.name, self.database.names());
        let secrets = vec![Names(name).tls_secret(), names.login_secret(POOLER)];
        let rules = vec![
            supporting::rule(
                "configmaps",
                vec![names.config(), names.record()],
                &["get", "list", "watch"],
            ),
            supporting::rule("secrets", secrets, &["get"]),
        ];
        let [role, binding] = supporting::grant(database, name, name, rules);
        [database.owner.object(&resource::<ServiceAccount>(), name, json!({})), role, binding]
    }

    /// Its Secret. The certificate names no instance and no role that signs in by one, so it gets
    /// the instances' offers and serves clients, and nothing else.
    pub(super) fn keys(
        &self,
        namespace: Namespace<'_>,
        certificates: &Certificates,
        live: Option<&DynamicObject>,
    ) -> Result<DynamicObject> {
        let to = if self.is_for_reads { Destination::ReadPooler } else { Destination::Pooler };
        let aliases = self.database.spec.aliases.iter().filter(|alias| alias.to == to);
        let services = aliases.map(|alias| alias.name.clone()).chain([self.name.clone()]);
        let mut hosts = certificates::names_in_dns(namespace, services);
        hosts.retain(|host| host != holdfast_net::INTERNAL_NAME);

        let mut stored = live.map(secret_entries).transpose()?.unwrap_or_default();
        let lacks_a_name = |pem: &String| !certificate::names_all(pem, &hosts);
        if stored.get("tls.crt").is_some_and(lacks_a_name) {
            stored.clear();
        }
        let own =
            certificates.in_step(&stored, |authority| authority.issue_only_for(POOLER, &hosts))?;
        let entries = Keyring { own, ..certificates.keys.clone() }.entries().into_iter();
        let data = BTreeMap::from_iter(entries.map(|(key, pem)| (key, ByteString(pem.into()))));
        let name = Names(&self.name).tls_secret();
        Ok(self.database.owner.object(&resource::<Secret>(), &name, json!({"data": data})))
    }
}
