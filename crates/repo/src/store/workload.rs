//! Workload identity where `object_store` has none (Alibaba), or one that falls back to an address
//! that nobody named (Google).

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use holdfast_net::web::client;
use jiff::Timestamp;
use object_store::CredentialProvider;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use object_store::gcp::{GcpCredential, GcpCredentialProvider};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::Value;

use super::Keys;
use super::cloud::endpoint;
use super::keys::header_value;

/// GKE's metadata server knows the pod by its address.
pub fn google(keys: &Keys, retries: usize) -> Result<GcpCredentialProvider> {
    const HOST: &str = "GCE_METADATA_HOST";
    let host = if keys.has(HOST) { keys.line(HOST)? } else { "metadata.google.internal" };
    let url = endpoint(&format!(
        "http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
    ))?;
    let http = client(None)?;
    Ok(Arc::new(Renewing {
        request: Box::new(move || Ok(http.get(&url).header("Metadata-Flavor", "Google"))),
        read: |answer| {
            let lifetime = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(0));
            Ok((GcpCredential { bearer: field(answer, "access_token")? }, lifetime))
        },
        retries,
        current: Default::default(),
    }))
}

/// RRSA trades the pod's token for a role's keys.
pub fn alibaba(
    keys: &Keys,
    authority: Option<&str>,
    retries: usize,
) -> Result<AwsCredentialProvider> {
    const HOST: &str = "ALIBABA_CLOUD_STS_ENDPOINT";
    let url = endpoint(if keys.has(HOST) { keys.line(HOST)? } else { "sts.aliyuncs.com" })?;
    let variable = |name: &str| keys.line(&format!("ALIBABA_CLOUD_{name}")).map(str::to_owned);
    let (role, provider, file) =
        (variable("ROLE_ARN")?, variable("OIDC_PROVIDER_ARN")?, variable("OIDC_TOKEN_FILE")?);
    let http = client(authority)?;
    let request = move || {
        let token =
            std::fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
        let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let action = [
            ("Action", "AssumeRoleWithOIDC"),
            ("Version", "2015-04-01"),
            ("Format", "JSON"),
            ("Timestamp", &now),
        ];
        let form = [
            ("RoleArn", &*role),
            ("OIDCProviderArn", &provider),
            ("OIDCToken", token.trim()),
            ("RoleSessionName", "holdfast"),
        ];
        Ok(http.post(&url).query(&action).form(&form))
    };
    Ok(Arc::new(Renewing {
        request: Box::new(request),
        retries,
        read: |answer| {
            let keys = &answer["Credentials"];
            let lifetime =
                field(keys, "Expiration")?.parse::<Timestamp>()?.duration_since(Timestamp::now());
            let (key_id, secret_key) =
                (field(keys, "AccessKeyId")?, field(keys, "AccessKeySecret")?);
            let token = Some(field(keys, "SecurityToken")?);
            Ok((
                AwsCredential { key_id, secret_key, token },
                lifetime.try_into().unwrap_or_default(),
            ))
        },
        current: Default::default(),
    }))
}

fn field(answer: &Value, name: &str) -> Result<String> {
    Ok(header_value(
        name,
        answer[name].as_str().with_context(|| format!("its answer has no {name}"))?,
    )?
    .into())
}

/// A credential that is asked for again once half of its lifetime has passed.
struct Renewing<C> {
    request: Box<dyn Fn() -> Result<RequestBuilder> + Send + Sync>,
    read: fn(&Value) -> Result<(C, Duration)>,
    retries: usize,
    current: tokio::sync::Mutex<Option<(Arc<C>, Instant, Duration)>>,
}

impl<C> Renewing<C> {
    /// An issuer may not know a pod in its first seconds.
    async fn ask(&self, mut retries: usize) -> Result<(C, Duration)> {
        let is_final = |response: &Response| {
            !response.status().is_server_error()
                && response.status() != StatusCode::TOO_MANY_REQUESTS
        };
        let response = loop {
            let sent = (self.request)()?.send().await;
            if retries == 0 || sent.as_ref().is_ok_and(is_final) {
                break sent?;
            }
            retries -= 1;
            tokio::time::sleep(Duration::from_secs(2)).await;
        };
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "it answered {status}: {text:.300}");
        (self.read)(&serde_json::from_str(&text).ok().context("its answer is not JSON")?)
    }
}

impl<C> fmt::Debug for Renewing<C> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("workload identity")
    }
}

#[async_trait]
impl<C: Send + Sync> CredentialProvider for Renewing<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let mut current = self.current.lock().await;
        let younger_than = |quarters: u32| {
            let (credential, since, lifetime) = current.as_ref()?;
            (since.elapsed() < *lifetime / 4 * quarters).then(|| credential.clone())
        };
        if let Some(credential) = younger_than(2) {
            return Ok(credential);
        }
        let retries = if younger_than(3).is_some() { 0 } else { self.retries };
        match self.ask(retries).await.context("cannot get a token for the workload identity") {
            Ok((credential, lifetime)) => {
                Ok(current.insert((credential.into(), Instant::now(), lifetime)).0.clone())
            }
            // The old one bridges a short outage of the issuer.
            Err(error) => younger_than(3)
                .ok_or(object_store::Error::Generic { store: "sign-in", source: error.into() }),
        }
    }
}
