//! Opening a repository from its URL, with no cluster.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use holdfast_repo::store::{self, Patience, S3};
use holdfast_repo::{Key, Repository};

const LARGEST_KEY_FILE: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Place {
    /// s3://BUCKET/PREFIX, with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY set; or a folder
    pub url: String,
    /// The file with its age identities. Keep it outside the cluster: without it, nothing
    /// encrypted can be restored
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The address of a store other than Amazon's
    #[arg(long, env = "AWS_ENDPOINT_URL")]
    endpoint: Option<String>,
    /// The bucket's region [default: us-east-1]
    #[arg(long, env = "AWS_REGION")]
    region: Option<String>,
}

impl Place {
    pub fn open(&self) -> Result<Repository> {
        let variable = |name: &str| {
            std::env::var(name).ok().with_context(|| format!("set {name} to sign in to the store"))
        };
        let store = match self.url.trim().split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
                ensure!(
                    !bucket.is_empty() && bucket.chars().all(plain),
                    "the URL must look like s3://BUCKET/PREFIX"
                );
                S3 {
                    bucket,
                    prefix: Some(prefix),
                    region: self.region.as_deref(),
                    endpoint: self.endpoint.as_deref(),
                    access_key_id: &variable("AWS_ACCESS_KEY_ID")?,
                    secret_access_key: &variable("AWS_SECRET_ACCESS_KEY")?,
                }
                .open(Patience::Long)?
            }
            Some(("file", path)) => folder(path)?,
            Some(_) => bail!(
                "the URL must be s3://BUCKET/PREFIX or a folder: give a store's address with --endpoint"
            ),
            None => folder(&self.url)?,
        };
        let key = self.key.as_deref().map(|file| {
            read_key(file).with_context(|| format!("cannot use the key in {}", file.display()))
        });
        Ok(Repository::new(store, key.transpose()?).read_only())
    }
}

fn folder(path: &str) -> Result<std::sync::Arc<dyn store::Store>> {
    ensure!(
        Path::new(path).is_dir(),
        "{path} is not a folder: for a bucket, write s3://BUCKET/PREFIX"
    );
    store::folder(Path::new(path))
}

fn read_key(file: &Path) -> Result<Key> {
    let mut content = Vec::new();
    std::fs::File::open(file)?.take(LARGEST_KEY_FILE).read_to_end(&mut content)?;
    let text = str::from_utf8(&content).ok().filter(|text| !text.contains('\0'));
    Key::parse(text.context("it is not UTF-8 text: save it as that")?)
}
