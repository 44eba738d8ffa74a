//! Amazon S3 and its look-alikes, Google Cloud Storage, Azure Blob Storage and Alibaba's OSS.
//!
//! Left to itself, each client would ask the cloud's metadata address for credentials. So each is
//! told how to sign in, or is not built.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::backup::cloud::{Azure, Cloud, Gcs, Oss, S3, ServerSideEncryption};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Aws, Checksum};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::prefix::PrefixStore;
use object_store::{
    BackoffConfig, Certificate, ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::{Keys, Objects, Patience, Store, older_keys, workload};

/// `authority` is the PEM of a private one to trust.
pub fn open(
    cloud: Cloud,
    keys: &Keys,
    authority: Option<&str>,
    patience: Patience,
) -> Result<Arc<dyn Store>> {
    // Each pause is drawn from up to `base` times the last, so with the usual one they hardly grow.
    // This makes one quick try, and then waits the longest pause each time.
    let steady = BackoffConfig {
        max_backoff: Duration::from_millis(2500),
        base: 1000.0,
        ..Default::default()
    };
    let (max_retries, backoff, connect, request) = match patience {
        Patience::Brief => (1, BackoffConfig::default(), 2, 5),
        Patience::Long => (10, steady, 10, 300),
    };
    // A database's image may have no CA bundle.
    let mut options = ClientOptions::new()
        .with_no_system_certificates(true)
        .with_allow_http(true)
        .with_connect_timeout(Duration::from_secs(connect))
        .with_timeout(Duration::from_secs(request));
    for root in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        options = options.with_root_certificate(Certificate::from_der(root)?);
    }
    let authority = authority.map(|pem| pem.trim_start_matches('\u{feff}'));
    if let Some(pem) = authority {
        let roots = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|all| !all.is_empty());
        let roots = roots.context("the private authority holds no certificate: give it as PEM")?;
        options = roots.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    let access = cloud.access();
    if let Some(proxy) = &access.proxy {
        // EKS Pod Identity answers on the node.
        options = options
            .with_proxy_url(signed_in(proxy, keys)?)
            .with_proxy_excludes("169.254.170.23,fd00:ec2::23");
    }
    let client = Client {
        keys: &older_keys::complete(keys)?,
        authority,
        workload: access.credentials.workload_identity,
        endpoint: access.endpoint.as_deref().map(endpoint).transpose()?,
        options,
        retry: RetryConfig {
            max_retries,
            // It counts from the first try, and one that stalls must get another.
            retry_timeout: Duration::from_secs(request + 60),
            backoff,
        },
    };
    let store = match cloud {
        Cloud::S3(s3) => client.s3(s3)?,
        Cloud::Gcs(gcs) => client.gcs(gcs)?,
        Cloud::Azure(azure) => client.azure(azure)?,
        Cloud::Oss(oss) => client.oss(oss)?,
    };
    let prefix = access.prefix.as_deref().unwrap_or_default().trim_matches('/');
    let prefix = object_store::path::Path::parse(prefix)
        .context("the prefix must be a plain path, such as team/backups")?;
    Ok(Arc::new(Objects(Arc::new(PrefixStore::new(store, prefix)))))
}

struct Client<'a> {
    keys: &'a Keys,
    authority: Option<&'a str>,
    workload: bool,
    endpoint: Option<String>,
    options: ClientOptions,
    retry: RetryConfig,
}

