//! The named values that a store is signed in to with.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

#[derive(Clone)]
pub struct Keys {
    pub source: KeySource,
    pub values: BTreeMap<String, Vec<u8>>,
}

/// Where they came from, which is where a missing one has to be added.
#[derive(Clone)]
pub enum KeySource {
    Secret(String),
    /// The variables that a cloud's webhook gives a pod.
    Pod,
    Shell,
}

impl Keys {
    pub fn from_environment(source: KeySource) -> Self {
        let entry = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_encoded_bytes()))
        };
        Keys { source, values: std::env::vars_os().filter_map(entry).collect() }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| !value.trim_ascii().is_empty())
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        let value = self.values.get(name).with_context(|| match &self.source {
            KeySource::Secret(secret) => format!("the Secret {secret} has no key {name}: add it"),
            KeySource::Pod => format!("the pod was given no {name}: set the database's ServiceAccount up for workload identity"),
            KeySource::Shell => format!("set {name} to sign in to the store"),
        })?;
        let text =
            str::from_utf8(value).ok().with_context(|| format!("{name} is not UTF-8 text"))?;
        Ok(text.trim_start_matches('\u{feff}'))
    }

    pub(super) fn optional_line(&self, name: &str) -> Result<Option<&str>> {
        self.has(name).then(|| self.line(name)).transpose()
    }

    /// A Secret made from a file ends in a newline, which is no part of the key.
    pub(super) fn line(&self, name: &str) -> Result<&str> {
        header_value(name, self.text(name)?)
    }
}

pub(super) fn header_value<'a>(name: &str, value: &'a str) -> Result<&'a str> {
    let value = value.trim();
    ensure!(!value.is_empty(), "{name} is empty: fill it in");
    ensure!(
        value.chars().all(|letter| letter.is_ascii() && !letter.is_control()),
        "{name} holds a line break or a character outside ASCII: give its value alone"
    );
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_loses_its_newline_and_may_hold_no_other() {
        let line = |value: &str| {
            let keys =
                Keys { source: KeySource::Shell, values: [("K".into(), value.into())].into() };
            keys.line("K").ok().map(str::to_owned)
        };
        assert_eq!(["\u{feff}abc\r\n", "a\nb", "\n"].map(line), [Some("abc".into()), None, None]);
    }
}
