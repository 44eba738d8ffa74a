//! Every kind of store, as far as the lab can have it: the real S3 server, and emulators.

mod azure;
mod google;
mod pods;
mod tokens;

use std::process::{Child, Command, Stdio};

use holdfast_net::{Authority, Identity};
use serde_json::{Value, json};
use tempfile::TempDir;
use xtask::lab::network::HUB;
use xtask::lab::{S3_ACCESS_KEY, S3_BUCKET, S3_DOMAIN, S3_SECRET_KEY};

use crate::gateway::Gateway;
use crate::{Sandbox, bucket, eventually};
pub use azure::signature as azure_signature;
pub use google::TOKEN as GOOGLE_TOKEN;
pub use pods::inject_identity;
pub use tokens::{AUDIENCE, Tokens};

pub struct Clouds {
    /// It serves all of them, and a private authority has signed it.
    pub identity: Identity,
    s3: Gateway,
    azure: azure::Azurite,
    google: google::Emulator,
}

/// One store, and one way to sign in to it.
pub struct Case {
    pub name: &'static str,
    /// The field of a Repository's spec, and its content.
    pub kind: &'static str,
    pub store: Value,
    pub secret: Value,
}

impl Case {
    pub fn spec(&self) -> Value {
        json!({self.kind: self.store})
    }

    pub fn with_workload_identity(mut self) -> Self {
        self.store["credentials"] = json!({"workloadIdentity": true});
        Case { secret: Value::Null, ..self }
    }
}

impl Clouds {
    pub async fn start() -> Self {
        holdfast_net::install_crypto();
        let hosts = [HUB.into(), format!("*.{S3_DOMAIN}")];
        let identity = Authority::generate().unwrap().issue(&hosts).unwrap();
        let (s3, azure, google) = tokio::join!(
            Gateway::start_with(Some(&identity)),
            azure::Azurite::start(&identity),
            google::Emulator::start(&identity)
        );
        Clouds { identity, s3, azure, google }
    }

    /// The first four are one of each kind.
    pub fn cases(&self, prefix: &str) -> Vec<Case> {
        let case = |name, kind, mut store: Value, secret| {
            (store["prefix"], store["ca"]) =
                (json!(format!("{prefix}/{name} é")), json!({"secret": "ca"}));
            store["credentials"] = json!({"secret": name});
            Case { name, kind, store, secret }
        };
        let named = self.s3.endpoint.replace(HUB, S3_DOMAIN);
        let azure = json!({"account": azure::ACCOUNT, "container": S3_BUCKET, "endpoint": self.azure.endpoint});
        let alibaba =
            json!({"OSS_ACCESS_KEY_ID": S3_ACCESS_KEY, "OSS_ACCESS_KEY_SECRET": S3_SECRET_KEY});
        vec![
            case(
                "s3",
                "s3",
                json!({"bucket": S3_BUCKET, "endpoint": self.s3.endpoint}),
                bucket::credentials(),
            ),
            case(
                "gcs",
                "gcs",
                json!({"bucket": S3_BUCKET, "endpoint": self.google.endpoint()}),
                json!({"credentials.json": google::account_key()}),
            ),
            case("azure", "azure", azure, json!({"AZURE_STORAGE_KEY": azure::key()})),
            case(
                "oss",
                "oss",
                json!({"bucket": S3_BUCKET, "region": "cn-hangzhou", "endpoint": named}),
                alibaba,
            ),
            case(
                "s3-by-host",
                "s3",
                json!({"bucket": S3_BUCKET, "endpoint": named, "pathStyle": false}),
                bucket::credentials(),
            ),
        ]
    }

    /// Applies a Repository of the case's name, and its Secrets.
    pub async fn apply(&self, sandbox: &Sandbox, case: &Case) {
        sandbox.secret("ca", json!({"ca.crt": self.identity.authority})).await;
        if !case.secret.is_null() {
            sandbox.secret(case.name, case.secret.clone()).await;
        }
        sandbox.apply(Sandbox::manifest("Repository", case.name, case.spec())).await;
    }
}

/// A second S3 server, which speaks TLS itself.
pub struct SecureS3 {
    pub host: String,
    pub port: u16,
    pub authority: String,
    _program: Program,
    _folder: TempDir,
}

impl SecureS3 {
    pub async fn start() -> Self {
        let (host, folder) =
            (format!("{S3_BUCKET}.{S3_DOMAIN}"), TempDir::new_in(xtask::lab::state_dir()).unwrap());
        let Identity { authority, certificate, key } =
            Authority::generate().unwrap().issue(std::slice::from_ref(&host)).unwrap();
        std::fs::write(folder.path().join("public.crt"), certificate).unwrap();
        std::fs::write(folder.path().join("private.key"), key).unwrap();
        let program = Program::start(|port| {
            let mut command = xtask::lab::s3_server(&folder.path().join("data"), port).unwrap();
            command.arg("--certs-dir").arg(folder.path());
            command
        });
        let program = program.await;
        SecureS3 { host, port: program.port, authority, _program: program, _folder: folder }
    }
}

/// A program that serves on a port of the hub until this is dropped.
struct Program {
    child: Child,
    port: u16,
}

impl Program {
    async fn start(command: impl FnOnce(u16) -> Command) -> Self {
        // Below the range that the kernel hands out, so that no other socket takes it meanwhile.
        static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(20000);
        let mut ports =
            std::iter::repeat_with(|| NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        let port = ports.find(|port| std::net::TcpListener::bind((HUB, *port)).is_ok()).unwrap();
        let mut command = command(port);
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let program = Program { child, port };
        let what = format!("{command:?} to listen");
        eventually(&what, async || Ok(tokio::net::TcpStream::connect((HUB, port)).await?)).await;
        program
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