impl Client<'_> {
    fn s3(&self, s3: &S3) -> Result<Box<dyn ObjectStore>> {
        let region = s3
            .region
            .as_deref()
            .or(self.keys.optional_line(older_keys::REGION)?)
            .unwrap_or("us-east-1");
        // The client knows only the domain of the other regions.
        let in_china = |service| {
            region
                .starts_with("cn-")
                .then(|| format!("https://{service}.{region}.amazonaws.com.cn"))
        };
        let address = self.endpoint.clone().or(in_china("s3"));
        let mut builder = self.s3_api(&s3.bucket, region, address.clone(), s3.path_style)?;
        if let Some(address) = in_china("sts") {
            builder = builder.with_config(Aws::StsEndpoint, address);
        }
        // A bucket with Object Lock demands one, and some other stores refuse the header.
        if s3.checksums.unwrap_or(address.is_none_or(|address| is_amazons(&address))) {
            builder = builder.with_checksum_algorithm(Checksum::SHA256);
        }
        if let Some(ServerSideEncryption { algorithm, kms_key_id }) = &s3.server_side_encryption {
            builder = builder.with_config("server_side_encryption".parse()?, algorithm);
            if let Some(key) = kms_key_id {
                builder = builder.with_config("sse_kms_key_id".parse()?, key);
            }
        }
        const POD_IDENTITY: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
        let needed = match self.workload {
            false => [
                (Aws::AccessKeyId, "AWS_ACCESS_KEY_ID"),
                (Aws::SecretAccessKey, "AWS_SECRET_ACCESS_KEY"),
            ],
            true if self.keys.has(POD_IDENTITY) => [
                (Aws::ContainerCredentialsFullUri, POD_IDENTITY),
                (Aws::ContainerAuthorizationTokenFile, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
            ],
            true => [
                (Aws::RoleArn, "AWS_ROLE_ARN"),
                (Aws::WebIdentityTokenFile, "AWS_WEB_IDENTITY_TOKEN_FILE"),
            ],
        };
        let optional = match self.workload {
            false => (Aws::Token, "AWS_SESSION_TOKEN"),
            true => (Aws::StsEndpoint, "AWS_ENDPOINT_URL_STS"),
        };
        for (setting, name) in
            needed.into_iter().chain(Some(optional).filter(|(_, name)| self.keys.has(name)))
        {
            builder = builder.with_config(setting, self.keys.line(name)?);
        }
        Ok(Box::new(builder.build()?))
    }

    /// Through its S3 API, which takes the bucket only in the host's name.
    fn oss(&self, oss: &Oss) -> Result<Box<dyn ObjectStore>> {
        let region = oss.region.trim_start_matches("oss-");
        let address = self.endpoint.clone().unwrap_or(format!("https://oss-{region}.aliyuncs.com"));
        let builder = self.s3_api(&oss.bucket, region, Some(address), false)?;
        let builder = match self.workload {
            true => builder.with_credentials(workload::alibaba(
                self.keys,
                self.authority,
                self.retry.max_retries,
            )?),
            false => builder
                .with_access_key_id(self.keys.line("OSS_ACCESS_KEY_ID")?)
                .with_secret_access_key(self.keys.line("OSS_ACCESS_KEY_SECRET")?),
        };
        Ok(Box::new(builder.build()?))
    }

    fn s3_api(
        &self,
        bucket: &str,
        region: &str,
        address: Option<String>,
        path_style: bool,
    ) -> Result<AmazonS3Builder> {
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
        ensure!(region.chars().all(plain), "the region must be a name such as eu-west-1");
        let builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(region)
            .with_virtual_hosted_style_request(!path_style)
            .with_disable_bulk_delete(true)
            // TLS guards the content already, which spares both sides a pass of SHA-256.
            .with_unsigned_payload(
                address.as_ref().is_none_or(|address| address.starts_with("https:")),
            )
            .with_client_options(self.options.clone())
            .with_retry(self.retry.clone());
        Ok(match address {
            None => builder,
            Some(address) if path_style => builder.with_endpoint(address),
            Some(address) => builder.with_endpoint(with_bucket(&address, bucket)?),
        })
    }

    fn gcs(&self, gcs: &Gcs) -> Result<Box<dyn ObjectStore>> {
        let builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(&gcs.bucket)
            .with_base_url(self.endpoint.as_deref().unwrap_or("https://storage.googleapis.com"))
            .with_client_options(self.options.clone())
            .with_retry(self.retry.clone());
        if self.workload {
            return Ok(Box::new(
                builder
                    .with_credentials(workload::google(self.keys, self.retry.max_retries)?)
                    .build()?,
            ));
        }
        if let Some(token) = self.keys.optional_line(older_keys::GOOGLE_TOKEN)? {
            let token = StaticCredentialProvider::new(GcpCredential { bearer: token.into() });
            return Ok(Box::new(builder.with_credentials(Arc::new(token)).build()?));
        }
        // The parser's own error could quote the key.
        let store =
            builder.with_service_account_key(self.keys.text("credentials.json")?).build().ok();
        Ok(Box::new(store.context(
            "credentials.json is not a service account's key: use the JSON file as Google gives it",
        )?))
    }

    fn azure(&self, azure: &Azure) -> Result<Box<dyn ObjectStore>> {
        const SAS: &str = "AZURE_STORAGE_SAS_TOKEN";
        let (kind, needed): (_, &[_]) = match self.workload {
            true => (
                "workload_identity",
                &[
                    (AzureConfigKey::ClientId, "AZURE_CLIENT_ID"),
                    (AzureConfigKey::AuthorityId, "AZURE_TENANT_ID"),
                    (AzureConfigKey::FederatedTokenFile, "AZURE_FEDERATED_TOKEN_FILE"),
                    (AzureConfigKey::AuthorityHost, "AZURE_AUTHORITY_HOST"),
                ],
            ),
            false if self.keys.has(SAS) => ("sas_token", &[(AzureConfigKey::SasKey, SAS)]),
            false => ("access_key", &[(AzureConfigKey::AccessKey, "AZURE_STORAGE_KEY")]),
        };
        let account =
            azure.account.as_deref().map_or_else(|| self.keys.line("AZURE_STORAGE_ACCOUNT"), Ok)?;
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        ensure!(account.chars().all(plain), "the storage account must be its name alone");
        let cloud = self.keys.optional_line(older_keys::AZURE_CLOUD)?;
        let domain = older_keys::azure_domain(cloud.unwrap_or("AzurePublicCloud"))?;
        let public = || format!("https://{account}.blob.{domain}");
        let mut builder = MicrosoftAzureBuilder::new()
            .with_account(account)
            .with_container_name(&azure.container)
            .with_endpoint(self.endpoint.clone().unwrap_or_else(public))
            .with_credential_type(kind)
            .with_client_options(self.options.clone())
            .with_retry(self.retry.clone());
        for (setting, name) in needed {
            let value = self.keys.line(name)?;
            let is_address = *setting == AzureConfigKey::AuthorityHost;
            builder = builder
                .with_config(*setting, if is_address { endpoint(value)? } else { value.into() });
        }
        Ok(Box::new(builder.build()?))
    }
}

