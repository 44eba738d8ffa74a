//! Amazon S3, and stores with the same API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use object_store::aws::AmazonS3Builder;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, RetryConfig};
use url::Url;

use super::{Objects, Patience, Store};

pub struct S3<'a> {
    pub bucket: &'a str,
    pub prefix: Option<&'a str>,
    pub region: Option<&'a str>,
    pub endpoint: Option<&'a str>,
    /// Never optional: without keys, the client would ask the cloud's metadata address for some.
    pub access_key_id: &'a str,
    pub secret_access_key: &'a str,
}

impl S3<'_> {
    pub fn open(&self, patience: Patience) -> Result<Arc<dyn Store>> {
        let (retries, connect, request) = match patience {
            Patience::Brief => (1, 2, 5),
            Patience::Long => (10, 10, 300),
        };
        // A database's image may have no CA bundle.
        let mut client = ClientOptions::new()
            .with_no_system_certificates(true)
            .with_allow_http(true)
            .with_connect_timeout(Duration::from_secs(connect))
            .with_timeout(Duration::from_secs(request));
        for root in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
            client = client.with_root_certificate(Certificate::from_der(root)?);
        }
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(self.bucket)
            .with_region(self.region.unwrap_or("us-east-1"))
            .with_access_key_id(credential("AWS_ACCESS_KEY_ID", self.access_key_id)?)
            .with_secret_access_key(credential("AWS_SECRET_ACCESS_KEY", self.secret_access_key)?)
            .with_disable_bulk_delete(true)
            .with_client_options(client)
            .with_retry(RetryConfig {
                max_retries: retries,
                retry_timeout: Duration::from_secs(60),
                ..Default::default()
            });
        if let Some(text) = self.endpoint {
            builder = builder.with_endpoint(endpoint(text)?);
        }
        let prefix =
            object_store::path::Path::parse(self.prefix.unwrap_or_default().trim_matches('/'))
                .context("the prefix must be a plain path, such as team/backups")?;
        Ok(Arc::new(Objects(Box::new(PrefixStore::new(builder.build()?, prefix)))))
    }
}

/// A Secret made from a file ends in a newline, which is no part of the key.
fn credential<'a>(name: &str, value: &'a str) -> Result<&'a str> {
    let value = value.trim_start_matches('\u{feff}').trim();
    ensure!(!value.is_empty(), "{name} is empty: put the key in the Secret");
    ensure!(
        value.chars().all(|letter| letter.is_ascii() && !letter.is_control()),
        "{name} holds a line break or a character outside ASCII: put the key alone in the Secret"
    );
    Ok(value)
}

fn endpoint(text: &str) -> Result<String> {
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

/// Replaces an S3 error document, and all before it, with its code and message.
pub(super) fn shorten(error: &str) -> String {
    let element = |name: &str| Some(error.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    match (element("Code"), element("Message")) {
        (Some(code), Some(message)) => format!("the store answered {code}: {message}"),
        _ => error.chars().take(600).collect(),
    }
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
    fn a_key_loses_its_newline_and_may_hold_no_other() {
        assert_eq!(credential("K", "abc\r\n").unwrap(), "abc");
        assert!(credential("K", "a\nb").is_err());
        assert!(credential("K", "\n").is_err());
    }
}
