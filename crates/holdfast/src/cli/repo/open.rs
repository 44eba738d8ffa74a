//! Opening a repository from its URL, with no cluster.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::backup::cloud::{Access, Azure, Cloud, Gcs, Oss, S3};
use holdfast_repo::store::{self, KeySource, Keys, Patience, Store};
use holdfast_repo::{Key, Repository};

const LARGEST_FILE: u64 = 1 << 20;
const FORMS: &str =
    "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, azure://ACCOUNT/CONTAINER/PREFIX, oss://BUCKET/PREFIX";

#[derive(clap::Args)]
pub struct Place {
    /// A folder, or a store with the variables that sign in to it: s3://BUCKET/PREFIX
    /// (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY), gs://BUCKET/PREFIX (GOOGLE_APPLICATION_CREDENTIALS),
    /// azure://ACCOUNT/CONTAINER/PREFIX (AZURE_STORAGE_KEY), or
    /// oss://BUCKET/PREFIX (OSS_ACCESS_KEY_ID, OSS_ACCESS_KEY_SECRET)
    pub url: String,
    /// The file with its age identities. Keep it outside the cluster: without it, nothing
    /// encrypted can be restored
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The store's address, if it is not the cloud's public one [for s3://, default: $AWS_ENDPOINT_URL]
    #[arg(long)]
    endpoint: Option<String>,
    /// The bucket's region, which oss:// needs [for s3://, default: $AWS_REGION, or us-east-1]
    #[arg(long)]
    region: Option<String>,
    /// The certificates of a private authority to trust, as PEM
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// For s3://: whether the bucket goes in a request's path, and not in front of the host's name
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    path_style: bool,
}

impl Place {
    pub fn open(&self) -> Result<Repository> {
        let store = match self.url.trim().split_once("://") {
            Some(("file", path)) => self.folder(path)?,
            Some((scheme, rest)) => self.cloud(scheme, rest)?,
            None => self.folder(&self.url)?,
        };
        let key = self.key.as_deref().map(|file| {
            let key = read_text(file).and_then(|text| Key::parse(&text));
            key.with_context(|| format!("cannot use the key in {}", file.display()))
        });
        Ok(Repository::new(store, key.transpose()?).read_only())
    }

    fn folder(&self, path: &str) -> Result<Arc<dyn Store>> {
        ensure!(
            Path::new(path).is_dir(),
            "{path} is not a folder: for a bucket, write one of {FORMS}"
        );
        ensure!(
            self.endpoint.is_none() && self.region.is_none() && self.ca.is_none(),
            "{path} is a folder: leave out --endpoint, --region and --ca"
        );
        store::folder(Path::new(path))
    }

    fn cloud(&self, scheme: &str, rest: &str) -> Result<Arc<dyn Store>> {
        let mut keys = Keys::from_environment(KeySource::Shell);
        let read =
            |file: &Path| read_text(file).with_context(|| format!("cannot use {}", file.display()));
        let authority = self.ca.as_deref().map(read).transpose()?;
        let open = |cloud: Cloud, keys: &Keys| {
            store::open(cloud, keys, authority.as_deref(), Patience::Long)
        };
        let access = |prefix: &str| Access {
            prefix: Some(prefix.into()),
            endpoint: self.endpoint.clone(),
            ..Access::default()
        };
        let (bucket, prefix) = split_name(rest)?;
        match scheme {
            "s3" => {
                let variable = |name: &str| {
                    keys.text(name).ok().filter(|text| !text.is_empty()).map(str::to_owned)
                };
                let region = self.region.clone().or(variable("AWS_REGION"));
                let endpoint = self.endpoint.clone().or(variable("AWS_ENDPOINT_URL"));
                let access = Access { endpoint, ..access(prefix) };
                let (path_style, server_side_encryption, checksums) = (self.path_style, None, None);
                let s3 =
                    S3 { bucket, region, path_style, server_side_encryption, checksums, access };
                open(Cloud::S3(&s3), &keys)
            }
            "gs" => {
                let json = read(Path::new(keys.text("GOOGLE_APPLICATION_CREDENTIALS")?))?;
                keys.values.insert("credentials.json".into(), json.into());
                open(Cloud::Gcs(&Gcs { bucket, access: access(prefix) }), &keys)
            }
            "azure" => {
                let (container, prefix) = split_name(prefix)?;
                open(
                    Cloud::Azure(&Azure {
                        account: Some(bucket),
                        container,
                        access: access(prefix),
                    }),
                    &keys,
                )
            }
            "oss" => {
                let region =
                    self.region.clone().context("name the bucket's region with --region")?;
                open(Cloud::Oss(&Oss { bucket, region, access: access(prefix) }), &keys)
            }
            _ => bail!(
                "the URL must be a folder, or one of {FORMS}: give a store's address with --endpoint"
            ),
        }
    }
}

fn split_name(path: &str) -> Result<(String, &str)> {
    let (name, rest) = path.split_once('/').unwrap_or((path, ""));
    let plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    ensure!(!name.is_empty() && name.chars().all(plain), "the URL must look like one of {FORMS}");
    Ok((name.into(), rest))
}

fn read_text(file: &Path) -> Result<String> {
    let mut content = Vec::new();
    std::fs::File::open(file)?.take(LARGEST_FILE).read_to_end(&mut content)?;
    let text = String::from_utf8(content).ok().filter(|text| !text.contains('\0'));
    text.context("it is not UTF-8 text: save it as that")
}
