//! Azurite, Microsoft's emulator. It checks the key, or a token's claims.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use holdfast_net::Identity;
use ring::hmac;
use serde_json::json;
use xtask::cmd;
use xtask::lab::S3_BUCKET;
use xtask::lab::network::HUB;

use super::Program;

pub const ACCOUNT: &str = "lab";
const KEY: &[u8] = b"the key of the lab's account";

pub struct Azurite {
    pub endpoint: String,
    _program: Program,
}

impl Azurite {
    pub async fn start(identity: &Identity) -> Self {
        let folder = tempfile::TempDir::new().unwrap();
        for (name, pem) in identity.clone().entries() {
            std::fs::write(folder.path().join(name), pem).unwrap();
        }
        let mut command =
            cmd!("azurite-blob", "--disableTelemetry", "--inMemoryPersistence", "--oauth=basic");
        command.args(["--cert=tls.crt", "--key=tls.key", "--blobHost", HUB, "--blobPort"]);
        command.env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{}", key())).current_dir(&folder);
        let program = Program::start(|port| {
            command.arg(port.to_string());
            command
        })
        .await;
        let endpoint = format!("https://{HUB}:{}/{ACCOUNT}", program.port);

        let client = identity.client().unwrap().build().unwrap();
        let request = client.put(format!("{endpoint}/{S3_BUCKET}?restype=container"));
        request.bearer_auth(token()).send().await.unwrap().error_for_status().unwrap();
        Azurite { endpoint, _program: program }
    }
}

pub fn key() -> String {
    BASE64_STANDARD.encode(KEY)
}

/// A shared access signature for the container, as the portal shows one.
pub fn signature() -> String {
    let (rights, end, version) = ("racwdl", "2099-01-01T00:00:00Z", "2019-12-12");
    let container = format!("/blob/{ACCOUNT}/{S3_BUCKET}");
    let fields = [rights, "", end, &container, "", "", "https", version, "c"].join("\n");
    let fields = fields + &"\n".repeat(6);
    let signed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY), fields.as_bytes());
    let signed = BASE64_STANDARD.encode(signed).replace('+', "%2B").replace('=', "%3D");
    format!("?sv={version}&sr=c&sp={rights}&se={end}&spr=https&sig={signed}")
}

pub fn token() -> String {
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({
        "iss": "https://sts.windows.net/lab/", "aud": "https://storage.azure.com",
        "iat": now - 60, "nbf": now - 60, "exp": now + 3600,
    });
    let parts = [json!({"alg": "RS256", "typ": "JWT"}), claims, json!("unchecked")];
    parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}
