//! The hub's services: the control plane, cluster DNS and the S3 server.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::network::{HUB, SERVICES};
use super::supervisor::{Service, hold_file};
use super::{Host, Node, kubeconfig, kubectl, node, state_dir};
use crate::cmd;
use crate::shell::{Run, wait_for};

pub const S3_ENDPOINT: &str = "http://10.77.0.1:9000";
/// Under this name, the S3 server takes the bucket from the front of the host's name.
pub const S3_DOMAIN: &str = "s3.test";
pub const S3_BUCKET: &str = "backups";
pub const S3_ACCESS_KEY: &str = "holdfast-lab";
pub const S3_SECRET_KEY: &str = "holdfast-lab-secret";

const API_SERVER: &str = "kube-apiserver";

pub(super) fn prepare() -> Result<Vec<Service>> {
    let config = kubeconfig();
    let file = |flag: &str, name: &str| format!("--{flag}={}", state_dir().join(name).display());

    let etcd = cmd!("etcd", "--data-dir=etcd", "--logger=zap", "--log-level=warn");
    let api_server = cmd!(
        API_SERVER,
        "--etcd-servers=http://127.0.0.1:2379",
        format!("--advertise-address={HUB}"),
        format!("--service-cluster-ip-range={SERVICES}"),
        "--service-account-issuer=https://kubernetes.default.svc",
        "--kubelet-preferred-address-types=InternalIP",
        "--authorization-mode=RBAC",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        file("tls-cert-file", "server.crt"),
        file("tls-private-key-file", "server.key"),
        file("client-ca-file", "ca.crt"),
        file("kubelet-client-certificate", "admin.crt"),
        file("kubelet-client-key", "admin.key"),
        file("service-account-key-file", "accounts.key"),
        file("service-account-signing-key-file", "accounts.key"),
    );
    let controllers = cmd!(
        "kube-controller-manager",
        "--kubeconfig",
        config,
        "--leader-elect=false",
        file("root-ca-file", "ca.crt"),
        file("service-account-private-key-file", "accounts.key"),
    );
    let scheduler = cmd!("kube-scheduler", "--kubeconfig", config, "--leader-elect=false");

    let zone = format!(
        "kubernetes cluster.local in-addr.arpa {{\nkubeconfig {} lab\n}}",
        config.display()
    );
    let buckets = format!("hosts {{\n{HUB} {S3_BUCKET}.{S3_DOMAIN} missing.{S3_DOMAIN}\n}}");
    let server = |name: &str, plugin: &str| format!("{name}:53 {{\nbind {HUB}\n{plugin}\n}}\n");
    std::fs::write("Corefile", server(".", &zone) + &server(S3_DOMAIN, &buckets))?;

    let mut s3 = s3_server(Path::new("s3"), 9000)?;
    s3.env("MINIO_DOMAIN", S3_DOMAIN);

    Ok(vec![
        Service::new("etcd", etcd),
        Service::new(API_SERVER, api_server),
        Service::new("minio", s3),
        Service::new("kube-controller-manager", controllers).once(api_is_ready),
        Service::new("kube-scheduler", scheduler).once(api_is_ready),
        Service::new("coredns", cmd!("coredns", "-conf", "Corefile")).once(api_is_ready),
        // Lets programs on the hub reach Services whichever node is down. It needs a node's name.
        Service::new("kube-proxy", node::proxy(Node::ALL[0])).once(api_is_ready),
    ])
}

pub fn s3_server(folder: &Path, port: u16) -> Result<Command> {
    // A folder is a bucket to a single-drive MinIO.
    std::fs::create_dir_all(folder.join(S3_BUCKET))?;
    let mut s3 = cmd!("minio", "server", folder, "--quiet", "--address", format!("{HUB}:{port}"));
    s3.envs([("MINIO_ROOT_USER", S3_ACCESS_KEY), ("MINIO_ROOT_PASSWORD", S3_SECRET_KEY)]);
    s3.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
    Ok(s3)
}

fn api_is_ready() -> bool {
    cmd!("kubectl", "get", "--raw=/readyz", "--request-timeout=1s").run().is_ok()
}

fn ask_if_ready() -> Result<()> {
    kubectl(&["get", "--raw=/readyz", "--request-timeout=1s"]).run()
}

pub fn stop_api_server() -> Result<()> {
    super::ensure_running()?;
    std::fs::write(hold_file(Host::Hub, API_SERVER), "")?;
    wait_for("the API server to stop", || {
        ensure!(ask_if_ready().is_err(), "it still answers");
        Ok(())
    })
}

pub fn start_api_server() -> Result<()> {
    super::ensure_running()?;
    let hold = hold_file(Host::Hub, API_SERVER);
    if hold.exists() {
        std::fs::remove_file(hold)?;
    }
    wait_for(&format!("the API server (logs are in {})", Host::Hub.dir().display()), ask_if_ready)
}
