//! All the certificates of a database's instances: the content of `NAME-tls`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;

use crate::mutual::read_file;
use crate::{Identity, certificate};

const SERVER_AUTHORITIES: &str = "server-ca.crt";
const SERVER_CERTIFICATE: &str = "server.crt";
const SERVER_KEY: &str = "server.key";

#[derive(Clone, PartialEq)]
pub struct Keyring {
    /// Holdfast's own. Only its authorities vouch for an agent or a replica.
    pub own: Identity,
    /// The user's certificate and key, which clients are shown in its place.
    pub server: Option<(String, String)>,
    /// The user's authorities, which vouch for a server only.
    pub server_authorities: String,
}

impl From<Identity> for Keyring {
    fn from(own: Identity) -> Self {
        Keyring { own, server: None, server_authorities: String::new() }
    }
}

impl Keyring {
    /// The keys that its Secret may lack.
    pub const OPTIONAL: [&str; 3] = [SERVER_AUTHORITIES, SERVER_CERTIFICATE, SERVER_KEY];

    pub fn read(get: impl Fn(&str) -> Result<String>) -> Result<Self> {
        Ok(Keyring {
            server: get(SERVER_CERTIFICATE).ok().zip(get(SERVER_KEY).ok()),
            server_authorities: get(SERVER_AUTHORITIES).unwrap_or_default(),
            own: Identity::read(get)?,
        })
    }

    /// The kubelet replaces a mounted Secret by moving a link, so one version is read through that.
    pub fn from_mount(folder: &Path) -> Result<Self> {
        let version = folder.join("..data").canonicalize().unwrap_or(folder.into());
        Self::read(|name| read_file(&version, name))
    }

    pub fn entries(&self) -> BTreeMap<String, String> {
        let (certificate, key) = self.server.clone().unwrap_or_default();
        let optional = Self::OPTIONAL.map(str::to_owned).into_iter().zip([
            self.server_authorities.clone(),
            certificate,
            key,
        ]);
        let mut entries = self.own.clone().entries();
        entries.extend(optional.filter(|(_, pem)| !pem.is_empty()));
        entries
    }

    /// All of it as one text, to take a fingerprint of.
    pub fn text(&self) -> String {
        self.entries().into_iter().flat_map(<[String; 2]>::from).collect()
    }

    /// What clients are shown, and every authority that they should accept.
    pub fn served(&self) -> Identity {
        let own = || (self.own.certificate.clone(), self.own.key.clone());
        let (certificate, key) = self.server.clone().unwrap_or_else(own);
        let authority = certificate::join(&self.own.authority, &self.server_authorities);
        Identity { authority, certificate, key }
    }

    /// When the user's certificate ends, or an authority that it rests on.
    pub fn server_end(&self) -> Option<Timestamp> {
        certificate::chain_end(&self.server.as_ref()?.0, &self.server_authorities)
    }

    /// The files for a server, which has all of them whoever provides its certificate.
    pub fn files(&self) -> BTreeMap<String, String> {
        let Identity { authority, certificate, key } = self.served();
        let mut files = self.own.clone().entries();
        files.extend(Self::OPTIONAL.map(str::to_owned).into_iter().zip([
            authority,
            certificate,
            key,
        ]));
        files
    }
}
