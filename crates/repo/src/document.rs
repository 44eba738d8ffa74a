//! The small JSON objects of a repository. None is encrypted; each has a format and a checksum.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Repository, codec};

pub const FORMAT: u64 = 1;
const LARGEST: u64 = 1 << 20;
const CHECKSUM: &str = "checksum";

/// A document, or why what is stored is none. A store's own failure is never one of these.
pub type Parsed<T> = Result<T, String>;

impl Repository {
    pub(crate) async fn put_document(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let json = seal(serde_json::to_value(content)?)?;
        self.store.put(name, json.into()).await.with_context(|| format!("cannot store {name}"))
    }

    /// `None` if the store says that there is none.
    pub(crate) async fn document<T: DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<Option<Parsed<T>>> {
        let json = match self.store.get(name, LARGEST).await {
            Err(error) if error.is::<crate::store::TooLarge>() => Some(Err(error)),
            other => other.with_context(|| format!("cannot read {name}"))?.map(Ok),
        };
        Ok(json.map(|json| {
            json.and_then(|json| open(&json)).map_err(|error| format!("{name}: {error:#}"))
        }))
    }
}

fn checksum(value: &mut Value) -> String {
    value.sort_all_objects();
    codec::sha256(value.to_string().as_bytes())
}

fn seal(mut value: Value) -> Result<Vec<u8>> {
    value["format"] = FORMAT.into();
    value[CHECKSUM] = checksum(&mut value).into();
    let json = serde_json::to_vec_pretty(&value)?;
    ensure!(json.len() as u64 <= LARGEST, "it would be too large to be read again");
    Ok(json)
}

fn open<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let mut value: Value = serde_json::from_slice(json).context("it is damaged")?;
    let format = value["format"].as_u64().context("it is damaged: it names no format")?;
    ensure!(
        format == FORMAT,
        "it has format {format}, and this build reads format {FORMAT}: upgrade Holdfast"
    );
    let stated = value.as_object_mut().and_then(|fields| fields.remove(CHECKSUM));
    ensure!(stated == Some(checksum(&mut value).into()), "it is damaged: its checksum is wrong");
    serde_json::from_value(value).context("it is damaged")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_newer_format_asks_for_an_upgrade() {
        assert!(
            open::<Value>(br#"{"format": 2}"#)
                .unwrap_err()
                .to_string()
                .contains("upgrade Holdfast")
        );
    }

    #[test]
    fn no_flipped_bit_changes_what_a_document_says() {
        let good = seal(json!({"epoch": 12, "time": "2026-03-01T09:30:00Z"})).unwrap();
        let expected: Value = open(&good).unwrap();
        for bit in 0..good.len() * 8 {
            let mut flipped = good.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(open::<Value>(&flipped).ok().is_none_or(|read| read == expected), "bit {bit}");
        }
    }

    #[test]
    fn fuzzed_documents_say_what_was_sealed() {
        let good = seal(json!({"epoch": 12, "forks": [{"offset": 7}]})).unwrap();
        // A fuzzer that sees comparisons learns the checksum of what it has changed.
        holdfast_fuzz::bytes(&[good], |json| {
            let sealed = seal(open::<Value>(json).ok()?).ok()?;
            let [stated, due] = [json, &sealed]
                .map(|json| serde_json::from_slice::<Value>(json).unwrap()[CHECKSUM].take());
            assert_eq!(stated, due);
            Some(())
        });
    }
}
