//! How one object is stored: compressed with zstd, then encrypted with age if there is a key.

use std::io::{Read, Write};
use std::sync::Arc;

use age::{DecryptError, Decryptor, Encryptor, IdentityFile, NoCallbacks};
use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};

const LEVEL: i32 = 1;

/// An identity file, as `age-keygen` writes it.
#[derive(Clone)]
pub struct Key(Arc<str>);

impl Key {
    pub fn parse(text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let key = Key(lines.collect::<Vec<_>>().join("\n").into());
        ensure!(
            !key.file()?.to_recipients()?.is_empty(),
            "the encryption key is empty: make one with age-keygen"
        );
        Ok(key)
    }

    fn file(&self) -> Result<IdentityFile<NoCallbacks>> {
        IdentityFile::from_buffer(self.0.as_bytes())
            .context("the encryption key is not an age identity: make one with age-keygen")
    }
}

pub fn extension(encrypted: bool) -> &'static str {
    if encrypted { "zst.age" } else { "zst" }
}

pub fn encode(plain: &[u8], key: Option<&Key>) -> Result<Vec<u8>> {
    let compressed = zstd::bulk::compress(plain, LEVEL)?;
    let Some(key) = key else { return Ok(compressed) };
    let recipients = key.file()?.to_recipients()?;
    let encryptor =
        Encryptor::with_recipients(recipients.iter().map(|recipient| &**recipient as _))?;
    let mut writer = encryptor
        .wrap_output(Vec::with_capacity(largest_encoding(compressed.len() as u64) as usize))?;
    writer.write_all(&compressed)?;
    Ok(writer.finish()?)
}

/// Fails unless the object holds exactly `size` bytes.
pub fn decode(stored: &[u8], size: u64, key: Option<&Key>) -> Result<Vec<u8>> {
    let mut decrypted = Vec::new();
    if let Some(key) = key {
        let identities = key.file()?.into_identities()?;
        let reader = Decryptor::new_buffered(stored)?
            .decrypt(identities.iter().map(|identity| &**identity as _));
        let mut reader = reader.map_err(|error| match error {
            DecryptError::NoMatchingKeys => {
                anyhow!("wrong key: the backup was encrypted with another one")
            }
            other => other.into(),
        })?;
        reader.read_to_end(&mut decrypted)?;
    }
    let plain =
        zstd::bulk::decompress(if key.is_some() { &decrypted } else { stored }, size.try_into()?)?;
    ensure!(plain.len() as u64 == size, "it holds {} bytes in place of {size}", plain.len());
    Ok(plain)
}

/// An upper bound on the stored size of `size` bytes.
pub fn largest_encoding(size: u64) -> u64 {
    size + size / 64 + (64 << 10)
}

pub fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}
