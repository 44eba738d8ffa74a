//! The lab cluster's certificates and kubeconfig.

use anyhow::Result;

use super::network::HUB;
use super::{kubeconfig, state_dir};
use crate::cmd;
use crate::shell::Run;

pub fn create() -> Result<()> {
    certificate("ca", "/CN=holdfast-lab", None)?;
    let server_names = format!("IP:{HUB},IP:10.96.0.1,DNS:kubernetes.default.svc");
    certificate("server", "/CN=apiserver", Some(&server_names))?;
    certificate("admin", "/O=system:masters/CN=admin", Some("DNS:admin"))?;
    cmd!("openssl", "genrsa", "-out", "accounts.key", "2048").current_dir(state_dir()).run()?;

    let file = |name: &str| state_dir().join(name);
    let config = serde_json::json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "clusters": [{"name": "lab", "cluster": {
            "server": format!("https://{HUB}:6443"), "certificate-authority": file("ca.crt"),
        }}],
        "users": [{"name": "admin", "user": {
            "client-certificate": file("admin.crt"), "client-key": file("admin.key"),
        }}],
    });
    Ok(std::fs::write(kubeconfig(), config.to_string())?)
}

/// Without `names`, makes the authority that signs the others.
fn certificate(name: &str, subject: &str, names: Option<&str>) -> Result<()> {
    let mut openssl = cmd!("openssl", "req", "-x509", "-nodes", "-days", "365", "-subj", subject);
    openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]);
    openssl.args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.crt")]);
    if let Some(names) = names {
        openssl.args(["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]);
        openssl.args(["-addext", &format!("subjectAltName={names}")]);
    }
    openssl.current_dir(state_dir()).run()
}
