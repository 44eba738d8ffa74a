//! Writing one-layer images as OCI archives, which containerd, Podman, Docker and kind all load.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Image<'a> {
    /// The name without a tag.
    pub repository: &'a str,
    pub tag: &'a str,
    /// A tar file of the root file system.
    pub layer: &'a Path,
    /// The `config` section of the image's configuration.
    pub config: Value,
    /// Also names the image by its digest, as a pull from a registry does.
    pub as_if_pulled: bool,
}

impl Image<'_> {
    pub fn write(&self, archive: &Path) -> Result<()> {
        let layer = file_digest(self.layer)?;
        let layer_size = self.layer.metadata()?.len();
        let config = json!({
            "architecture": architecture()?,
            "os": "linux",
            "config": self.config,
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{layer}")]},
        })
        .to_string();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [{
                "mediaType": "application/vnd.oci.image.layer.v1.tar",
                "digest": format!("sha256:{layer}"),
                "size": layer_size,
            }],
        })
        .to_string();

        let tagged = format!("{}:{}", self.repository, self.tag);
        let entry = |annotations: Value| {
            let mut entry = descriptor(MANIFEST, &manifest);
            entry["annotations"] = annotations;
            entry
        };
        let mut entries = vec![entry(
            json!({"io.containerd.image.name": tagged, "org.opencontainers.image.ref.name": self.tag}),
        )];
        if self.as_if_pulled {
            let pinned = format!("{}@sha256:{}", self.repository, digest(&manifest));
            entries.push(entry(json!({"io.containerd.image.name": pinned})));
        }
        let docker = json!([{"Config": blob(&digest(&config)), "RepoTags": [tagged], "Layers": [blob(&layer)]}]);

        let partial = archive.with_extension("partial");
        let mut tar = tar::Builder::new(BufWriter::new(File::create(&partial)?));
        for (name, text) in [
            ("oci-layout".to_owned(), json!({"imageLayoutVersion": "1.0.0"}).to_string()),
            (
                "index.json".to_owned(),
                json!({"schemaVersion": 2, "manifests": entries}).to_string(),
            ),
            ("manifest.json".to_owned(), docker.to_string()),
            (blob(&digest(&config)), config),
            (blob(&digest(&manifest)), manifest),
        ] {
            append(&mut tar, &name, 0o644, text.len() as u64, text.as_bytes())?;
        }
        append(&mut tar, &blob(&layer), 0o644, layer_size, File::open(self.layer)?)?;
        tar.into_inner()?.flush()?;
        Ok(std::fs::rename(partial, archive)?)
    }
}

/// Writes the operator's image. The Containerfile describes the same one.
pub fn write_operator_image(
    binary: &Path,
    repository: &str,
    tag: &str,
    archive: &Path,
) -> Result<()> {
    let layer = archive.with_extension("layer");
    write_layer(&layer, &[("holdfast", binary)])?;
    let config = json!({"Entrypoint": ["/holdfast"], "User": "65532:65532"});
    Image { repository, tag, layer: &layer, config, as_if_pulled: false }.write(archive)?;
    Ok(std::fs::remove_file(layer)?)
}

/// Writes a layer that holds only the given programs.
pub fn write_layer(layer: &Path, programs: &[(&str, &Path)]) -> Result<()> {
    let mut tar = tar::Builder::new(BufWriter::new(File::create(layer)?));
    for (name, source) in programs {
        let file =
            File::open(source).with_context(|| format!("cannot open {}", source.display()))?;
        append(&mut tar, name, 0o755, file.metadata()?.len(), file)?;
    }
    Ok(tar.into_inner()?.flush()?)
}

pub fn file_digest(path: &Path) -> Result<String> {
    let content = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(digest(content))
}

pub fn digest(content: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(content))
}

fn descriptor(media_type: &str, content: &str) -> Value {
    json!({"mediaType": media_type, "digest": format!("sha256:{}", digest(content)), "size": content.len()})
}

fn blob(digest: &str) -> String {
    format!("blobs/sha256/{digest}")
}

fn append(
    tar: &mut tar::Builder<impl Write>,
    name: &str,
    mode: u32,
    size: u64,
    content: impl Read,
) -> Result<()> {
    let mut header = tar::Header::new_ustar();
    header.set_mode(mode);
    header.set_size(size);
    Ok(tar.append_data(&mut header, name, content)?)
}

fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("images are built for amd64 and arm64 only, and this machine is {other}"),
    }
}