/// The proxy's address, with the login that `keys` have for it.
fn signed_in(proxy: &str, keys: &Keys) -> Result<String> {
    let address = endpoint(proxy).ok();
    let address = address.context("the proxy must be such as http://proxy.example.com:3128")?;
    let Some(user) = keys.optional_line("PROXY_USERNAME")? else { return Ok(address) };
    let [user, password] = [user, keys.line("PROXY_PASSWORD")?]
        .map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC));
    Ok(address.replacen("://", &format!("://{user}:{password}@"), 1))
}

fn is_amazons(address: &str) -> bool {
    let url = Url::parse(address).ok();
    let host = url.as_ref().and_then(Url::domain).unwrap_or_default();
    host.trim_end_matches(".cn").ends_with(".amazonaws.com")
}

fn with_bucket(address: &str, bucket: &str) -> Result<String> {
    let named = Url::parse(address)?.domain().is_some();
    ensure!(
        named,
        "the bucket goes in front of the endpoint's host, which must therefore be a name and not an IP address"
    );
    endpoint(&address.replacen("://", &format!("://{bucket}."), 1))
}

pub(super) fn endpoint(text: &str) -> Result<String> {
    let text = text.trim();
    let complete = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let plain_host = |host: &str| {
        host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._:[]".contains(letter))
    };
    let plain_path = |path: &str| {
        path.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._~/".contains(letter))
    };
    let url = Url::parse(&complete).ok().filter(|url| {
        ["http", "https"].contains(&url.scheme())
            && url.host_str().is_some_and(plain_host)
            && plain_path(url.path())
            && url.username().is_empty()
            && [url.password(), url.query(), url.fragment()] == [None; 3]
    });
    let url = url.context("the endpoint must be a host with an optional scheme and port, such as https://s3.example.com:9000")?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_may_lack_a_scheme_or_end_in_a_slash() {
        for text in [
            "s3.example.com:9000",
            "https://s3.example.com:9000/",
            " HTTPS://S3.example.com:9000\n",
        ] {
            assert_eq!(endpoint(text).unwrap(), "https://s3.example.com:9000");
        }
        assert_eq!(endpoint("http://[::1]:9000").unwrap(), "http://[::1]:9000");
    }

    #[test]
    fn anything_else_is_refused_without_repeating_it() {
        for text in
            ["", "s3://bucket", "https://user:hunter2@host", "host?x=1", "a b", "a{b}", "host/a|b"]
        {
            assert!(!endpoint(text).unwrap_err().to_string().contains("hunter2"), "{text}");
        }
    }

    #[test]
    fn fuzzed_endpoints_are_settled_at_once_and_fit_a_request() {
        holdfast_fuzz::text(&["s3.example.com:9000/", "http://[::1]:9000/a/b"], |text| {
            let address = endpoint(text).ok()?;
            assert_eq!(endpoint(&address).unwrap(), address);
            assert!(address.parse::<axum::http::Uri>().is_ok(), "{address}");
            Some(())
        });
    }

    #[test]
    fn amazon_is_known_by_its_hosts() {
        let addresses = [
            "https://s3.cn-north-1.amazonaws.com.cn",
            "https://s3-fips.us-east-1.amazonaws.com:443",
            "https://s3.test/a.amazonaws.com",
        ];
        assert_eq!(addresses.map(is_amazons), [true, true, false]);
    }
}
