//! The clouds' token endpoints. Each trades the token of one ServiceAccount, which it has the API
//! server check, for a way into its store.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{Query, Request};
use axum::http::{StatusCode, header};
use holdfast_net::Identity;
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::{S3_ACCESS_KEY, S3_ENDPOINT, S3_SECRET_KEY};
use xtask::shell::Run;

use super::{azure, google};
use crate::blocking;
use crate::server::Server;

pub const AUDIENCE: &str = "cloud.test";

pub struct Tokens {
    secure: Server,
    /// Agents on a node are asked without TLS.
    local: Server,
    issuer: Arc<Issuer>,
}

struct Issuer {
    user: String,
    lifetime: i64,
    /// Temporary keys of the S3 server: the ID, the secret and the session's token.
    keys: [String; 3],
    issued: AtomicUsize,
}

impl Tokens {
    /// What it gives out is said to last `lifetime` seconds.
    pub async fn start(identity: &Identity, namespace: &str, account: &str, lifetime: i64) -> Self {
        let user = format!("system:serviceaccount:{namespace}:{account}");
        let issuer = Arc::new(Issuer { user, lifetime, keys: temporary_keys(), issued: 0.into() });
        let shared = issuer.clone();
        let busy = Arc::new(AtomicBool::new(true));
        let routes = Router::new().fallback(async move |request: Request| {
            if request.headers().contains_key("Metadata-Flavor")
                && busy.swap(false, Ordering::Relaxed)
            {
                return Err((StatusCode::SERVICE_UNAVAILABLE, "a new pod has to ask again"));
            }
            shared
                .answer(request)
                .await
                .ok_or((StatusCode::FORBIDDEN, "that account may not sign in"))
        });
        let secure = Server::start(routes.clone(), Some(identity)).await;
        Tokens { secure, local: Server::start(routes, None).await, issuer }
    }

    pub fn issued(&self) -> usize {
        self.issuer.issued.load(Ordering::Relaxed)
    }

    /// What a cloud gives a pod, whose token is in `file`.
    pub fn variables(&self, cloud: &str, file: &str) -> Value {
        let (secure, local) = (&self.secure.endpoint, &self.local.endpoint);
        match cloud {
            "s3" => {
                json!({"AWS_ROLE_ARN": "role", "AWS_WEB_IDENTITY_TOKEN_FILE": file, "AWS_ENDPOINT_URL_STS": format!("{secure}/sts")})
            }
            "s3-pod-identity" => json!({
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": format!("{local}/pod-identity"),
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": file,
            }),
            "gcs" => json!({"GCE_METADATA_HOST": local.trim_start_matches("http://")}),
            "azure" => json!({
                "AZURE_CLIENT_ID": "client", "AZURE_TENANT_ID": "tenant",
                "AZURE_FEDERATED_TOKEN_FILE": file, "AZURE_AUTHORITY_HOST": format!("{secure}/"),
            }),
            "oss" => json!({
                "ALIBABA_CLOUD_ROLE_ARN": "role", "ALIBABA_CLOUD_OIDC_PROVIDER_ARN": "provider",
                "ALIBABA_CLOUD_OIDC_TOKEN_FILE": file, "ALIBABA_CLOUD_STS_ENDPOINT": format!("{secure}/rrsa"),
            }),
            other => panic!("there is no cloud {other}"),
        }
    }
}

fn temporary_keys() -> [String; 3] {
    let answer = cmd!(
        "curl",
        "-sSf",
        "--aws-sigv4",
        "aws:amz:us-east-1:sts",
        "--user",
        format!("{S3_ACCESS_KEY}:{S3_SECRET_KEY}")
    )
    .args(["--data", "Action=AssumeRole&Version=2011-06-15", &format!("{S3_ENDPOINT}/")])
    .read()
    .unwrap();
    let element =
        |name| answer.split_once(&format!("<{name}>")).unwrap().1.split_once('<').unwrap().0.into();
    ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(element)
}

impl Issuer {
    async fn answer(&self, request: Request) -> Option<String> {
        let (request, body) = request.into_parts();
        let form = String::from_utf8(to_bytes(body, usize::MAX).await.ok()?.into()).ok()?;
        let both = format!("/?{}&{form}", request.uri.query().unwrap_or_default()).parse().ok()?;
        let Query(fields) = Query::<HashMap<String, String>>::try_from_uri(&both).ok()?;
        let ([id, secret, session], expiry) =
            (&self.keys, Timestamp::now() + self.lifetime.seconds());
        let bearer =
            |token: &str| json!({"access_token": token, "expires_in": self.lifetime}).to_string();
        let (token, answer) = match request.uri.path() {
            "/sts" => {
                let keys = format!(
                    "<AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey><SessionToken>{session}</SessionToken>"
                );
                let result =
                    format!("<Credentials>{keys}<Expiration>{expiry}</Expiration></Credentials>");
                let answer = format!(
                    "<Response><AssumeRoleWithWebIdentityResult>{result}</AssumeRoleWithWebIdentityResult></Response>"
                );
                (Some(&**fields.get("WebIdentityToken")?), answer)
            }
            "/pod-identity" => {
                let keys = json!({"AccessKeyId": id, "SecretAccessKey": secret, "Token": session, "Expiration": expiry});
                (Some(request.headers.get(header::AUTHORIZATION)?.to_str().ok()?), keys.to_string())
            }
            "/rrsa" => {
                let keys = json!({"AccessKeyId": id, "AccessKeySecret": secret, "SecurityToken": session, "Expiration": expiry});
                (Some(&**fields.get("OIDCToken")?), json!({"Credentials": keys}).to_string())
            }
            "/tenant/oauth2/v2.0/token" => {
                (Some(&**fields.get("client_assertion")?), bearer(&azure::token()))
            }
            "/computeMetadata/v1/instance/service-accounts/default/token" => {
                request.headers.get("Metadata-Flavor").map(|_| (None, bearer(google::TOKEN)))?
            }
            _ => return None,
        };
        if let Some(token) = token {
            user_of(token).await.filter(|user| *user == self.user)?;
        }
        self.issued.fetch_add(1, Ordering::Relaxed);
        Some(answer)
    }
}

async fn user_of(token: &str) -> Option<String> {
    let spec = json!({"token": token, "audiences": [AUDIENCE]});
    let review =
        json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec});
    let mut command = cmd!(
        "kubectl",
        "create",
        "--validate=false",
        "-f-",
        "--output=jsonpath={.status.user.username}"
    );
    blocking(move || command.feed(&review.to_string())).await.ok()
}
